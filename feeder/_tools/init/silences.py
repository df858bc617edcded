"""Finds spans that start and end in silence, from the loudness of a recording's frames."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Floats, Mask
from feeder._tools.chunks import FRAME_SECONDS, SILENCE_DB

MAX_SPAN_SECONDS = 15

# These lengths are in frames.
_MAX_SPAN = round(MAX_SPAN_SECONDS / FRAME_SECONDS)
_MIN_AFTER_CUT = round(2 / FRAME_SECONDS)  # the least that a cut in speech leaves on each side
_LONG_PAUSE = round(1 / FRAME_SECONDS)  # always ends a span
_MARGIN = round(0.16 / FRAME_SECONDS)  # kept around sound, for weak consonants and decay
_MAX_CLICK = round(0.1 / FRAME_SECONDS)  # a span with no more sound than this is dropped


class SoundSpan(NamedTuple):
    """A part of a long recording that becomes a clip of its own, in frames of 20 ms."""

    start: int
    stop: int
    ends_in_sound: bool  # True if there was no silence to cut at


def find_spans(levels: Floats) -> Iterator[SoundSpan]:
    """`levels` is the loudness of each frame, in dBFS."""
    is_sound = levels > _silence_threshold(levels)
    for start, stop in _split_at_long_pauses(is_sound):
        while start < stop:
            cut = stop if stop - start <= _MAX_SPAN else _best_cut(levels, is_sound, start, stop)
            sound_frames = start + np.flatnonzero(is_sound[start:cut])
            if len(sound_frames) > _MAX_CLICK:
                first = max(start, sound_frames.item(0) - _MARGIN)
                last = min(cut, sound_frames.item(-1) + 1 + _MARGIN)
                yield SoundSpan(first, last, cut < stop and bool(is_sound[cut]))
            start = cut


def _silence_threshold(levels: Floats) -> float:
    """Lies a third of the way from the noise level to the speech, and 15 to 40 dB below speech."""
    noise, speech = np.percentile(levels, [2, 99])
    threshold = np.clip(noise + (speech - noise) / 3, speech - 40, speech - 15)
    return max(float(threshold), SILENCE_DB - 10)


def _split_at_long_pauses(is_sound: Mask) -> list[tuple[int, int]]:
    """Returns the start and stop of the sound between long pauses, margins included."""
    starts, stops = _true_runs(is_sound)
    if not len(starts):
        return []
    is_long_pause = starts[1:] - stops[:-1] >= _LONG_PAUSE
    starts = np.maximum(starts[np.r_[True, is_long_pause]] - _MARGIN, 0)
    stops = np.minimum(stops[np.r_[is_long_pause, True]] + _MARGIN, len(is_sound))
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def _best_cut(levels: Floats, is_sound: Mask, start: int, stop: int) -> int:
    """Returns the middle of the longest pause where a cut is allowed, or the quietest frame."""
    first, last = start + _MIN_AFTER_CUT, min(start + _MAX_SPAN, stop - _MIN_AFTER_CUT)
    starts, stops = _true_runs(~is_sound[first:last])
    # The search goes backwards, so that a tie gives the longest span.
    if not len(starts):
        return last - 1 - int(levels[first:last][::-1].argmin())
    longest = len(starts) - 1 - int((stops - starts)[::-1].argmax())
    return first + int(starts[longest] + stops[longest]) // 2


def _true_runs(mask: Mask) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Returns the starts and the stops of the runs of True."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]

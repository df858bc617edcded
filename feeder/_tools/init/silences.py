"""From the loudness of a recording's frames to spans that start and end in silence. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Floats, Mask
from feeder._tools.audio_levels import FRAME_SECONDS, SILENCE_DB

MAX_SPAN_SECONDS = 15

_LONGEST = round(MAX_SPAN_SECONDS / FRAME_SECONDS)
_SHORTEST_CUT = round(2 / FRAME_SECONDS)  # what a cut inside running speech leaves on each side
_LONG_PAUSE = round(1 / FRAME_SECONDS)  # always ends a span
_MARGIN = round(0.16 / FRAME_SECONDS)  # kept around sound, for weak consonants and decay
_CLICK = round(0.1 / FRAME_SECONDS)  # a span needs more sound than this


class Span(NamedTuple):
    """In frames."""

    start: int
    stop: int
    ends_in_sound: bool


def find_spans(levels: Floats) -> Iterator[Span]:
    sound = levels > _threshold(levels)
    for start, stop in _stretches(sound):
        while start < stop:
            cut = stop if stop - start <= _LONGEST else _best_cut(levels, sound, start, stop)
            heard = start + np.flatnonzero(sound[start:cut])
            if len(heard) > _CLICK:
                first = max(start, heard.item(0) - _MARGIN)
                last = min(cut, heard.item(-1) + 1 + _MARGIN)
                yield Span(first, last, cut < stop and bool(sound[cut]))
            start = cut


def _threshold(levels: Floats) -> float:
    """A third of the way from the recording's noise to its speech, within reason."""
    noise, speech = np.percentile(levels, [2, 99])
    threshold = np.clip(noise + (speech - noise) / 3, speech - 40, speech - 15)
    return max(float(threshold), SILENCE_DB - 10)


def _stretches(sound: Mask) -> list[tuple[int, int]]:
    """What lies between long pauses, with its margins."""
    starts, stops = _runs(sound)
    if not len(starts):
        return []
    apart = starts[1:] - stops[:-1] >= _LONG_PAUSE
    starts = np.maximum(starts[np.r_[True, apart]] - _MARGIN, 0)
    stops = np.minimum(stops[np.r_[apart, True]] + _MARGIN, len(sound))
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def _best_cut(levels: Floats, sound: Mask, start: int, stop: int) -> int:
    """The middle of the longest pause within reach, or else the quietest frame there."""
    first, last = start + _SHORTEST_CUT, min(start + _LONGEST, stop - _SHORTEST_CUT)
    starts, stops = _runs(~sound[first:last])
    # Searching backwards, equal candidates give the longest span.
    if not len(starts):
        return last - 1 - int(levels[first:last][::-1].argmin())
    longest = len(starts) - 1 - int((stops - starts)[::-1].argmax())
    return first + int(starts[longest] + stops[longest]) // 2


def _runs(mask: Mask) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return edges[::2], edges[1::2]

"""Applies a corpus's `start_sample` and `stop_sample` to every clip and to its arrays."""

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.array_refs import AUDIO, MEL
from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._corpus.entry import FrameTiming
from feeder._corpus.index.array_columns import ArrayColumn
from feeder._corpus.index.listing import CorpusListing
from feeder._corpus.settings import CorpusSettings


def apply_sample_range(
    listing: CorpusListing,
    settings: CorpusSettings,
    frames: Ints,
    rates: NDArray[np.int32],
    keep: NDArray[np.bool_],
) -> Ints:
    """Cut the listing's arrays that are aligned with the audio, in place.

    Returns each row's new length in samples, which is 0 if its audio or any array becomes empty.
    """
    _require_timing(listing, settings)
    start, stop = settings.start_sample, settings.stop_sample
    frames = np.maximum((frames if stop is None else np.minimum(frames, stop)) - start, 0)
    for name, column in listing.arrays.columns.items():
        timing = listing.metadata.timing.get(name)
        if timing is None and name != AUDIO:
            continue
        kept = keep[column.rows]
        for rate in np.unique(rates[column.rows[kept]]).tolist():
            first, last = (
                _frame_at(settings, setting, name, rate, timing or FrameTiming(rate, 1))
                for setting in ("start_sample", "stop_sample")
            )
            _cut_column(column, kept & (rates[column.rows] == rate), first or 0, last)
        frames[column.rows[column.lengths == 0]] = 0
    return frames


def _cut_column(
    column: ArrayColumn, chosen: NDArray[np.bool_], first: int, last: int | None
) -> None:
    lengths = column.lengths[chosen]
    strides = column.locations["stride"][chosen]
    column.locations["offset"][chosen] += np.minimum(lengths, first) * strides
    if last is not None:
        lengths = np.minimum(lengths, last)
    column.lengths[chosen] = np.maximum(lengths - first, 0)


def _frame_at(
    settings: CorpusSettings, setting: str, name: str, rate: int, timing: FrameTiming
) -> int | None:
    """The frame of the array `name` that begins at the sample which `setting` gives."""
    if (sample := getattr(settings, setting)) is None:
        return None
    frame, rest = divmod(sample * timing.sample_rate, rate * timing.hop_length)
    if rest:
        step = rate * timing.hop_length / timing.sample_rate
        raise SettingsError(
            f"`{setting} = {sample}` falls inside a frame of the array `{name}` in "
            f"{settings.path}. Choose a multiple of {step:g}."
        )
    return int(frame)


def _require_timing(listing: CorpusListing, settings: CorpusSettings) -> None:
    """Reject arrays of unknown timing. Cutting the audio but not its mel would misalign them."""
    columns, timing = listing.arrays.columns, listing.metadata.timing
    can_cut = timing or AUDIO in columns or listing.has_file.any()
    for name, column in columns.items():
        has_frames = any(column.inner_shapes) and column.lengths.min() < column.lengths.max()
        if name not in timing and name != AUDIO and (has_frames or name == MEL or not can_cut):
            raise SettingsError(
                f"{settings.path} does not say how the frames of its array `{name}` align with "
                "the audio, so the array cannot be cut. Remove `start_sample` and `stop_sample`, "
                "or save `sample_rate` and `hop_length` with the arrays."
            )

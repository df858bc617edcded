"""Filling whole fields with no Python for each row, since that is what holds the GIL."""

import threading
from bisect import bisect
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._batch.fields import PaddedField
from feeder._batch.items import Integers, Items
from feeder._batch.tracks.samples import Recording
from feeder._batch.tracks.tokens import Tokens
from feeder._batch.writers import Cuts
from feeder._dsp import Packed
from feeder._stopwatch import Stopwatch

# Audio is read and used this much at a time, so that it stays in the processor's cache.
_SAMPLES_AT_ONCE = 2**21

_of_thread = threading.local()


def fill_text(field: PaddedField, items: Items, order: Integers, array: NDArray[Any]) -> bool:
    """Whether the field was one of plain tokens, and is now filled."""
    track = field.track
    if not (field.is_direct and isinstance(track, Tokens) and track.is_text):
        return False
    track.fill_all(items.table, items.clips[order], field.time_last(array), field.pad)
    return True


class PlainAudio:
    """The fields that are computed straight from the recordings, all at one rate and one cut."""

    def __init__(self, fields: Mapping[str, PaddedField]) -> None:
        self.fields: dict[str, PaddedField] = {}
        first = None
        for name, field in fields.items():
            source = field.cut_from
            if field.computed and field.is_direct and isinstance(source, Recording):
                first = first or (source, bool(field.cropped))
                if first == (source, bool(field.cropped)) and not source.column:
                    self.fields[name] = field

    def fill(
        self,
        items: Items,
        cuts: Mapping[str, Cuts],
        arrays: Mapping[str, NDArray[Any]],
        places: Integers,
        stopwatch: Stopwatch,
    ) -> bool:
        """Whether these clips allowed it. If not, the fields are still to be filled."""
        if not self.fields:
            return False
        name, first = next(iter(self.fields.items()))
        table, clips, (wholes, starts, spans, _) = items.table, items.clips, cuts[name]
        is_plain = table.is_plain[clips] & (table.sample_rates[clips] == first.sample_rate)
        is_inside = (starts >= 0) & (starts + spans <= wholes)
        sizes = spans.tolist()
        if not all((is_plain & is_inside).tolist()) or max(sizes) > _SAMPLES_AT_ONCE:
            return False
        if not hasattr(_of_thread, "samples"):
            _of_thread.samples = np.empty(_SAMPLES_AT_ONCE, np.int16)
        samples = _of_thread.samples
        targets = [(f.computed, f.time_last(arrays[n]), f.pad) for n, f in self.fields.items()]
        # In Python: NumPy's own would let go of the GIL, which costs more than so few rows do.
        ends = list(accumulate(sizes, initial=0))
        begin = 0
        while begin < len(clips):
            end = bisect(ends, ends[begin] + _SAMPLES_AT_ONCE) - 1
            edges = np.array(ends[begin : end + 1], np.int64) - ends[begin]
            stopwatch.lap("features")
            is_read = table.read_plain(clips[begin:end], starts[begin:end], edges, samples)
            stopwatch.lap("disk")
            if not is_read:
                return False
            packed = Packed(samples, edges, places[begin:end])
            for track, rows, pad in targets:
                assert track is not None
                track.fill_rows(packed, rows, pad)
            begin = end
        return True

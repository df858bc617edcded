"""Filling whole fields with no Python for each row, since that is what holds the GIL."""

import threading
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._batch.fields import PaddedField
from feeder._batch.items import Integers, Items
from feeder._batch.sketch import Sheet, Sketch
from feeder._batch.tracks.base import FromSamples
from feeder._batch.tracks.samples import Recording
from feeder._batch.tracks.signals import Spectral
from feeder._batch.tracks.tokens import Tokens
from feeder._corpus.audio import bulk
from feeder._dsp import Packed
from feeder._dsp.arrays import Table
from feeder._stopwatch import Stopwatch

# Audio is read and used this much at a time, so that it stays in the processor's cache.
_SAMPLES_AT_ONCE = 2**21

_of_thread = threading.local()

Arrays = Mapping[str, NDArray[Any]]


class PlainText:
    """The fields of the index's own tokens."""

    def __init__(self, fields: Mapping[str, PaddedField]) -> None:
        self._fields = {
            name: (field, field.track)
            for name, field in fields.items()
            if field.is_direct and isinstance(field.track, Tokens) and field.track.is_text
        }

    def fill(self, items: Items, order: Integers, arrays: Arrays) -> list[str]:
        """Gives the fields that it has filled."""
        for name, (field, track) in self._fields.items():
            rows = field.time_last(arrays[name])
            track.fill_all(items.table, items.clips[order], rows, field.pad)
        return list(self._fields)


class _Load(NamedTuple):
    """Some of a batch's clips: how to read them, and where they then are."""

    orders: Table
    spans: Table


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
        self._passes = list(_passes(list(self.fields.values())))

    def fill(self, sketch: Sketch, arrays: Arrays, stopwatch: Stopwatch) -> list[str]:
        """Gives the fields that it has filled: all, or none where the clips do not allow it."""
        sheet = sketch.sheet
        if self.fields and self not in sheet.made:
            sheet.made[self] = self._plan(sheet)
        if not self.fields or not (loads := sheet.made[self].get(sketch.number)):
            return []
        if not hasattr(_of_thread, "samples"):
            _of_thread.samples = np.empty(_SAMPLES_AT_ONCE, np.int16)
        passes = [
            (write, [(field.time_last(arrays[field.name]), field.pad) for field in fields])
            for write, fields in self._passes
        ]
        for orders, spans in loads:
            stopwatch.lap("features")
            is_read = bulk.read_all(orders, _of_thread.samples)
            stopwatch.lap("disk")
            if not is_read:
                return []
            packed = Packed(_of_thread.samples, spans)
            for write, outputs in passes:
                write(packed, *outputs)
        return list(self.fields)

    def _plan(self, sheet: Sheet) -> dict[int, list[_Load]]:
        """The loads of each batch whose clips are all plain, and hold all of their cuts."""
        name, first = next(iter(self.fields.items()))
        table, clips = sheet.items.table, sheet.items.clips
        wholes, starts, sizes, _ = sheet.cuts[name]
        fits = (table.sample_rates[clips] == first.sample_rate) & (sizes <= _SAMPLES_AT_ONCE)
        fits &= (starts >= 0) & (starts + sizes <= wholes)
        if not fits.any() or (extents := table.extents(clips)) is None:
            return {}
        fits &= extents[:, bulk.OFFSET] != bulk.NOT_PLAIN
        is_plain = np.logical_and.reduceat(fits, sheet.edges[:-1])
        ends = [0, *sizes.cumsum().tolist()]
        at = np.array(ends[:-1])
        parts = {
            number: list(_parts(ends, *sheet.edges[number : number + 2]))
            for number in np.flatnonzero(is_plain).tolist()
        }
        for rows in (rows for own in parts.values() for rows in own):
            at[rows] -= ends[rows.start]
        orders = bulk.orders(extents, starts, sizes, at)
        spans = np.stack([at, at + sizes, sheet.places], axis=1)
        return {n: [_Load(orders[r], spans[r]) for r in own] for n, own in parts.items()}


def _parts(ends: list[int], begin: int, stop: int) -> Iterator[slice]:
    """The rows from `begin` to `stop`, as many at a time as can be held."""
    while begin < stop:
        end = bisect(ends, ends[begin] + _SAMPLES_AT_ONCE, begin, stop + 1) - 1
        yield slice(begin, end)
        begin = end


def _passes(fields: list[PaddedField]) -> Iterator[tuple[Callable[..., None], list[PaddedField]]]:
    """Each way through the samples, and the fields that it writes: two, if they share an FFT."""
    while fields:
        field = fields.pop(0)
        track = field.track
        assert isinstance(track, FromSamples)
        for other in fields:
            if isinstance(track, Spectral) and (both := track.paired_with(other.track)):
                fields.remove(other)
                yield both, [field, other]
                break
        else:
            yield track.fill_rows, [field]

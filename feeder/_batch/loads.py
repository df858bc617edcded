"""A batch's audio, read a load of clips at a time by one native call."""

import threading
from bisect import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feeder._batch.sketch import Cuts, Sheet
from feeder._batch.tracks.samples import Recording
from feeder._corpus.audio import bulk, flac
from feeder._corpus.audio.layout import MAX_SAMPLES_PER_READ
from feeder._dsp import Packed
from feeder._dsp.arrays import Table
from feeder._stopwatch import Stopwatch

# Audio is read and used this much at a time, so that it stays in the processor's cache.
_BYTES_AT_ONCE = 2**22

_of_thread = threading.local()


class LoadError(Exception):
    """Some file is not as its index says. Reading clip by clip will tell why."""


class Load(NamedTuple):
    orders: Table
    spans: Table  # as `Packed` has them
    # Where any clip needs decoding or resampling: a row for each, as `flac.decode_all` takes them.
    streams: Table | None

    def read(self, source: Recording, stopwatch: Stopwatch) -> Iterator[Packed]:
        """Each is good only until the next is asked for."""
        if not hasattr(_of_thread, "memory"):
            _of_thread.memory = np.empty(_BYTES_AT_ONCE, np.uint8)
            _of_thread.resampled = np.empty(_BYTES_AT_ONCE // 2, np.float32)
        memory, samples = _of_thread.memory, _of_thread.memory.view(np.int16)
        stopwatch.lap("features")
        is_read = bulk.read_all(self.orders, memory)
        stopwatch.lap("disk")
        if not is_read:
            raise LoadError
        if self.streams is None:
            yield Packed(samples, self.spans)
            return
        coded, rates = self.streams[self.streams[:, 1] > 0], self.streams[:, 2]
        if len(coded) and not flac.decode_all(memory, coded, samples):
            raise LoadError
        for rate in set(rates.tolist()):
            clips = Packed(samples, self.spans[rates == rate])
            converted = source.all_converted(clips, rate, _of_thread.resampled)
            stopwatch.lap("decoding")
            yield from converted
            stopwatch.lap("features")


def plan_loads(
    sheet: Sheet, cuts: Cuts, sample_rate: int, is_cropped: bool
) -> dict[int, list[Load]]:
    """The loads of each batch whose clips all allow it: plain ones, or whole ones of FLAC."""
    table, clips = sheet.items.table, sheet.items.clips
    if (extents := table.extents(clips)) is None:
        return {}
    coded, rates, frames = extents["coded_bytes"], table.sample_rates[clips], table.frames[clips]
    is_ready = (coded == bulk.PLAIN) & (rates == sample_rate)
    if is_cropped:
        fits = is_ready & (cuts.starts >= 0) & (cuts.starts + cuts.spans <= cuts.wholes)
    else:
        fits = (coded != bulk.OTHER) & (frames <= MAX_SAMPLES_PER_READ)
    # A coded file is read to just after the place of its samples. Room is counted in samples.
    is_coded, samples = coded > 0, np.where(is_ready, cuts.spans, frames)
    room = samples + is_coded * ((coded + flac.SLACK_BYTES + 1) // 2)
    fits &= 2 * room <= _BYTES_AT_ONCE

    ends = [0, *room.cumsum().tolist()]
    at = np.array(ends[:-1])
    parts = {
        number: list(_parts(ends, *sheet.edges[number : number + 2]))
        for number in np.flatnonzero(np.logical_and.reduceat(fits, sheet.edges[:-1])).tolist()
    }
    for rows in (rows for own in parts.values() for rows in own):
        at[rows] -= ends[rows.start]
    read_to = 2 * (at + is_coded * samples)
    orders = bulk.orders(extents, 2 * cuts.starts, np.where(is_coded, coded, 2 * samples), read_to)
    spans = np.stack([at, at + samples, sheet.places], axis=1)
    streams, ready = np.stack([read_to, coded, rates, frames, at], axis=1), is_ready.tolist()
    return {
        number: [Load(orders[r], spans[r], None if all(ready[r]) else streams[r]) for r in own]
        for number, own in parts.items()
    }


def _parts(ends: list[int], begin: int, stop: int) -> Iterator[slice]:
    """The rows from `begin` to `stop`, as many at a time as can be held."""
    while begin < stop:
        end = bisect(ends, ends[begin] + _BYTES_AT_ONCE // 2, begin, stop + 1) - 1
        yield slice(begin, end)
        begin = end

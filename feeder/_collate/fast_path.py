"""A batch's audio, read a load of clips at a time by one native call."""

import threading
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._codecs import flac
from feeder._codecs.audio_info import FLAC_SLACK_BYTES, MAX_SAMPLES_PER_READ
from feeder._collate.fields import PaddedField
from feeder._collate.planner import BatchPlan, BatchPlanGroup, FieldSpans
from feeder._core.arrays import Ints, Ints2D
from feeder._core.stopwatch import Stopwatch
from feeder._dsp.arrays import PackedClips
from feeder._features.audio import ClipAudio
from feeder._features.base import SignalFeature
from feeder._features.examples import Examples
from feeder._features.kinds.spectrogram import SpectrogramFeature
from feeder._features.kinds.tokens import TokensFeature
from feeder._io import bulk

# Audio is read and used this much at a time, so that it stays in the processor's cache.
_BYTES_AT_ONCE = 2**22

_of_thread = threading.local()


class LoadError(Exception):
    """Some file is not as its index says. Reading clip by clip will tell why."""


class Load(NamedTuple):
    orders: Ints2D
    spans: Ints2D  # as `Packed` has them
    # Where any clip needs decoding or resampling: a row for each, as `flac.decode_all` takes them.
    streams: Ints2D | None

    def read(self, source: ClipAudio, stopwatch: Stopwatch) -> Iterator[PackedClips]:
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
            yield PackedClips(samples, self.spans)
            return
        coded, rates = self.streams[self.streams[:, 1] > 0], self.streams[:, 2]
        if len(coded) and not flac.decode_all(memory, coded, samples):
            raise LoadError
        for rate in set(rates.tolist()):
            clips = PackedClips(samples, self.spans[rates == rate])
            converted = source.all_converted(clips, rate, _of_thread.resampled)
            stopwatch.lap("decoding")
            yield from converted
            stopwatch.lap("features")


def plan_loads(
    group: BatchPlanGroup, cuts: FieldSpans, sample_rate: int, is_cropped: bool
) -> dict[int, list[Load]]:
    """The loads of each batch whose clips all allow it: plain ones, or whole ones of FLAC."""
    table, clips = group.examples.table, group.examples.clips
    if (extents := table.extents(clips)) is None:
        return {}
    coded, rates, frames = extents["coded_bytes"], table.sample_rates[clips], table.frames[clips]
    is_ready = (coded == bulk.PLAIN) & (rates == sample_rate)
    if is_cropped:
        fits = is_ready & (cuts.starts >= 0) & (cuts.starts + cuts.sizes <= cuts.full_sizes)
    else:
        fits = (coded != bulk.OTHER) & (frames <= MAX_SAMPLES_PER_READ)
    # A coded file is read to just after the place of its samples. Room is counted in samples.
    is_coded, samples = coded > 0, np.where(is_ready, cuts.sizes, frames)
    room = samples + is_coded * ((coded + FLAC_SLACK_BYTES + 1) // 2)
    fits &= 2 * room <= _BYTES_AT_ONCE

    ends = [0, *room.cumsum().tolist()]
    at = np.array(ends[:-1])
    parts = {
        number: list(_parts(ends, *group.edges[number : number + 2]))
        for number in np.flatnonzero(np.logical_and.reduceat(fits, group.edges[:-1])).tolist()
    }
    for rows in (rows for own in parts.values() for rows in own):
        at[rows] -= ends[rows.start]
    read_to = 2 * (at + is_coded * samples)
    orders = bulk.orders(extents, 2 * cuts.starts, np.where(is_coded, coded, 2 * samples), read_to)
    spans = np.stack([at, at + samples, group.places], axis=1)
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


# MERGED: Filling whole fields with little or no Python for each row, since that is what holds the GIL.


Arrays = Mapping[str, NDArray[Any]]

_LONGEST_PAUSE = 63  # in batches


class PlainText:
    """The fields of the index's own tokens."""

    def __init__(self, fields: Mapping[str, PaddedField]) -> None:
        self._fields = {
            name: (field, field.feature)
            for name, field in fields.items()
            if field.is_direct
            and isinstance(field.feature, TokensFeature)
            and field.feature.is_text
        }

    def fill(self, examples: Examples, order: Ints, arrays: Arrays) -> list[str]:
        """Gives the fields that it has filled."""
        for name, (field, feature) in self._fields.items():
            rows = field.time_last(arrays[name])
            feature.fill_all(examples.table, examples.clips[order], rows, field.pad)
        return list(self._fields)


class PlainAudio:
    """The fields that are computed straight from the recordings, all at one rate and one cut."""

    def __init__(self, fields: Mapping[str, PaddedField], crops: bool) -> None:
        self.fields: dict[str, PaddedField] = {}
        self._heard: tuple[ClipAudio, bool] | None = None  # and whether it is cropped
        for name, field in fields.items():
            source = field.crop_source
            if field.computed and field.is_direct and isinstance(source, ClipAudio):
                heard = source, crops and bool(field.cropped)
                if not source.column and self._heard in (None, heard):
                    self._heard = heard
                    self.fields[name] = field
        self._passes = list(_passes(list(self.fields.values())))
        # A load that fails was read in vain, and with MP3 or 24-bit FLAC every one does.
        self._pause = self._next_pause = 0

    def fill(self, batch_plan: BatchPlan, arrays: Arrays, stopwatch: Stopwatch) -> list[str]:
        """Gives the fields that it has filled: all, or none where the clips do not allow it."""
        if not self._heard:
            return []
        if self._pause > 0:
            self._pause -= 1
            return []
        group, names, (source, is_cropped) = batch_plan.group, list(self.fields), self._heard
        if self not in group.cache:
            group.cache[self] = plan_loads(
                group, group.spans[names[0]], source.sample_rate, is_cropped
            )
        if not (loads := group.cache[self].get(batch_plan.number)):
            return []
        passes = [
            (write, [(field.time_last(arrays[field.name]), field.pad) for field in fields])
            for write, fields in self._passes
        ]
        try:
            for load in loads:
                for packed in load.read(source, stopwatch):
                    for write, outputs in passes:
                        write(packed, *outputs)
        except LoadError:
            self._pause = self._next_pause
            self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
            return []
        self._next_pause = 0
        return names


def _passes(fields: list[PaddedField]) -> Iterator[tuple[Callable[..., None], list[PaddedField]]]:
    """Each way through the samples, and the fields that it writes: two, if they share an FFT."""
    while fields:
        field = fields.pop(0)
        feature = field.feature
        assert isinstance(feature, SignalFeature)
        for other in fields:
            if isinstance(feature, SpectrogramFeature) and (
                both := feature.paired_with(other.feature)
            ):
                fields.remove(other)
                yield both, [field, other]
                break
        else:
            yield feature.fill_rows, [field]

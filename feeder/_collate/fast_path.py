"""Fills whole fields in a few native calls, because Python code for each row holds the GIL.

It handles text tokens and 16-bit mono audio. The builder writes all else row by row.
"""

import threading
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._codecs import flac
from feeder._codecs.audio_info import FLAC_SLACK_BYTES, MAX_SAMPLES_PER_READ
from feeder._collate.fields import FieldSpans, PaddedField
from feeder._collate.planner import BatchPlan, BatchPlanGroup
from feeder._core.arrays import Ints, Ints2D
from feeder._core.stopwatch import Stopwatch
from feeder._dsp.arrays import PackedClips
from feeder._features.audio import ClipAudio
from feeder._features.base import SignalFeature
from feeder._features.examples import Examples
from feeder._features.kinds.spectrogram import SpectrogramFeature
from feeder._features.kinds.tokens import TokensFeature
from feeder._io import batched_source

# Audio is read and used this much at a time, so that it stays in the processor's cache.
_BYTES_AT_ONCE = 2**22

_LONGEST_PAUSE = 63  # in batches

_thread_buffers = threading.local()

_Arrays = Mapping[str, NDArray[Any]]


class BulkTokenWriter:
    """Writes the fields of text tokens for a whole batch at once."""

    def __init__(self, fields: Mapping[str, PaddedField]) -> None:
        self._fields = {
            name: (field, field.feature)
            for name, field in fields.items()
            if field.is_direct
            and isinstance(field.feature, TokensFeature)
            and field.feature.is_text
        }

    def fill(self, examples: Examples, order: Ints, arrays: _Arrays) -> list[str]:
        """Returns the names of the fields that it has filled."""
        for name, (field, feature) in self._fields.items():
            rows = field.time_last(arrays[name])
            feature.fill_all(examples.table, examples.clips[order], rows, field.pad)
        return list(self._fields)


class BulkAudioWriter:
    """Reads a batch's audio, and writes its waveforms and spectrograms, in a few native calls.

    It takes the fields that are computed directly from the clips' audio, at one rate and with one
    crop.
    """

    def __init__(self, fields: Mapping[str, PaddedField], crops: bool) -> None:
        self.fields: dict[str, PaddedField] = {}
        self._input: tuple[ClipAudio, bool] | None = None  # and whether it is cropped
        for name, field in fields.items():
            source = field.crop_source
            if field.computed and field.is_direct and isinstance(source, ClipAudio):
                wanted = source, crops and bool(field.cropped)
                if not source.column and self._input in (None, wanted):
                    self._input = wanted
                    self.fields[name] = field
        self._passes = list(_passes(list(self.fields.values())))
        # A bulk read that fails is wasted, and for MP3 or 24-bit FLAC all do. So it backs off.
        self._pause = self._next_pause = 0

    def fill(self, batch_plan: BatchPlan, arrays: _Arrays, stopwatch: Stopwatch) -> list[str]:
        """Returns the names of the filled fields: all, or none if the clips do not allow it."""
        if not self._input:
            return []
        if self._pause > 0:
            self._pause -= 1
            return []
        group, names, (source, is_cropped) = batch_plan.group, list(self.fields), self._input
        if self not in group.cache:
            group.cache[self] = _plan_reads(
                group, group.spans[names[0]], source.sample_rate, is_cropped
            )
        if not (reads := group.cache[self].get(batch_plan.number)):
            return []
        passes = [
            (write, [(field.time_last(arrays[field.name]), field.pad) for field in fields])
            for write, fields in self._passes
        ]
        try:
            for read in reads:
                for packed in read.run(source, stopwatch):
                    for write, outputs in passes:
                        write(packed, *outputs)
        except _BulkReadError:
            self._pause = self._next_pause
            self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
            return []
        self._next_pause = 0
        return names


class _BulkReadError(Exception):
    """A file differs from its index entry. Reading clip by clip will find the cause."""


class _BulkRead(NamedTuple):
    """A group of clips that one native call reads into a thread's buffer."""

    requests: Ints2D
    spans: Ints2D  # as in PackedClips
    # Where any clip needs decoding or resampling: a row for each, as `flac.decode_all` takes them.
    streams: Ints2D | None

    def run(self, source: ClipAudio, stopwatch: Stopwatch) -> Iterator[PackedClips]:
        """Read, decode and resample. Each result is valid only until the next is asked for."""
        if not hasattr(_thread_buffers, "memory"):
            _thread_buffers.memory = np.empty(_BYTES_AT_ONCE, np.uint8)
            _thread_buffers.resampled = np.empty(_BYTES_AT_ONCE // 2, np.float32)
        memory, samples = _thread_buffers.memory, _thread_buffers.memory.view(np.int16)
        stopwatch.lap("features")
        is_read = batched_source.read_all(self.requests, memory)
        stopwatch.lap("disk")
        if not is_read:
            raise _BulkReadError
        if self.streams is None:
            yield PackedClips(samples, self.spans)
            return
        coded, rates = self.streams[self.streams[:, 1] > 0], self.streams[:, 2]
        if len(coded) and not flac.decode_all(memory, coded, samples):
            raise _BulkReadError
        for rate in set(rates.tolist()):
            clips = PackedClips(samples, self.spans[rates == rate])
            converted = source.resample_packed(clips, rate, _thread_buffers.resampled)
            stopwatch.lap("decoding")
            yield from converted
            stopwatch.lap("features")


def _plan_reads(
    group: BatchPlanGroup, crop: FieldSpans, sample_rate: int, is_cropped: bool
) -> dict[int, list[_BulkRead]]:
    """The reads of each batch that has only raw PCM clips, or whole FLAC files."""
    table, clips = group.examples.table, group.examples.clips
    if (locations := table.locations(clips)) is None:
        return {}
    coded, rates, frames = locations["coded_bytes"], table.sample_rates[clips], table.frames[clips]
    is_ready = (coded == batched_source.RAW_PCM) & (rates == sample_rate)
    if is_cropped:
        fits = is_ready & (crop.starts >= 0) & (crop.starts + crop.sizes <= crop.full_sizes)
    else:
        fits = (coded != batched_source.UNSUPPORTED) & (frames <= MAX_SAMPLES_PER_READ)
    # A coded file is read to just after the place of its samples. Room is counted in samples.
    is_coded, samples = coded > 0, np.where(is_ready, crop.sizes, frames)
    room = samples + is_coded * ((coded + FLAC_SLACK_BYTES + 1) // 2)
    fits &= 2 * room <= _BYTES_AT_ONCE

    ends = [0, *room.cumsum().tolist()]
    at = np.array(ends[:-1])
    chunks = {
        number: list(_chunks(ends, *group.edges[number : number + 2]))
        for number in np.flatnonzero(np.logical_and.reduceat(fits, group.edges[:-1])).tolist()
    }
    for rows in (rows for own in chunks.values() for rows in own):
        at[rows] -= ends[rows.start]
    read_to = 2 * (at + is_coded * samples)
    requests = batched_source.make_requests(
        locations, 2 * crop.starts, np.where(is_coded, coded, 2 * samples), read_to
    )
    spans = np.stack([at, at + samples, group.positions], axis=1)
    streams, ready = flac.stream_table(read_to, coded, rates, frames, at), is_ready.tolist()
    return {
        number: [
            _BulkRead(requests[r], spans[r], None if all(ready[r]) else streams[r]) for r in own
        ]
        for number, own in chunks.items()
    }


def _chunks(ends: list[int], begin: int, stop: int) -> Iterator[slice]:
    """Split the rows from `begin` to `stop` into groups that fit the buffer."""
    while begin < stop:
        end = bisect(ends, ends[begin] + _BYTES_AT_ONCE // 2, begin, stop + 1) - 1
        yield slice(begin, end)
        begin = end


def _passes(fields: list[PaddedField]) -> Iterator[tuple[Callable[..., None], list[PaddedField]]]:
    """Each pass over the samples, with the fields that it writes: two, if they share an FFT."""
    while fields:
        field = fields.pop(0)
        feature = field.feature
        assert isinstance(feature, SignalFeature)
        for other in fields:
            both = isinstance(feature, SpectrogramFeature) and feature.paired_with(other.feature)
            if both:
                fields.remove(other)
                yield both, [field, other]
                break
        else:
            yield feature.fill_rows, [field]

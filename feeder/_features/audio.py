"""The features that give audio samples: as decoded, resampled, and transformed.

Each computes a whole chunk of rows at once.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from feeder._codecs.batch import BatchReader, DecodedClips
from feeder._core.arrays import Audio, Ints
from feeder._dsp import mixing, transforms, waveform
from feeder._dsp.arrays import PackedClips, pack_clip, to_float
from feeder._dsp.resampling import Resampler, resample_all, resampled_length
from feeder._features.base import MISSING, Feature
from feeder._features.examples import Chunk, CropSpans, Example, Examples, blaming
from feeder._features.related import RelatedAudio
from feeder._features.transforms import AudioTransform
from feeder._io import batched_source
from feeder._io.source import Prefetched
from feeder._sampling.rng import RngPurpose

_FILTER_MARGIN = 256  # in samples of the lower rate


class AudioFeature(Feature):
    """The base of the features that give samples. One clip's samples come from its chunk's."""

    sample_rate: int

    @abstractmethod
    def compute_clips(self, chunk: Chunk) -> list[PackedClips]: ...

    def crop_clips(self, chunk: Chunk, crop: CropSpans) -> list[PackedClips]:
        return _cut(self.get_clips(chunk), chunk, crop, crop.starts)

    def scratch_bytes(self, examples: Examples, crop: CropSpans | None = None) -> Ints:
        return self.inputs[0].scratch_bytes(examples) + 4 * self.lengths(examples)

    def compute(self, example: Example) -> Audio:
        # A copy, because the caller may keep it for longer than the chunk's memory lasts.
        return self._samples(example).copy()

    def exact_length(self, example: Example) -> int:
        return len(self._samples(example))

    def _samples(self, example: Example) -> Audio:
        chunk = example.chunk if self.is_always_needed else example.alone()
        if (key := (self, "by row")) not in chunk.cache:
            parts = self.get_clips(chunk)
            chunk.cache[key] = {row: clip for part in parts for clip, row in part.clips()}
        return chunk.cache[key][example.row]  # type: ignore[no-any-return]


@runtime_checkable
class _AudioColumnTable(Protocol):
    """A clip table that can read the audio files that one of its columns names."""

    def read_named(self, clip: int, column: str) -> tuple[Audio, int]:
        """The samples and the rate of the audio file that a column names."""


class _SpanReader:
    """Reads frames [start, stop) of some examples' audio at its own rate, a chunk at a time."""

    def __init__(self, examples: Examples, starts: Ints, stops: Ints) -> None:
        self._starts, self._stops, self._offset = starts, stops, examples.offset
        table, clips, self._batch = examples.table, examples.clips, None
        # For a single clip, planning would cost more than it saves.
        if len(clips) > 1 and (locations := table.locations(clips)) is not None:
            self._batch = BatchReader(locations, starts, stops, lambda n: table.open(clips.item(n)))
        self.nbytes = self._batch.nbytes if self._batch else 4 * (stops - starts)

    def read(self, chunk: Chunk) -> DecodedClips:
        rows, first_row = chunk.rows_after(self._offset), chunk.rows.start
        stopwatch = chunk.stopwatch
        stopwatch.lap("features")
        if self._batch:
            decoded, left = self._batch.read(rows, first_row, chunk.scratch, stopwatch)
        else:
            decoded, left = [], list(range(first_row, chunk.rows.stop))
        for row in left:
            table, clip = chunk.examples.table, chunk.examples.clips.item(row)
            at = rows.start + row - first_row
            with blaming(row):
                samples = table.read(clip, self._starts.item(at), self._stops.item(at), stopwatch)
            decoded.append((table.sample_rates.item(clip), pack_clip(samples, row)))
        return decoded

    def prefetch(self, examples: Examples) -> Iterable[Prefetched | None]:
        first = examples.offset - self._offset
        return self._batch.prefetch(slice(first, first + len(examples))) if self._batch else ()


class _CropReads(NamedTuple):
    """How `ClipAudio` reads the crops of a group of examples."""

    reader: _SpanReader
    starts: Ints | None  # where each crop starts in what is read; None if that is just the crop


class ClipAudio(AudioFeature):
    """Reads a clip's audio, or the file that a column names, and resamples it to one rate."""

    store_tag = "Recording"

    def __init__(
        self,
        sample_rate: int,
        resampler: Resampler,
        column: str | None,
        resamples_slices: bool = False,
        is_exact: bool = True,
    ) -> None:
        """With `is_exact`, the samples are rounded exactly as the named resampler rounds them."""
        self._is_exact = is_exact
        self.resamples_slices = resamples_slices
        self.sample_rate = sample_rate
        self.settings = (sample_rate, resampler, column)
        self.own_dependencies = ("audio", "columns") if column else ("audio",)
        self.column = column
        self._resampler = resampler

    @property
    def has_known_length(self) -> bool:
        return self.column is None

    def lengths(self, examples: Examples) -> Ints:
        table, clips = examples.table, examples.clips
        rates = table.sample_rates[clips]
        lengths = resampled_length(table.frames[clips], rates, self.sample_rate, self._resampler)
        return np.where(table.has_audio[clips], lengths, MISSING)

    def compute_clips(self, chunk: Chunk) -> list[PackedClips]:
        return self._resampled(self._decoded(chunk), chunk)

    def crop_clips(self, chunk: Chunk, crop: CropSpans) -> list[PackedClips]:
        if (reads := self._crop_reads(crop)) is None:
            return super().crop_clips(chunk, crop)
        parts = self._resampled(reads.reader.read(chunk), chunk)
        return parts if reads.starts is None else _cut(parts, chunk, crop, reads.starts)

    def scratch_bytes(self, examples: Examples, crop: CropSpans | None = None) -> Ints:
        reads = crop and self._crop_reads(crop)
        nbytes = (reads.reader if reads else _whole_clips(examples)).nbytes
        is_resampled = examples.table.sample_rates[examples.clips] != self.sample_rate
        samples = crop.stops - crop.starts if crop and reads else self.lengths(examples)
        return nbytes + np.where(is_resampled, 4 * samples, 0)

    def _resampled(self, decoded: DecodedClips, chunk: Chunk) -> list[PackedClips]:
        parts = []
        for rate, clips in decoded:
            parts += resample_all(
                clips, rate, self.sample_rate, self._resampler, self._is_exact, chunk.scratch
            )
        chunk.stopwatch.lap("decoding")
        return parts

    def get_slice(self, example: Example, start: int, stop: int) -> Audio:
        audio = example.cache.get(key := (self, start, stop))
        if audio is None:
            rate = example.table.sample_rates.item(example.clip)
            if self.column or not (rate == self.sample_rate or self.resamples_slices):
                return self.get(example)[start:stop]
            chunk = example.alone()
            examples = chunk.examples.slice(chunk.rows)
            starts, stops, sizes = np.array([[start], [stop], [self.exact_length(example)]])
            crop = CropSpans(examples, starts, stops, sizes, reflects=False)
            (part,) = self.crop_clips(chunk, crop)
            audio = example.cache[key] = next(part.clips())[0].copy()
        return audio

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        if span:
            self.get_slice(example, *span)
        else:
            self._decoded(example.alone())

    def prefetch(
        self, examples: Examples, crop: CropSpans | None = None
    ) -> Iterable[Prefetched | None]:
        if self.column:
            return ()
        reads = crop and self._crop_reads(crop)
        return (reads.reader if reads else _whole_clips(examples.group)).prefetch(examples)

    def preload_crop(self, example: Example, crop: CropSpans) -> None:
        self.get_clips(example.chunk, crop)

    def exact_length(self, example: Example) -> int:
        if self.column:
            return super().exact_length(example)
        table, clip = example.table, example.clip
        frames, rate = table.frames.item(clip), table.sample_rates.item(clip)
        return resampled_length(frames, rate, self.sample_rate, self._resampler)

    def warm_up(self) -> None:
        batched_source.load_kernel()

    def _decoded(self, chunk: Chunk) -> DecodedClips:
        """The whole clips at their own rates. Features of all rates share them."""
        if (key := (ClipAudio, self.column)) not in chunk.cache:
            if self.column:
                chunk.cache[key] = chunk.map(self._read_named)
            else:
                chunk.cache[key] = _whole_clips(chunk.examples.group).read(chunk)
        return chunk.cache[key]  # type: ignore[no-any-return]

    def _read_named(self, example: Example) -> tuple[int, PackedClips]:
        assert self.column
        assert isinstance(example.table, _AudioColumnTable)
        example.stopwatch.lap("features")
        samples, rate = example.table.read_named(example.clip, self.column)
        return rate, pack_clip(samples, example.row)

    def _crop_reads(self, crop: CropSpans) -> _CropReads | None:
        """None if every clip must be read whole."""
        if self not in crop.cache:
            crop.cache[self] = None if self.column else self._plan_crop_reads(crop)
        return crop.cache[self]  # type: ignore[no-any-return]

    def _plan_crop_reads(self, crop: CropSpans) -> _CropReads | None:
        examples, starts, stops = crop.examples, crop.starts, crop.stops
        rates = examples.table.sample_rates[examples.clips]
        frames = examples.table.frames[examples.clips]
        is_partial = (starts >= 0) & (stops <= crop.full_sizes)
        is_same_rate = rates == self.sample_rate
        if (is_partial & is_same_rate).all():
            return _CropReads(_SpanReader(examples, starts, stops), None)

        # A read starts at a sample that both rates share, so that the filter has its usual phase.
        common = np.gcd(rates, self.sample_rate)
        inputs, outputs = rates // common, self.sample_rate // common
        margin = ~is_same_rate * -(-_FILTER_MARGIN * np.maximum(inputs, outputs) // outputs)
        periods = np.maximum(starts * inputs // outputs - margin, 0) // inputs
        ends = -(-stops * inputs // outputs) + margin
        is_partial &= is_same_rate | self.resamples_slices
        if self._resampler == "torchaudio":
            is_partial &= ends <= frames  # It rounds a long clip's length unlike a part's.
        if not is_partial.any():
            return None
        periods, ends = periods * is_partial, np.where(is_partial, np.minimum(ends, frames), frames)
        reader = _SpanReader(examples, periods * inputs, ends)
        return _CropReads(reader, starts - periods * outputs)


class ResampledAudio(AudioFeature):
    """Resamples the audio of another feature."""

    store_tag = "Resampled"

    def __init__(self, samples: Feature, sample_rate: int, resampler: Resampler) -> None:
        self.inputs = (samples,)
        self.sample_rate = sample_rate
        self.settings = (sample_rate, resampler)
        self._source_rate = samples.sample_rate or sample_rate
        self._resampler = resampler

    def lengths(self, examples: Examples) -> Ints:
        given = self.inputs[0].lengths(examples)
        lengths = resampled_length(given, self._source_rate, self.sample_rate, self._resampler)
        return np.where(given == MISSING, MISSING, lengths)

    def compute_clips(self, chunk: Chunk) -> list[PackedClips]:
        rates = self._source_rate, self.sample_rate
        return [
            part
            for clips in self.inputs[0].get_clips(chunk)
            for part in resample_all(clips, *rates, self._resampler, True, chunk.scratch)
        ]

    def compute(self, example: Example) -> Audio:
        return to_float(super().compute(example))


class TransformedAudio(AudioFeature):
    """Applies a list of transforms, such as gain or trimming, to a clip's audio."""

    store_tag = "Transformed"

    def __init__(
        self,
        audio: ClipAudio,
        transforms: Sequence[AudioTransform],
        related: Mapping[int, RelatedAudio],
    ) -> None:
        """`related` has the audio for each transform that needs some, by its position."""
        self._related = related
        self.inputs = (audio,)
        self.sample_rate = audio.sample_rate
        self.settings = tuple(transform.identity for transform in transforms)
        self.is_random = any(transform.is_random for transform in transforms)
        # With their positions, because a transform's random numbers depend on its position.
        self.speeds = [(n, t.identity) for n, t in enumerate(transforms) if t.changes_speed]
        self.can_slow_down = any(transform.can_slow_down for transform in transforms)
        self._transforms = transforms

    @property
    def has_known_length(self) -> bool:
        return super().has_known_length and all(each.keeps_length for each in self._transforms)

    def lengths(self, examples: Examples) -> Ints:
        return self.inputs[0].lengths(examples)

    def compute_clips(self, chunk: Chunk) -> list[PackedClips]:
        parts = [
            waveform.float_copy(clips, chunk.scratch) for clips in self.inputs[0].get_clips(chunk)
        ]
        for position, transform in enumerate(self._transforms):
            purpose = RngPurpose.TRANSFORM.format(position=position)
            related = self._related.get(position)
            parts = transform.apply(parts, self.sample_rate, chunk, purpose, related)
        return parts

    def scratch_bytes(self, examples: Examples, crop: CropSpans | None = None) -> Ints:
        related = self._related.values() if examples.rng else ()
        return super().scratch_bytes(examples) + sum(e.scratch_bytes(examples) for e in related)

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        super().preload(example)
        for related in self._related.values() if example.in_epoch else ():
            related.read(example.alone())

    def prefetch(
        self, examples: Examples, crop: CropSpans | None = None
    ) -> Iterable[Prefetched | None]:
        yield from super().prefetch(examples)
        for related in self._related.values() if examples.rng else ():
            yield from related.prefetch(examples)

    def warm_up(self) -> None:
        transforms.load_kernels()
        if self._related:
            mixing.load_kernels()


def give_audio(example: Example, samples: Audio) -> None:
    """Make the features of an example use these samples, so that they do not read its clip."""
    rate = example.table.sample_rates.item(example.clip)
    example.alone().cache[ClipAudio, None] = [(rate, pack_clip(samples, example.row))]


def _whole_clips(group: Examples) -> _SpanReader:
    def plan() -> _SpanReader:
        frames = group.table.frames[group.clips]
        return _SpanReader(group, 0 * frames, frames)

    return group.cached(_SpanReader, plan)


def _cut(
    parts: list[PackedClips], chunk: Chunk, crop: CropSpans, starts: Ints
) -> list[PackedClips]:
    """Cut the crops from clips in which they begin at `starts`."""
    cut = []
    for clips in parts:
        rows = clips.rows + (chunk.examples.offset - crop.examples.offset)
        first = starts[rows]
        last = first + crop.stops[rows] - crop.starts[rows]
        cut.append(waveform.crop_clips(clips, first, last, crop.reflects, chunk.scratch))
    return cut

"""The features that give audio samples: as decoded, resampled, and transformed."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Protocol, runtime_checkable

import numpy as np

from feeder._core.arrays import Audio, Floats, Ints
from feeder._core.errors import SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._dsp.arrays import PackedClips
from feeder._dsp.resampling import Resampler, resample, resample_all, resampled_length
from feeder._features.base import MISSING, Feature
from feeder._features.examples import Example, Examples
from feeder._features.transforms import AudioTransform
from feeder._sampling.rng import RngPurpose

_FILTER_MARGIN = 256  # in samples of the lower rate


@runtime_checkable
class _AudioColumnTable(Protocol):
    """A clip table that can read the audio files that one of its columns names."""

    def read_named(self, clip: int, column: str) -> tuple[Audio, int]:
        """The samples and the rate of the audio file that a column names."""


class ClipAudio(Feature):
    """Reads a clip's audio, or the file that a column names, and resamples it to one rate."""

    store_tag = "Recording"
    sample_rate: int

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

    def compute(self, example: Example) -> Audio:
        return self._resampled(*self._decoded(example), example.stopwatch)

    def _resampled(self, audio: Audio, rate: int, stopwatch: Stopwatch) -> Audio:
        if rate != self.sample_rate:
            stopwatch.lap("features")
            audio = resample(audio, rate, self.sample_rate, self._resampler, self._is_exact)
            stopwatch.lap("decoding")
        return audio

    def resample_packed(self, clips: PackedClips, rate: int, out: Floats) -> list[PackedClips]:
        return resample_all(clips, rate, self.sample_rate, self._resampler, self._is_exact, out)

    def get_slice(self, example: Example, start: int, stop: int) -> Audio:
        audio = example.cache.get(key := (self, start, stop))
        if audio is None:
            rate = example.table.sample_rates.item(example.clip)
            if self.column or not (rate == self.sample_rate or self.resamples_slices):
                return self.get(example)[start:stop]
            example.stopwatch.lap("features")
            if rate == self.sample_rate:
                audio = example.table.read(example.clip, start, stop, example.stopwatch)
            else:
                audio = self._resampled_slice(example, rate, start, stop)
            example.cache[key] = audio
        return audio

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        if span:
            self.get_slice(example, *span)
        else:
            self._decoded(example)

    def exact_length(self, example: Example) -> int:
        if self.column:
            return super().exact_length(example)
        table, clip = example.table, example.clip
        frames, rate = table.frames.item(clip), table.sample_rates.item(clip)
        return resampled_length(frames, rate, self.sample_rate, self._resampler)

    def _resampled_slice(self, example: Example, rate: int, start: int, stop: int) -> Audio:
        """Starts at a sample that both rates share, so the filter has the same phase as usual."""
        ratio = Fraction(rate, self.sample_rate)
        margin = math.ceil(_FILTER_MARGIN * max(float(ratio), 1))
        periods = max(math.floor(start * ratio) - margin, 0) // ratio.numerator
        end = math.ceil(stop * ratio) + margin
        last = min(end, example.table.frames.item(example.clip))
        audio = example.table.read(example.clip, periods * ratio.numerator, last, example.stopwatch)
        if self._resampler == "torchaudio" and last < end:
            # It may round a long clip's length up by some samples, which come from the silence.
            audio = np.pad(audio, (0, end - last))
        audio = self._resampled(audio, rate, example.stopwatch)
        return audio[start - periods * ratio.denominator :][: stop - start]

    def _decoded(self, example: Example) -> tuple[Audio, int]:
        if (key := (ClipAudio, self.column)) not in example.cache:
            example.cache[key] = self._read(example)
        return example.cache[key]  # type: ignore[no-any-return]

    def _read(self, example: Example) -> tuple[Audio, int]:
        table, clip = example.table, example.clip
        example.stopwatch.lap("features")
        if self.column:
            assert isinstance(table, _AudioColumnTable)
            return table.read_named(clip, self.column)
        return table.read(clip, 0, None, example.stopwatch), int(table.sample_rates[clip])


class ResampledAudio(Feature):
    """Resamples the audio of another feature."""

    store_tag = "Resampled"
    sample_rate: int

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

    def compute(self, example: Example) -> Audio:
        audio = self.inputs[0].get(example)
        if audio.ndim != 1 or not (audio.dtype.kind == "f" or audio.dtype == np.int16):
            raise SettingsError(
                f"The field that `of` names is {audio.dtype} {list(audio.shape)}. It must be "
                "samples in one dimension, as floats or int16."
            )
        audio = audio if audio.dtype == np.int16 else np.ascontiguousarray(audio, np.float32)
        return resample(audio, self._source_rate, self.sample_rate, self._resampler)


class TransformedAudio(Feature):
    """Applies a list of transforms, such as gain or trimming, to a clip's audio."""

    store_tag = "Transformed"
    sample_rate: int

    def __init__(self, audio: ClipAudio, transforms: Sequence[AudioTransform]) -> None:
        self.inputs = (audio,)
        self.sample_rate = audio.sample_rate
        self.settings = tuple(transform.identity for transform in transforms)
        self.is_random = any(transform.is_random for transform in transforms)
        # With their positions, because a transform's random numbers depend on its position.
        self.speeds = [(n, t.identity) for n, t in enumerate(transforms) if t.changes_speed]
        self._transforms = transforms

    @property
    def has_known_length(self) -> bool:
        return super().has_known_length and all(each.keeps_length for each in self._transforms)

    def lengths(self, examples: Examples) -> Ints:
        return self.inputs[0].lengths(examples)

    def compute(self, example: Example) -> Audio:
        audio = self.inputs[0].get(example)
        for position, transform in enumerate(self._transforms):
            purpose = RngPurpose.TRANSFORM.format(position=position)
            audio = transform.apply(audio, self.sample_rate, example, purpose)
        return audio

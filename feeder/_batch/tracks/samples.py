"""A clip's audio: as recorded, resampled and transformed."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Protocol, runtime_checkable

import numpy as np

from feeder._batch.items import Audio, Integers, Item, Items
from feeder._batch.tracks.base import LACKING, Track
from feeder._batch.transforms import Transform
from feeder._dsp import Packed, Resampler, resample, resample_all, resampled_length
from feeder._dsp.arrays import Floats
from feeder._errors import SettingsError
from feeder._plan.chance import Purpose
from feeder._stopwatch import Stopwatch

_FILTER_REACH = 256  # in samples of the lower rate


@runtime_checkable
class _NamesFiles(Protocol):
    def read_named(self, clip: int, column: str) -> tuple[Audio, int]:
        """The samples and the rate of the audio file that a column names."""


class Recording(Track):
    """The clip's own audio, or that of the file which `column` names."""

    store_tag = "Recording"
    sample_rate: int

    def __init__(
        self,
        sample_rate: int,
        resampler: Resampler,
        column: str | None,
        resamples_parts: bool = False,
        is_exact: bool = True,
    ) -> None:
        """`is_exact` asks for the resampler's own rounding."""
        self._is_exact = is_exact
        self.resamples_parts = resamples_parts
        self.sample_rate = sample_rate
        self.settings = (sample_rate, resampler, column)
        self.own_uses = ("audio", "columns") if column else ("audio",)
        self.column = column
        self._resampler = resampler

    @property
    def is_sized(self) -> bool:
        return self.column is None

    def lengths(self, items: Items) -> Integers:
        table, clips = items.table, items.clips
        rates = table.sample_rates[clips]
        lengths = resampled_length(table.frames[clips], rates, self.sample_rate, self._resampler)
        return np.where(table.has_audio[clips], lengths, LACKING)

    def make(self, item: Item) -> Audio:
        return self._converted(*self._recorded(item), item.stopwatch)

    def _converted(self, audio: Audio, rate: int, stopwatch: Stopwatch) -> Audio:
        """Samples at this track's rate."""
        if rate != self.sample_rate:
            stopwatch.lap("features")
            audio = resample(audio, rate, self.sample_rate, self._resampler, self._is_exact)
            stopwatch.lap("decoding")
        return audio

    def all_converted(self, clips: Packed, rate: int, room: Floats) -> list[Packed]:
        return resample_all(clips, rate, self.sample_rate, self._resampler, self._is_exact, room)

    def part(self, item: Item, start: int, stop: int) -> Audio:
        audio = item.made.get(key := (self, start, stop))
        if audio is None:
            rate = item.table.sample_rates.item(item.clip)
            if self.column or not (rate == self.sample_rate or self.resamples_parts):
                return self.whole(item)[start:stop]
            item.stopwatch.lap("features")
            if rate == self.sample_rate:
                audio = item.table.read(item.clip, start, stop, item.stopwatch)
            else:
                audio = self._resampled_part(item, rate, start, stop)
            item.made[key] = audio
        return audio

    def load(self, item: Item, span: tuple[int, int] | None = None) -> None:
        if span:
            self.part(item, *span)
        else:
            self._recorded(item)

    def measure(self, item: Item) -> int:
        if self.column:
            return super().measure(item)
        frames, rate = item.table.frames.item(item.clip), item.table.sample_rates.item(item.clip)
        return resampled_length(frames, rate, self.sample_rate, self._resampler)

    def _resampled_part(self, item: Item, rate: int, start: int, stop: int) -> Audio:
        """From a sample that both rates share, so that the filter stands as for the whole clip."""
        ratio = Fraction(rate, self.sample_rate)
        margin = math.ceil(_FILTER_REACH * max(float(ratio), 1))
        periods = max(math.floor(start * ratio) - margin, 0) // ratio.numerator
        last = min(math.ceil(stop * ratio) + margin, item.table.frames.item(item.clip))
        audio = item.table.read(item.clip, periods * ratio.numerator, last, item.stopwatch)
        audio = self._converted(audio, rate, item.stopwatch)
        return audio[start - periods * ratio.denominator :][: stop - start]

    def _recorded(self, item: Item) -> tuple[Audio, int]:
        if (key := (Recording, self.column)) not in item.made:
            item.made[key] = self._read(item)
        return item.made[key]  # type: ignore[no-any-return]

    def _read(self, item: Item) -> tuple[Audio, int]:
        table, clip = item.table, item.clip
        item.stopwatch.lap("features")
        if self.column:
            assert isinstance(table, _NamesFiles)
            return table.read_named(clip, self.column)
        return table.read(clip, 0, None, item.stopwatch), int(table.sample_rates[clip])


class Resampled(Track):
    store_tag = "Resampled"
    sample_rate: int

    def __init__(self, samples: Track, sample_rate: int, resampler: Resampler) -> None:
        self.inputs = (samples,)
        self.sample_rate = sample_rate
        self.settings = (sample_rate, resampler)
        self._from = samples.sample_rate or sample_rate
        self._resampler = resampler

    def lengths(self, items: Items) -> Integers:
        given = self.inputs[0].lengths(items)
        lengths = resampled_length(given, self._from, self.sample_rate, self._resampler)
        return np.where(given == LACKING, LACKING, lengths)

    def make(self, item: Item) -> Audio:
        audio = self.inputs[0].whole(item)
        if audio.ndim != 1 or not (audio.dtype.kind == "f" or audio.dtype == np.int16):
            raise SettingsError(
                f"The field that `of` names is {audio.dtype} {list(audio.shape)}. It must be "
                "samples in one dimension, as floats or int16."
            )
        audio = audio if audio.dtype == np.int16 else np.ascontiguousarray(audio, np.float32)
        return resample(audio, self._from, self.sample_rate, self._resampler)


class Transformed(Track):
    store_tag = "Transformed"
    sample_rate: int

    def __init__(self, recording: Recording, transforms: Sequence[Transform]) -> None:
        self.inputs = (recording,)
        self.sample_rate = recording.sample_rate
        self.settings = tuple(transform.identity for transform in transforms)
        self.is_random = any(transform.is_random for transform in transforms)
        # With their places, since a transform's chance depends on that.
        self.speeds = [(n, t.identity) for n, t in enumerate(transforms) if t.changes_speed]
        self._transforms = transforms

    @property
    def is_sized(self) -> bool:
        return super().is_sized and all(transform.keeps_length for transform in self._transforms)

    def lengths(self, items: Items) -> Integers:
        return self.inputs[0].lengths(items)

    def make(self, item: Item) -> Audio:
        audio = self.inputs[0].whole(item)
        for place, transform in enumerate(self._transforms):
            audio = transform.apply(
                audio, self.sample_rate, item, Purpose.TRANSFORM.format(position=place)
            )
        return audio

"""A clip's audio: as recorded, resampled and transformed."""

from collections.abc import Sequence

import numpy as np

from feeder._batch.items import Audio, Integers, Item, Items
from feeder._batch.tracks.base import LACKING, Track
from feeder._batch.transforms import Transform
from feeder._dsp import Resampler, resample, resampled_length


class Recording(Track):
    """The clip's own audio, or that of the file which `column` names."""

    sample_rate: int

    def __init__(self, sample_rate: int, resampler: Resampler, column: str | None) -> None:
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
        audio, rate = self._recorded(item)
        if rate != self.sample_rate:
            item.stopwatch.lap("features")
            audio = resample(audio, rate, self.sample_rate, self._resampler)
            item.stopwatch.lap("decoding")
        return audio

    def part(self, item: Item, start: int, stop: int) -> Audio:
        audio = item.made.get(key := (self, start, stop))
        if audio is None:
            table, clip = item.table, item.clip
            if not self._reads_parts(item) or self in item.made:
                # All of it is resampled, so that a crop has the samples that the clip has there.
                return self.whole(item)[start:stop]
            item.stopwatch.lap("features")
            audio = item.made[key] = table.read(clip, start, stop, item.stopwatch)
        return audio

    def load(self, item: Item, span: tuple[int, int] | None = None) -> None:
        if span and self._reads_parts(item):
            self.part(item, *span)
        else:
            self._recorded(item)

    def measure(self, item: Item) -> int:
        if self.column:
            return super().measure(item)
        frames, rate = item.table.frames.item(item.clip), item.table.sample_rates.item(item.clip)
        return resampled_length(frames, rate, self.sample_rate, self._resampler)

    def _reads_parts(self, item: Item) -> bool:
        return not self.column and item.table.sample_rates.item(item.clip) == self.sample_rate

    def _recorded(self, item: Item) -> tuple[Audio, int]:
        if (key := (Recording, self.column)) not in item.made:
            item.made[key] = self._read(item)
        return item.made[key]  # type: ignore[no-any-return]

    def _read(self, item: Item) -> tuple[Audio, int]:
        table, clip = item.table, item.clip
        item.stopwatch.lap("features")
        if self.column:
            return table.read_named(clip, self.column)
        return table.read(clip, 0, None, item.stopwatch), int(table.sample_rates[clip])


class Resampled(Track):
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
        audio = audio if audio.dtype == np.int16 else np.ascontiguousarray(audio, np.float32)
        return resample(audio, self._from, self.sample_rate, self._resampler)


class Transformed(Track):
    sample_rate: int

    def __init__(self, recording: Recording, transforms: Sequence[Transform]) -> None:
        self.inputs = (recording,)
        self.sample_rate = recording.sample_rate
        self.settings = tuple(transform.identity for transform in transforms)
        self.is_random = any(transform.is_random for transform in transforms)
        self._transforms = transforms

    @property
    def is_sized(self) -> bool:
        return super().is_sized and all(transform.keeps_length for transform in self._transforms)

    def lengths(self, items: Items) -> Integers:
        return self.inputs[0].lengths(items)

    def make(self, item: Item) -> Audio:
        audio = self.inputs[0].whole(item)
        for place, transform in enumerate(self._transforms):
            audio = transform.apply(audio, self.sample_rate, item, f"transform {place}")
        return audio

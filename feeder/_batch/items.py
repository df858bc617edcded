"""The rows of one batch as fields see them, wherever their bytes come from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from feeder._dsp import resample, resampled_length
from feeder._stopwatch import Stopwatch

Integers = NDArray[np.int64]
Audio = NDArray[Any]  # int16, or float32 at full scale 1.0


class Clips(Protocol):
    """A table of clips: a stream's, or those that a client sent."""

    frames: Integers
    sample_rates: Integers
    token_counts: Integers
    speakers: Integers

    def id(self, clip: int) -> str: ...

    def tokens(self, clip: int) -> Integers: ...

    def cell(self, clip: int, column: str) -> str: ...

    def read(self, clip: int, start: int, stop: int | None, stopwatch: Stopwatch) -> Audio: ...


@dataclass(frozen=True)
class Crop:
    """Windows of `samples` that start on a multiple of `grid`, both counted at `sample_rate`."""

    samples: int
    grid: int
    sample_rate: int

    def starts(self, lengths: Integers, chance: NDArray[np.uint64]) -> Integers:
        choices = np.maximum(lengths - self.samples, 0) // self.grid + 1
        return np.array(chance % choices.astype(np.uint64), dtype=np.int64) * self.grid


class Items:
    """Some of a table's clips, each whole or cropped at a place that `chance` picks."""

    def __init__(
        self,
        table: Clips,
        clips: Integers,
        crop: Crop | None = None,
        chance: NDArray[np.uint64] | None = None,
    ) -> None:
        self.table = table
        self.clips = clips
        self._crop = crop
        self._chance = chance
        self._rates = table.sample_rates[clips]
        self._starts = np.zeros_like(clips)
        if crop and chance is not None:
            self._starts = crop.starts(self._whole_lengths(crop.sample_rate), chance)

    def __len__(self) -> int:
        return len(self.clips)

    def replacing(self, row: int, clip: int) -> "Items":
        clips = self.clips.copy()
        clips[row] = clip
        return Items(self.table, clips, self._crop, self._chance)

    def samples(self, sample_rate: int) -> Integers:
        lengths = self._whole_lengths(sample_rate)
        return np.minimum(lengths, self._crop.samples) if self._crop else lengths

    def each(self, stopwatch: Stopwatch) -> Iterator["Item"]:
        samples = self._crop.samples if self._crop else None
        columns = zip(self.clips.tolist(), self._rates.tolist(), self._starts.tolist(), strict=True)
        return (Item(self.table, *row, samples, stopwatch) for row in columns)

    def _whole_lengths(self, sample_rate: int) -> Integers:
        return resampled_length(self.table.frames[self.clips], self._rates, sample_rate)


class Item:
    """One row. Its audio is read once, however many fields want it."""

    def __init__(
        self, table: Clips, clip: int, rate: int, start: int, samples: int | None, watch: Stopwatch
    ) -> None:
        self.table = table
        self.clip = clip
        self._rate = rate
        self._start = start
        self._stop = None if samples is None else start + samples
        self._stopwatch = watch
        self._audio: dict[int, Audio] = {}

    def audio(self, sample_rate: int) -> Audio:
        if sample_rate not in self._audio:
            self._stopwatch.lap("features")
            self._audio[sample_rate] = self._load(sample_rate)
        return self._audio[sample_rate]

    def _load(self, sample_rate: int) -> Audio:
        if sample_rate == self._rate:
            stop = self._stop and min(self._stop, int(self.table.frames[self.clip]))
            return self.table.read(self.clip, self._start, stop, self._stopwatch)
        # The whole clip is resampled, so that a crop has the samples that the clip has there.
        whole = self.table.read(self.clip, 0, None, self._stopwatch)
        audio = resample(whole, self._rate, sample_rate)[self._start : self._stop]
        self._stopwatch.lap("decoding")
        return audio

"""Sums of a field's values over audio that is already decoded, for its mean and deviation."""

import numpy as np
from numpy.typing import NDArray

from feeder._batch.fields import PaddedField
from feeder._batch.items import Audio, Integers, Items
from feeder._stopwatch import Stopwatch
from feeder._stream.stream import Stream

Moments = NDArray[np.float64]
"""Along the last axis: the count of values, their sum, and the sum of their squares."""


def audio_fields(stream: Stream) -> dict[str, PaddedField]:
    padded = stream.config.builder.padded
    return {name: field for name, field in padded.items() if field.sample_rate}


def moments(fields: list[PaddedField], samples: Audio, sample_rate: int) -> Moments:
    """As [fields, 3], of the values that the daemon would serve for `samples`, less padding."""
    items = Items(_OneClip(samples, sample_rate), np.zeros(1, dtype=np.int64))
    item = next(items.each(Stopwatch()))
    sums = np.zeros((len(fields), 3))
    for place, field in enumerate(fields):
        if length := field.lengths(items).item():
            values = np.empty((*field.inner_shape, length), field.dtype)
            field.write(item, values)
            squares = np.square(values, dtype=np.float64)
            sums[place] = values.size, values.sum(dtype=np.float64), squares.sum()
    return sums


def mean_and_std(sums: Moments) -> tuple[float, float]:
    count, total, squares = sums.tolist()
    mean = total / count
    return mean, max(squares / count - mean**2, 0) ** 0.5


class _OneClip:
    """A table of clips that holds only audio."""

    def __init__(self, samples: Audio, sample_rate: int) -> None:
        self._samples = samples
        self.frames = np.array([len(samples)], dtype=np.int64)
        self.sample_rates = np.array([sample_rate], dtype=np.int64)
        self.token_counts = self.speakers = np.zeros(1, dtype=np.int64)

    def id(self, clip: int) -> str:
        return ""

    def tokens(self, clip: int) -> Integers:
        return np.empty(0, dtype=np.int64)

    def cell(self, clip: int, column: str) -> str:
        return ""

    def read(self, clip: int, start: int, stop: int | None, stopwatch: Stopwatch) -> Audio:
        return self._samples[start:stop]

"""The arrays of one name in all of a stream's corpora."""

import bisect
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._batch.tracks.base import LACKING
from feeder._corpus import Index
from feeder._errors import SettingsError
from feeder._stopwatch import Stopwatch


class JoinedArray:
    def __init__(self, name: str, indexes: Mapping[str, Index]) -> None:
        self._name = name
        self._arrays = [index.arrays.get(name) for index in indexes.values()]
        self._held = {corpus: i.arrays[name] for corpus, i in indexes.items() if name in i.arrays}
        self._starts: list[int] = np.cumsum([0, *map(len, indexes.values())]).tolist()
        self.dtype = np.result_type(*(array.dtype for array in self._held.values()))
        self.lengths = np.concatenate(
            [
                np.full(len(index), LACKING) if array is None else array.lengths
                for index, array in zip(indexes.values(), self._arrays, strict=True)
            ],
            dtype=np.int64,
        )
        self.made_with: Mapping[str, Mapping[str, float]] = {
            corpus: {
                **({"sample_rate": array.sample_rate} if array.sample_rate else {}),
                **({"hop_length": array.hop_length} if array.hop_length else {}),
                **array.made_with,
            }
            for corpus, array in self._held.items()
        }

    @property
    def inner_shape(self) -> tuple[int, ...]:
        shapes = {corpus: list(array.inner_shape) for corpus, array in self._held.items()}
        first = next(iter(shapes.values()))
        if any(shape != first for shape in shapes.values()):
            raise SettingsError(
                f"The frames of `{self._name}` differ in shape between corpora: {shapes}. "
                "Serve those corpora in separate streams."
            )
        return tuple(first)

    def read(self, clip: int, start: int, stop: int | None, watch: Stopwatch) -> NDArray[Any]:
        corpus = bisect.bisect_right(self._starts, clip) - 1
        array = self._arrays[corpus]
        assert array is not None
        return array.read(clip - self._starts[corpus], start, stop, watch)

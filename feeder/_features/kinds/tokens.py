"""Symbol ids, with marks and blanks."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._features.base import Feature
from feeder._features.examples import ClipTable, Example, Examples


class TokenSettings(Struct, frozen=True, kw_only=True):
    blanks: bool = False
    start: str | None = None
    end: str | None = None


class TextTokenIds(Feature):
    store_tag = "TextIds"
    dtype = np.dtype(np.int64)
    own_dependencies = ("tokens",)

    def lengths(self, examples: Examples) -> Ints:
        return examples.table.token_counts[examples.clips]

    def compute(self, example: Example) -> Ints:
        return example.table.tokens(example.clip)


class TokensFeature(Feature):
    store_tag = "Tokens"
    dtype = np.dtype(np.int64)

    def __init__(self, ids: Feature, start: list[int], end: list[int], blanks: bool) -> None:
        self.inputs = (ids,)
        self.settings = (start, end, blanks)
        self._start, self._end, self._blanks = start, end, blanks

    def lengths(self, examples: Examples) -> Ints:
        counts = self.inputs[0].lengths(examples)
        marked = counts + len(self._start) + len(self._end)
        return np.where(counts > 0, 2 * marked + 1 if self._blanks else marked, counts)

    @property
    def is_text(self) -> bool:
        return isinstance(self.inputs[0], TextTokenIds)

    def fill_all(self, table: ClipTable, clips: Ints, rows: NDArray[Any], pad: float) -> None:
        """`make` for a whole batch, in a few steps of NumPy. Only where it `is_text`."""
        counts = table.token_counts[clips][:, None]
        rows[...] = pad
        if self._blanks:
            rows[np.arange(rows.shape[1]) <= 2 * (counts + len(self._start + self._end))] = 0
            rows = rows[:, 1::2]
        if self._start:
            rows[:, 0] = self._start
            rows = rows[:, 1:]
        columns = np.arange(rows.shape[1])
        rows[columns < counts] = table.joined_tokens(clips)
        if self._end:
            rows[columns == counts] = self._end

    def compute(self, example: Example) -> Ints:
        ids = self.inputs[0].get(example)
        if self._start or self._end:
            ids = np.array([*self._start, *ids.tolist(), *self._end], np.int64)
        if not self._blanks:
            return ids
        spread = np.zeros(2 * len(ids) + 1, np.int64)
        spread[1::2] = ids
        return spread

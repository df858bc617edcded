"""The `tokens` kind of field."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._features.base import Feature
from feeder._features.examples import Chunk, ClipTable, Example, Examples, SpecialIds
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.kinds.array import or_corpus_array
from feeder._features.settings import (
    CorpusArraySettings,
    OutputSettings,
    PaddingSettings,
)
from feeder._features.spec import FingerprintRule


class TokenSettings(Struct, frozen=True, kw_only=True):
    """The settings that add start, end and blank symbols to a field of tokens."""

    blanks: bool = False
    """Inserts the id 0 between all tokens and at both ends, after `start` and `end` are added."""
    start: str | None = None
    """A symbol to put before the text."""
    end: str | None = None
    """A symbol to put after the text."""
    add_special_tokens: bool = True
    """Adds the special tokens that the stream's [`tokenizer`](text.md#tokenizers) puts around a
    text. They go inside `start` and `end`."""


class TokensSpec(FeatureSpec):
    """A `tokens` field holds the symbol ids of each clip's text, as int64 `[B, L]`."""

    kind = "tokens"
    groups = (PaddingSettings, TokenSettings, OutputSettings, CorpusArraySettings)
    fingerprint = FingerprintRule(
        "Tokens", (PaddingSettings, TokenSettings), (OutputSettings, CorpusArraySettings)
    )

    @property
    def special_symbols(self) -> list[str]:
        marks = self[TokenSettings].start, self[TokenSettings].end
        return [*(mark for mark in marks if mark is not None), *super().special_symbols]

    def make_feature(self, graph: FeatureGraph) -> Feature:
        settings = self[TokenSettings]
        start, end = (
            [] if mark is None else [graph.symbol_id(self, mark)]
            for mark in (settings.start, settings.end)
        )
        ids = or_corpus_array(graph, self, TextTokenIdsFeature(), {})
        table = graph.sources.table
        special = SpecialIds() if table is None else table.special_ids
        if settings.add_special_tokens and any(special):
            if not isinstance(ids, TextTokenIdsFeature):
                raise SettingsError(
                    f"{self.place}: the ids in the corpus's `{self[CorpusArraySettings].array}` "
                    "may hold the tokenizer's special tokens already. Set `add_special_tokens = "
                    "false`, and name any missing special tokens in `start` and `end`."
                )
            start, end = [*start, *special.before], [*special.after, *end]
        return TokensFeature(ids, start, end, settings.blanks)


class TextTokenIdsFeature(Feature):
    """Looks up the token ids of a clip's text, before start, end and blank ids are added."""

    store_tag = "TextIds"
    dtype = np.dtype(np.int64)
    own_dependencies = ("tokens",)

    def lengths(self, examples: Examples) -> Ints:
        return examples.table.token_counts[examples.clips]

    def compute(self, example: Example) -> Ints:
        return example.table.tokens(example.clip)


class TokensFeature(Feature):
    """Adds the start, end and blank symbols to a sequence of token ids."""

    store_tag = "Tokens"
    dtype = np.dtype(np.int64)

    def __init__(self, ids: Feature, start: list[int], end: list[int], blanks: bool) -> None:
        self.inputs = (ids,)
        self.settings = (start, end, blanks)
        self._start, self._end, self._blanks = start, end, blanks
        self.is_text = isinstance(ids, TextTokenIdsFeature)
        self.has_ids_from_array = not self.is_text

    def lengths(self, examples: Examples) -> Ints:
        counts = self.inputs[0].lengths(examples)
        marked = counts + len(self._start) + len(self._end)
        return np.where(counts > 0, 2 * marked + 1 if self._blanks else marked, counts)

    def fill_all(self, table: ClipTable, clips: Ints, rows: NDArray[Any], pad: float) -> None:
        """Write a whole batch with a few NumPy calls. It works only if `is_text`."""
        counts = table.token_counts[clips][:, None]
        rows[...] = pad
        if self._blanks:
            rows[np.arange(rows.shape[1]) <= 2 * (counts + len(self._start + self._end))] = 0
            rows = rows[:, 1::2]
        if self._start:
            rows[:, : len(self._start)] = self._start
            rows = rows[:, len(self._start) :]
        columns = np.arange(rows.shape[1])
        rows[columns < counts] = table.joined_tokens(clips)
        for position, id in enumerate(self._end):
            rows[columns == counts + position] = id

    def compute(self, example: Example) -> Ints:
        ids = self.inputs[0].get(example)
        if self._start or self._end:
            ids = np.array([*self._start, *ids.tolist(), *self._end], np.int64)
        if not self._blanks:
            return ids
        spread = np.zeros(2 * len(ids) + 1, np.int64)
        spread[1::2] = ids
        return spread

    @property
    def is_vectorised(self) -> bool:
        return self.is_text and not self._blanks

    def compute_joined(self, chunk: Chunk) -> Ints:
        if not self.is_vectorised:
            return super().compute_joined(chunk)
        table, clips = chunk.examples.table, chunk.examples.clips[chunk.rows]
        ids, counts = table.joined_tokens(clips), table.token_counts[clips]
        if not (marks := [*self._start, *self._end]):
            return ids
        ends = counts.cumsum()
        places = np.column_stack([ends - counts] * len(self._start) + [ends] * len(self._end))
        return np.insert(ids, places.ravel(), np.tile(marks, len(clips)))

    def check_integer_dtype(
        self, dtype: np.dtype[Any], table: ClipTable | None, place: str
    ) -> None:
        if self.is_text and table is not None and len(table.symbols) - 1 > np.iinfo(dtype).max:
            raise SettingsError(
                f"{place}: {dtype} cannot hold the ids of {len(table.symbols):,} symbols. Use a "
                "wider `dtype`."
            )

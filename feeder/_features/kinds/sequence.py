"""The `sequence` kind of field."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints, Mask
from feeder._core.errors import DataError, SettingsError
from feeder._core.settings import parse_settings
from feeder._features.base import MISSING, Feature
from feeder._features.examples import Chunk, ClipTable, Example, Examples, blaming
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.kinds.ids import (
    JoinedFeature,
    check_integers,
    exact_lengths,
    known_dtype,
    resolve_ids,
)
from feeder._features.settings import OutputSettings, PaddingSettings
from feeder._features.spec import FieldSpec, FingerprintRule

_Id = Annotated[int, Meta(ge=0, lt=2**31)]


class PartSettings(Struct, frozen=True, kw_only=True):
    """The settings of one part of a sequence: fixed ids, or the values of a field."""

    ids: Annotated[tuple[_Id | str, ...], Meta(min_length=1)] | None = None
    """Fixed ids or symbols. A part has either `ids` or `field`."""
    field: str | None = None
    """The name of a field of integers with the shape `[T]` or `[codebooks, T]`. It may hold tokens,
    an array of the corpus, a function's output or another sequence."""
    offset: _Id = 0
    """A number that is added to each of the field's values."""
    codebook_size: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    """The number of codes in each codebook. A field with several codebooks needs it."""
    until: _Id | str | None = None
    """[Splits the field](sequences.md#splitting-a-field) before the first occurrence of this id or
    symbol, as Llasa needs. The next part that names the same field continues from there."""
    labels: bool | None = None
    """Whether the part counts in the [labels](sequences.md#labels). By default, a part counts
    unless another part has `labels = true`."""

    def __post_init__(self) -> None:
        if (self.ids is None) == (self.field is None):
            raise ValueError("a part needs either `ids` or `field`; give exactly one of them")
        if self.ids and (self.is_shifted or self.until is not None):
            raise ValueError("`offset`, `codebook_size` and `until` are for a `field`; remove them")

    @property
    def is_shifted(self) -> bool:
        return bool(self.offset or self.codebook_size)


class SequenceSettings(Struct, frozen=True, kw_only=True):
    """The `parts` setting. An id or a symbol is short for a table with `ids`."""

    parts: Annotated[tuple[int | str | dict[str, Any], ...], Meta(min_length=1)]
    """The parts to concatenate, in order. Each part is an id, a symbol, or a table of [part
    settings](#sequence-parts)."""


class SequenceSpec(FeatureSpec):
    """A `sequence` field concatenates special ids, text tokens and codes, as int64 `[B, L]`."""

    kind = "sequence"
    groups = (PaddingSettings, SequenceSettings, OutputSettings)
    fingerprint = FingerprintRule(
        "Sequence", (PaddingSettings, SequenceSettings), (OutputSettings,)
    )

    @cached_property
    def parts(self) -> list[PartSettings]:
        tables = (p if isinstance(p, dict) else {"ids": [p]} for p in self[SequenceSettings].parts)
        return [parse_settings(t, self._place_of(n), PartSettings) for n, t in enumerate(tables)]

    @property
    def input_fields(self) -> tuple[str, ...]:
        return tuple(part.field for part in self.parts if part.field is not None)

    @property
    def special_symbols(self) -> list[str]:
        ids = (id for part in self.parts for id in part.ids or (part.until,))
        return [*(id for id in ids if isinstance(id, str)), *super().special_symbols]

    def has_estimated_length(self, specs: Mapping[str, FieldSpec]) -> bool:
        return any(specs[name].has_estimated_length(specs) for name in self.input_fields)

    def validate(self) -> None:
        unfinished: dict[str | None, int] = {}
        for number, part in enumerate(self.parts):
            if part.is_shifted and (part.until is not None or part.field in unfinished):
                raise SettingsError(
                    f"{self._place_of(number)}: the ids of a field that `until` splits cannot be "
                    "shifted. Remove `offset` and `codebook_size`."
                )
            unfinished.pop(part.field, None)
            if part.until is not None:
                unfinished[part.field] = number
        for name, number in unfinished.items():
            raise SettingsError(
                f"{self._place_of(number)}: `until` splits `{name}`, and no later part takes the "
                f'rest. Add {{ field = "{name}" }}.'
            )

    def make_feature(self, graph: FeatureGraph) -> Feature:
        # Parts that say nothing do not count if another says that it does.
        by_default = not any(part.labels for part in self.parts)
        sources: list[Feature] = []
        unfinished: dict[str, int] = {}
        parts = []
        for number, part in enumerate(self.parts):
            counts = by_default if part.labels is None else part.labels
            if part.field is None:
                parts.append(Part(resolve_ids(graph, self, part.ids or ()), None, None, counts))
                continue
            source = unfinished.pop(part.field, len(sources))
            if source == len(sources):
                values = graph.input(self, "field", part.field)
                sources.append(CodesFeature(values, part, self._place_of(number)))
            until = None
            if part.until is not None:
                (until,) = resolve_ids(graph, self, [part.until])
                unfinished[part.field] = source
            parts.append(Part((), source, until, counts))
        return SequenceFeature(self.name, tuple(parts), tuple(sources))

    def _place_of(self, number: int) -> str:
        return f"{self.place}, part {number + 1}"


class Part(NamedTuple):
    """A part of a sequence, with its symbols and its field looked up."""

    ids: tuple[int, ...]
    source: int | None  # the number of the sequence's input, or None for fixed ids
    until: int | None
    counts: bool  # whether it is in the labels


class CodesFeature(JoinedFeature):
    """Turns codes [T] or [codebooks, T] into ids: shifts them, and interleaves the codebooks."""

    store_tag = "Codes"

    def __init__(self, codes: Feature, part: PartSettings, place: str) -> None:
        self.inputs = (codes,)
        self.settings = (part.offset, part.codebook_size)
        self._name, self._offset, self._size = part.field, part.offset, part.codebook_size
        self._place = place
        self._codebooks = 1
        self._first_shape: tuple[int, ...] = ()
        if (dtype := known_dtype(codes)) is not None and codes.inner_shape is not None:
            self._codebooks = self._count_codebooks(dtype, codes.inner_shape)

    @property
    def has_known_length(self) -> bool:
        return self.inputs[0].has_known_length and self.inputs[0].inner_shape is not None

    def lengths(self, examples: Examples) -> Ints:
        frames = self.inputs[0].lengths(examples)
        return np.where(frames == MISSING, MISSING, frames * self._codebooks)

    def exact_length(self, example: Example) -> int:
        codes = self.inputs[0].get_series(example)
        # A function that puts time first would seem to have other codebooks for each clip.
        first = self._first_shape = self._first_shape or codes.shape
        if codes.shape[:-1] != first[:-1]:
            raise SettingsError(
                f"{self._place}: `{self._name}` has the shape {list(codes.shape)}, but for an "
                f"earlier clip it had {list(first)}. Only the last axis may differ between clips. "
                "Put time on the last axis."
            )
        return self._count_codebooks(codes.dtype, codes.shape[:-1]) * int(codes.shape[-1])

    def compute_joined(self, chunk: Chunk) -> Ints:
        if self.inputs[0].inner_shape is None:
            exact_lengths(self, chunk)  # which checks the shapes before they are joined
        codes = self.inputs[0].get_joined(chunk)
        codebooks = self._count_codebooks(codes.dtype, codes.shape[:-1])
        if self._size is None:
            ids: Ints = codes.reshape(-1).astype(np.int64, copy=False)
            return ids + self._offset if self._offset else ids
        frames = codes.reshape(codebooks, -1).T
        if codes.size and not 0 <= int(codes.min()) <= int(codes.max()) < self._size:
            self._refuse_code(frames.reshape(-1), self._size, chunk)
        ids = frames.astype(np.int64, order="C")
        ids += self._offset + self._size * np.arange(codebooks)
        return ids.reshape(-1)

    def check_integer_dtype(
        self, dtype: np.dtype[Any], table: ClipTable | None, place: str
    ) -> None:
        self.inputs[0].check_integer_dtype(dtype, table, place)
        _check_fits(self._offset + self._codebooks * (self._size or 1) - 1, dtype, place)

    def _count_codebooks(self, dtype: np.dtype[Any], inner_shape: tuple[int, ...]) -> int:
        check_integers(dtype, self._name, self._place)
        shape = f"[{', '.join(map(str, (*inner_shape, 'T')))}]"
        if len(inner_shape) > 1 or 0 in inner_shape:
            raise SettingsError(
                f"{self._place}: `{self._name}` has the shape {shape}. It must be [T] or "
                "[codebooks, T]."
            )
        codebooks = inner_shape[0] if inner_shape else 1
        if codebooks > 1 and self._size is None:
            raise SettingsError(
                f"{self._place}: `{self._name}` has the shape {shape}, and each codebook needs "
                "its own ids. Set `codebook_size`."
            )
        return codebooks

    def _refuse_code(self, codes: NDArray[Any], size: int, chunk: Chunk) -> None:
        position = int(((codes < 0) | (codes >= size)).argmax())
        row = int(exact_lengths(self, chunk).cumsum().searchsorted(position, "right"))
        with blaming(chunk.rows.start + row):
            raise DataError(
                f"Its `{self._name}` holds the code {codes[position]}, and `codebook_size = "
                f"{size}` allows 0 to {size - 1}. Check that setting, and that the codes have no "
                "offset yet."
            )


class SequenceFeature(JoinedFeature):
    """Concatenates fixed ids and the ids of other features."""

    store_tag = "Sequence"

    def __init__(self, name: str, parts: tuple[Part, ...], sources: tuple[Feature, ...]) -> None:
        self.inputs = sources
        # Which parts count changes no value of this feature.
        self.settings = tuple(part[:3] for part in parts)
        self.parts = parts
        self._name = name
        self._fixed_ids = np.array([id for part in parts for id in part.ids], np.int64)
        self._sources = np.array([-1 if p.source is None else p.source for p in parts], np.int16)
        self._counts = np.array([part.counts for part in parts])

    def lengths(self, examples: Examples) -> Ints:
        total = np.full(len(examples), len(self._fixed_ids))
        is_missing = np.zeros(len(examples), bool)
        for source in self.inputs:
            total += (lengths := source.lengths(examples))
            is_missing |= lengths == MISSING
        total[is_missing] = MISSING
        return total

    def exact_length(self, example: Example) -> int:
        return len(self._fixed_ids) + sum(source.exact_length(example) for source in self.inputs)

    def compute_joined(self, chunk: Chunk) -> Ints:
        sources = self._for_each_position(self._sources, chunk)
        ids = np.empty(len(sources), np.int64)
        ids[sources == -1] = np.tile(self._fixed_ids, len(chunk))
        for number, source in enumerate(self.inputs):
            ids[sources == number] = source.get_joined(chunk)
        return ids

    def counts_in_labels(self, chunk: Chunk) -> Mask:
        """For each position of `get_joined`, whether its part counts."""
        return self._for_each_position(self._counts, chunk)

    def check_integer_dtype(
        self, dtype: np.dtype[Any], table: ClipTable | None, place: str
    ) -> None:
        _check_fits(int(self._fixed_ids.max(initial=0)), dtype, place)
        for source in self.inputs:
            source.check_integer_dtype(dtype, table, place)

    def _for_each_position(self, for_each_part: NDArray[Any], chunk: Chunk) -> NDArray[Any]:
        sizes = chunk.cache.get(key := (self, "sizes"))
        if sizes is None:
            sizes = chunk.cache[key] = self._part_sizes(chunk).reshape(-1)
        return np.tile(for_each_part, len(chunk)).repeat(sizes)

    def _part_sizes(self, chunk: Chunk) -> Ints:
        """The length of each part in each row, as [rows, parts]."""
        sizes = np.empty((len(chunk), len(self.parts)), np.int64)
        left = [exact_lengths(source, chunk) for source in self.inputs]
        for column, (ids, source, until, _) in zip(sizes.T, self.parts, strict=True):
            if source is None:
                column[:] = len(ids)
            elif until is None:
                column[:] = left[source]
            else:
                column[:] = self._count_until(until, self.inputs[source], left[source], chunk)
                left[source] = left[source] - column
        return sizes

    def _count_until(self, id: int, source: Feature, left: Ints, chunk: Chunk) -> Ints:
        """How many of each row's last `left` values come before the first `id` among them."""
        ends = exact_lengths(source, chunk).cumsum()
        found = np.append(np.flatnonzero(source.get_joined(chunk) == id), ends[-1])
        counts: Ints = found[found.searchsorted(ends - left)] - (ends - left)
        if (is_absent := counts >= left).any():
            with blaming(chunk.rows.start + int(is_absent.argmax())):
                raise DataError(f"It lacks the id {id}, at which `until` splits `{self._name}`.")
        return counts


def _check_fits(largest_id: int, dtype: np.dtype[Any], place: str) -> None:
    if largest_id > np.iinfo(dtype).max:
        raise SettingsError(
            f"{place}: {dtype} cannot hold the id {largest_id}. Use a wider `dtype`."
        )

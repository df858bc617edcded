"""Computes a batch's shapes and size from the index, without reading audio."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._collate.crops import Cropper
from feeder._collate.fields import FieldSpans, PaddedField, StackedField
from feeder._collate.packing import BYTES_PER_POSITION, PackedRows, Packer
from feeder._core.arrays import Ints, Mask
from feeder._core.errors import DataError
from feeder._features.examples import Chunk, Example, Examples, blaming
from feeder._sampling.packing import pack_in_order


@dataclass(frozen=True)
class BatchPlanGroup:
    """The examples, crops and row order of several batches, planned together for speed."""

    examples: Examples
    edges: list[int]  # batch b has the examples from edges[b] to edges[b + 1]
    spans: dict[str, FieldSpans]
    # Counted within each batch: the example in each row, and the row of each example.
    order: Ints
    positions: Ints
    is_sorted: bool  # whether those differ from the order of the examples
    begins_row: Mask | None  # with `pack_length`: the examples that are the first of their row
    # What the builder computes for all the batches when it builds the first.
    cache: dict[Hashable, Any] = dataclass_field(default_factory=dict)


class BatchPlan(NamedTuple):
    """The clips, crops, padded widths and size of one batch, before it is built.

    It holds estimates for the lengths that the index does not know.
    """

    group: BatchPlanGroup
    number: int
    rows: slice
    examples: Examples
    widths: dict[str, int]  # not counting the context
    least_widths: Mapping[str, int]
    nbytes: int
    packed: PackedRows | None

    def spans(self, name: str) -> FieldSpans:
        return FieldSpans(*(column[self.rows] for column in self.group.spans[name]))

    @property
    def order(self) -> Ints:
        """The number of the example in each row."""
        return self.group.order[self.rows]

    @property
    def positions(self) -> Ints:
        """The row of each example."""
        return self.group.positions[self.rows]

    @property
    def begins_row(self) -> Mask | None:
        """The packed rows that the sampler has chosen, if it has."""
        return None if self.group.begins_row is None else self.group.begins_row[self.rows]

    def lengths(self, name: str) -> Ints:
        return self.group.spans[name].lengths[self.rows]


class BatchPlanner:
    """Computes the crops, padded widths and sizes of batches, before they are built."""

    def __init__(
        self,
        padded: Mapping[str, PaddedField],
        served: Mapping[str, object],
        crop: Cropper | None,
        sort_by: str | None,
        packer: Packer | None,
    ) -> None:
        self._packer = packer
        self._crop = crop
        self._sort_by = sort_by
        self._field_count = len(served)
        self._written = {name: field for name, field in padded.items() if name in served}
        # A function's length is estimated from its input, which is far off for an embedding.
        self._stacked = [
            f for f in served.values() if isinstance(f, StackedField) and f.feature.has_known_length
        ]
        wanted = {sort_by, *served, *(f.padding.width_of for f in self._written.values())}
        wanted |= {packer.budget_field} if packer else set()
        self._planned = {name: field for name, field in padded.items() if name in wanted}
        self._sources = {field.crop_source for field in self._planned.values()}
        # The fields whose values must be computed before their shape is known.
        self.measured_fields = {
            name: field
            for name, field in self._planned.items()
            if not field.feature.has_known_length
            or None in (field.dtype, field.feature.inner_shape)
        }

    def plan_batches(
        self,
        examples: Examples,
        edges: list[int],
        begins_row: Mask | None,
        at_least: BatchPlan | None = None,
    ) -> list[BatchPlan]:
        """One plan for each batch. Batch b has the examples from `edges[b]` to `edges[b + 1]`."""
        lengths = {feature: feature.lengths(examples) for feature in self._sources}
        full_sizes = {name: lengths[field.crop_source] for name, field in self._planned.items()}
        # A width that was only an estimate need not be kept.
        least_widths = at_least.widths if at_least and not self.measured_fields else {}
        return self._plan(examples, edges, full_sizes, least_widths, begins_row)

    def preload(self, example: Example) -> None:
        """Read, but do not compute, what `measure` will need."""
        for field in self.measured_fields.values():
            field.crop_source.preload(example)

    def measure(
        self, batch_plan: BatchPlan, chunks: Iterable[Chunk]
    ) -> tuple[BatchPlan, dict[str, NDArray[Any]]]:
        """The plan with exact lengths, and the first values of fields of unknown shape or type."""
        full_sizes = {name: batch_plan.spans(name).full_sizes.copy() for name in self._planned}
        first_values: dict[str, NDArray[Any]] = {}

        def exact_length(field: PaddedField, example: Example) -> int:
            if None in (field.dtype, field.feature.inner_shape):
                values = field.feature.get(example)
                field.check_same_shape(values, first_values.setdefault(field.name, values))
            return field.crop_source.exact_length(example)

        for chunk in chunks:
            for name, field in self.measured_fields.items():
                full_sizes[name][chunk.rows] = chunk.map(partial(exact_length, field))
                if not (lengths := field.lengths(full_sizes[name][chunk.rows])).all():
                    with blaming(chunk.rows.start + int(lengths.argmin())):
                        raise DataError(f"It is too short for one frame of `{name}`.")
        examples, least_widths = batch_plan.examples, batch_plan.least_widths
        edges = [0, len(examples)]
        (exact,) = self._plan(examples, edges, full_sizes, least_widths, batch_plan.begins_row)
        return exact, first_values

    def shape_and_dtype(
        self, field: PaddedField, batch_plan: BatchPlan, first: NDArray[Any] | None
    ) -> tuple[tuple[int, ...], np.dtype[Any]]:
        inner, dtype = field.feature.inner_shape, field.dtype
        if first is not None:
            inner, dtype = first.shape[:-1], first.dtype if dtype is None else dtype
            field.check_pad(dtype, f"The field `{field.name}`")
        assert inner is not None
        assert dtype is not None
        width, rows = batch_plan.widths[field.name], len(batch_plan.examples)
        if self._packer and batch_plan.packed and field.name in self._packer.fields:
            rows = batch_plan.packed.row_count
        return field.shape(rows, inner, width + 2 * field.padding.context), dtype

    def _plan(
        self,
        examples: Examples,
        edges: list[int],
        full_sizes: Mapping[str, Ints],
        least_widths: Mapping[str, int],
        begins_row: Mask | None,
    ) -> list[BatchPlan]:
        first_rows, sizes = np.array(edges[:-1]), np.diff(edges)
        crops = self._crop.cut(full_sizes, examples.rng) if self._crop else {}
        zeros = np.zeros(len(examples), np.int64)
        spans, widths = {}, {}
        for name, field in self._planned.items():
            starts, taken = crops.get(name) or (zeros, full_sizes[name])
            spans[name] = FieldSpans(full_sizes[name], starts, taken, field.lengths(taken))
        longest = {name: np.maximum.reduceat(s.lengths, first_rows) for name, s in spans.items()}
        nbytes = 8 * sizes * self._field_count
        packed: list[PackedRows | None] = [None] * len(sizes)
        if packer := self._packer:
            own_rows = _packed_rows(packer, spans[packer.budget_field].lengths, edges, begins_row)
            packed, cells = [*own_rows], packer.width * np.array([e.row_count for e in own_rows])
            nbytes += BYTES_PER_POSITION * cells
        for name, field in self._written.items():
            if packer and name in packer.fields:
                widths[name] = [packer.width] * len(sizes)
                nbytes = nbytes + cells * float(_frame_bytes(field))
                continue
            width = field.padding.width(longest[field.padding.width_of or name])
            width = np.maximum(width, least_widths.get(name, 0))
            widths[name], most = width.tolist(), width.repeat(sizes)
            lengths = most if field.is_noise else np.minimum(spans[name].lengths, most)
            spans[name] = spans[name]._replace(lengths=lengths)
            copies = 2 if field.output.ragged else 1  # its rows are joined for sending
            # As floats, since absurd settings must be refused for their size, and not overflow.
            frames = sizes * (width + 2.0 * field.padding.context)
            nbytes = nbytes + copies * frames * _frame_bytes(field)
        for stacked in self._stacked:
            frames = np.add.reduceat(stacked.feature.lengths(examples), first_rows)
            nbytes = nbytes + _frame_bytes(stacked) * frames
        order, positions = self._sort(spans, first_rows.repeat(sizes))
        is_sorted = bool(self._sort_by)
        group = BatchPlanGroup(examples, edges, spans, order, positions, is_sorted, begins_row)
        batch_plans = []
        for number, (ends, size) in enumerate(zip(pairwise(edges), nbytes.tolist(), strict=True)):
            rows, own = slice(*ends), {name: width[number] for name, width in widths.items()}
            part = examples.slice(rows)
            batch_plans.append(
                BatchPlan(group, number, rows, part, own, least_widths, int(size), packed[number])
            )
        return batch_plans

    def _sort(self, spans: Mapping[str, FieldSpans], first_rows: Ints) -> tuple[Ints, Ints]:
        """A group's `order` and `positions`, given the first row of each example's batch."""
        order = positions = np.arange(len(first_rows))
        if self._sort_by:
            order = np.lexsort((-spans[self._sort_by].lengths, first_rows))
            positions = np.argsort(order)
        return order - first_rows, positions - first_rows


def _packed_rows(
    packer: Packer, lengths: Ints, edges: list[int], begins_row: Mask | None
) -> list[PackedRows]:
    """Without `begins_row`, as in `fetch`, a row takes the next examples that fit."""
    if begins_row is None:
        return [PackedRows.of(pack_in_order(lengths, packer.width), lengths)]
    return [PackedRows.of(begins_row[a:b], lengths[a:b]) for a, b in pairwise(edges)]


def _frame_bytes(field: PaddedField | StackedField) -> int:
    """The result of a user's function is assumed to be float32, shaped like its first input."""
    shapes = (feature.inner_shape for feature in field.feature.walk())
    shape = next((shape for shape in shapes if shape is not None), ())
    return math.prod(shape) * (4 if field.dtype is None else field.dtype.itemsize)

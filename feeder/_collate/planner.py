"""What is known of batches before anything is read."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._collate.crops import Cropper
from feeder._collate.fields import PaddedField, StackedField
from feeder._core.arrays import Ints
from feeder._core.errors import DataError
from feeder._features.examples import Example, Examples, naming_clip_in_errors


class FieldSpans(NamedTuple):
    """What each item takes of a field. All but `lengths` count positions of its `cut_from`."""

    full_sizes: Ints
    starts: Ints
    sizes: Ints
    lengths: Ints


@dataclass(frozen=True)
class BatchPlanGroup:
    """Several batches' items end to end: NumPy takes hardly longer for twenty than for one."""

    examples: Examples
    edges: list[int]  # batch b has the items from edges[b] to edges[b + 1]
    spans: dict[str, FieldSpans]
    # Counted within each batch: the item in each row, and the row of each item.
    order: Ints
    places: Ints
    # What builders work out for all the batches, when they come to the first.
    cache: dict[Hashable, Any] = dataclass_field(default_factory=dict)


class BatchPlan(NamedTuple):
    """One batch of a sheet. Where lengths are not known yet, it has estimates."""

    group: BatchPlanGroup
    number: int
    rows: slice
    examples: Examples
    widths: dict[str, int]  # less the context
    least_widths: Mapping[str, int]
    nbytes: int

    def spans(self, name: str) -> FieldSpans:
        return FieldSpans(*(column[self.rows] for column in self.group.spans[name]))

    def lengths(self, name: str) -> Ints:
        return self.group.spans[name].lengths[self.rows]


# MERGED: A batch's shapes: from the index where that knows them, and else from its rows.


class BatchPlanner:
    def __init__(
        self,
        padded: Mapping[str, PaddedField],
        served: Mapping[str, object],
        crop: Cropper | None,
        sort_by: str | None,
    ) -> None:
        self._crop = crop
        self._sort_by = sort_by
        self._served = len(served)
        self._written = {name: field for name, field in padded.items() if name in served}
        # A function's guessed length is that of its input, which says nothing of an embedding.
        self._stacked = [
            f for f in served.values() if isinstance(f, StackedField) and f.feature.has_known_length
        ]
        wanted = {sort_by, *served, *(f.padding.width_of for f in self._written.values())}
        self._laid_out = {name: field for name, field in padded.items() if name in wanted}
        self._sources = {field.crop_source for field in self._laid_out.values()}
        # The fields whose rows must be made before the batch can be laid out.
        self.late = {
            name: field
            for name, field in self._laid_out.items()
            if not field.feature.has_known_length
            or None in (field.dtype, field.feature.inner_shape)
        }

    def plan_batches(
        self, examples: Examples, edges: list[int], at_least: BatchPlan | None = None
    ) -> list[BatchPlan]:
        lengths = {feature: feature.lengths(examples) for feature in self._sources}
        wholes = {name: lengths[field.crop_source] for name, field in self._laid_out.items()}
        # An estimate is no width to keep to.
        least = at_least.widths if at_least and not self.late else {}
        return self._lay_out(examples, edges, wholes, least)

    def load(self, example: Example) -> None:
        """Only the reading that `measure` will need."""
        for field in self.late.values():
            field.crop_source.preload(example)

    def measure(
        self, batch_plan: BatchPlan, rows: Iterable[Example]
    ) -> tuple[BatchPlan, dict[str, NDArray[Any]]]:
        """The true lengths, and a row's values of the fields that have no known shape or type."""
        wholes = {name: batch_plan.spans(name).full_sizes.copy() for name in self._laid_out}
        first_values: dict[str, NDArray[Any]] = {}
        for example in rows:
            with naming_clip_in_errors(lambda example=example: example):  # type: ignore[misc]
                for name, field in self.late.items():
                    if None in (field.dtype, field.feature.inner_shape):
                        values = field.feature.get(example)
                        field.check_like(values, first_values.setdefault(name, values))
                    wholes[name][example.row] = field.crop_source.exact_length(example)
                    if not field.lengths(wholes[name][example.row : example.row + 1]).all():
                        raise DataError(f"It is too short for one frame of `{name}`.")
        edges = [0, len(batch_plan.examples)]
        return self._lay_out(batch_plan.examples, edges, wholes, batch_plan.least_widths)[
            0
        ], first_values

    def shape_and_dtype(
        self, field: PaddedField, rows: int, batch_plan: BatchPlan, example: NDArray[Any] | None
    ) -> tuple[tuple[int, ...], np.dtype[Any]]:
        inner, dtype = field.feature.inner_shape, field.dtype
        if example is not None:
            inner, dtype = example.shape[:-1], example.dtype if dtype is None else dtype
            field.check_pad(dtype, f"The field `{field.name}`")
        assert inner is not None
        assert dtype is not None
        width = batch_plan.widths[field.name] + 2 * field.padding.context
        return field.shape(rows, inner, width), dtype

    def _lay_out(
        self,
        examples: Examples,
        edges: list[int],
        wholes: Mapping[str, Ints],
        least: Mapping[str, int],
    ) -> list[BatchPlan]:
        firsts, sizes = np.array(edges[:-1]), np.diff(edges)
        crops = self._crop.cut(wholes, examples.rng) if self._crop else {}
        zeros = np.zeros(len(examples), np.int64)
        cuts, widths = {}, {}
        for name, field in self._laid_out.items():
            starts, spans = crops.get(name) or (zeros, wholes[name])
            cuts[name] = FieldSpans(wholes[name], starts, spans, field.lengths(spans))
        longest = {name: np.maximum.reduceat(cut.lengths, firsts) for name, cut in cuts.items()}
        nbytes = 8 * sizes * self._served
        for name, field in self._written.items():
            width = field.padding.width(longest[field.padding.width_of or name])
            width = np.maximum(width, least.get(name, 0))
            widths[name], most = width.tolist(), width.repeat(sizes)
            lengths = most if field.is_noise else np.minimum(cuts[name].lengths, most)
            cuts[name] = cuts[name]._replace(lengths=lengths)
            copies = 2 if field.output.ragged else 1  # its rows are joined for sending
            # As floats, since absurd settings must be refused for their size, and not overflow.
            frames = sizes * (width + 2.0 * field.padding.context)
            nbytes = nbytes + copies * frames * _frame_bytes(field)
        for stacked in self._stacked:
            frames = np.add.reduceat(stacked.feature.lengths(examples), firsts)
            nbytes = nbytes + _frame_bytes(stacked) * frames
        group = BatchPlanGroup(examples, edges, cuts, *self._sort(cuts, firsts.repeat(sizes)))
        batch_plans = []
        for number, (ends, size) in enumerate(zip(pairwise(edges), nbytes.tolist(), strict=True)):
            rows, own = slice(*ends), {name: width[number] for name, width in widths.items()}
            batch_plans.append(
                BatchPlan(group, number, rows, examples.slice(rows), own, least, int(size))
            )
        return batch_plans

    def _sort(self, cuts: Mapping[str, FieldSpans], firsts: Ints) -> tuple[Ints, Ints]:
        """A sheet's `order` and `places`, given where each item's batch starts."""
        order = places = np.arange(len(firsts))
        if self._sort_by:
            order = np.lexsort((-cuts[self._sort_by].lengths, firsts))
            places = np.argsort(order)
        return order - firsts, places - firsts


def _frame_bytes(field: PaddedField | StackedField) -> int:
    """What a function gives is taken to be float32, and shaped like its first input."""
    shapes = (feature.inner_shape for feature in field.feature.walk())
    shape = next((shape for shape in shapes if shape is not None), ())
    return math.prod(shape) * (4 if field.dtype is None else field.dtype.itemsize)

"""Builds a batch: allocates its arrays, and has the writers fill them, chunk by chunk."""

import threading
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._collate.crops import Cropper
from feeder._collate.fields import PaddedField, StackedField
from feeder._collate.packing import Packer
from feeder._collate.planner import BatchPlan, BatchPlanGroup, BatchPlanner
from feeder._collate.read_ahead import ReadAhead
from feeder._collate.writers import make_writers
from feeder._core.arrays import Ints, Mask
from feeder._core.errors import FeederError
from feeder._core.stopwatch import Stopwatch
from feeder._dsp import transforms
from feeder._dsp.arrays import Scratch
from feeder._features.base import MISSING, Feature, ValueField
from feeder._features.examples import Chunk, ClipTable, Example, Examples, naming_clip_in_errors
from feeder._features.stored import StoredFeature
from feeder._functions.calls import call_batch_function
from feeder._functions.function import Call, UserFunction
from feeder._io.source import Prefetched
from feeder._sampling.rng import RngPurpose
from feeder._wire.frames import DTYPE_NAMES

Field = PaddedField | StackedField | ValueField
Allocator = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


Value = NDArray[Any] | list[str] | list[NDArray[Any]]
Values = dict[str, Value]

# Smaller chunks need more Python for each batch, and larger ones leave the processor's cache.
_CHUNK_BYTES = 16 * 2**20

_thread_local = threading.local()


@dataclass(frozen=True)
class BatchOptions:
    """A `BatchBuilder`'s cropper, sort field, batch function, output tuple order and packer."""

    crop: Cropper | None
    sort_by: str | None
    function: UserFunction | None
    order: tuple[str | bool, ...] | None
    packer: Packer | None = None


class BatchBuilder:
    """Collates examples into a batch, like a DataLoader's `collate_fn`, but reads them too.

    `plan_batch` computes the shapes and the size, and `build` fills the arrays. All worker threads
    share a builder.
    """

    def __init__(
        self,
        fields: Mapping[str, Field],
        options: BatchOptions,
        stored: Sequence[StoredFeature] = (),
        losses: Mapping[str, StoredFeature] | None = None,
        related: Mapping[str, "BatchBuilder"] | None = None,
    ) -> None:
        # For each entry of `related` that is used, the fields that its clips must be able to give.
        self.related = related or {}
        self.all_fields = fields
        self.fields = {
            name: field
            for name, field in fields.items()
            if isinstance(field, ValueField) or not field.output.hidden
        }
        self.features = {n: f.feature for n, f in fields.items() if not isinstance(f, ValueField)}
        # Hidden fields have lengths too, by which rows can be sorted or other fields padded.
        self.padded = {name: f for name, f in fields.items() if isinstance(f, PaddedField)}
        self.crop = options.crop
        self.packer = packer = options.packer
        self.order = options.order
        self.stored = stored
        self.losses = losses or {}
        self._options = options
        self._written = {name: f for name, f in self.padded.items() if name in self.fields}
        self._stacked = {n: f for n, f in self.fields.items() if isinstance(f, StackedField)}
        self._planner = BatchPlanner(self.padded, self.fields, self.crop, options.sort_by, packer)
        self._writers = make_writers(self._written, self.crop, packer.fields if packer else ())
        self._left_padded = [
            f
            for f in self._written.values()
            if f.padding.pad_side == "left" and not f.output.ragged
        ]
        self._masked = {name: f for name, f in self._written.items() if f.output.masks}
        # The features that are asked for one example at a time.
        by_example = [f.feature for f in self._written.values() if not f.computed]
        by_example += [f.feature for f in self._stacked.values()]
        by_example += [f.crop_source for f in self._planner.measured_fields.values()]
        self._has_audio_by_example = any("audio" in f.dependencies for f in by_example)
        for feature in by_example:
            _mark_as_needed(feature)
        for field in self._written.values():
            if field.computed and not (self.crop and field.cropped):
                _mark_as_needed(field.crop_source)
        self._read_ahead = ReadAhead()

    def only(self, wanted: Callable[[Field], bool]) -> "BatchBuilder":
        """A builder of the wanted fields, except those whose `width_of` field is not wanted."""
        fields = {name: field for name, field in self.all_fields.items() if wanted(field)}
        while without_width := [
            name
            for name, field in self.padded.items()
            if name in fields and field.padding.width_of not in (None, *fields)
        ]:
            del fields[without_width[0]]
        sort_by = self._options.sort_by if self._options.sort_by in fields else None
        return BatchBuilder(fields, replace(self._options, sort_by=sort_by))

    def full_lengths(self, name: str, table: ClipTable) -> Ints:
        """The length of a padded field for each of a table's clips, before any crop."""
        examples = Examples(table, np.arange(len(table.frames)))
        examples.stands_for_all_epochs = True
        return self.features[name].lengths(examples)

    def missing_inputs(self, table: ClipTable) -> Mask:
        """The clips without the audio or the array that some field needs."""
        missing = np.zeros(len(table.frames), dtype=bool)
        for name in self.features:
            missing |= self.full_lengths(name, table) == MISSING
        return missing

    def warm_up(self) -> None:
        for feature in self.features.values():
            _warm_up(feature)
        for builder in self.related.values():
            builder.warm_up()
        if self._masked:
            transforms.load_kernels()

    def plan_batch(self, examples: Examples, at_least: BatchPlan | None = None) -> BatchPlan:
        """`at_least` is a plan for similar examples, whose shapes and packed rows are kept."""
        begins_row = at_least.begins_row if at_least else None
        return self._planner.plan_batches(examples, [0, len(examples)], begins_row, at_least)[0]

    def plan_batches(
        self, examples: Examples, edges: list[int], begins_row: Mask | None = None
    ) -> list[BatchPlan]:
        """One plan for each batch. Batch b has the examples from `edges[b]` to `edges[b + 1]`."""
        return self._planner.plan_batches(examples, edges, begins_row)

    def prefetch(self, plan: BatchPlan) -> set[Prefetched]:
        """Start to fetch a batch's bytes. They stay in memory for as long as the result does."""
        parts = [writer.prefetch(plan) for writer in self._writers]
        parts += [field.feature.prefetch(plan.examples) for field in self._stacked.values()]
        return set(filter(None, chain(*parts)))

    def build(
        self, batch_plan: BatchPlan, stopwatch: Stopwatch, allocate: Allocator
    ) -> tuple[Values, Ints]:
        """Returns the batch's fields, and the number of the example in each of its rows."""
        with naming_clip_in_errors(batch_plan.examples):
            batch_plan, arrays, stacked = self._write(batch_plan, stopwatch, allocate)
        examples, order = batch_plan.examples, batch_plan.order
        values: Values = {}
        for name, field in self.fields.items():
            if isinstance(field, ValueField):
                values[name] = _in_order(field.values(examples), order)
            elif isinstance(field, StackedField):
                values[name] = _in_order(field.stack(stacked[name], examples), order)
            else:
                lengths = batch_plan.lengths(name)[order]
                values[name], values[f"{name}_lengths"] = field.to_output(arrays[name], lengths)
        if self.packer and batch_plan.packed:
            values |= self.packer.position_fields(batch_plan.packed)
        if self._options.function:
            values = _call_batch_function(self._options.function, values, examples)
        stopwatch.lap("features")
        return values, order

    def _write(
        self, plan: BatchPlan, stopwatch: Stopwatch, allocate: Allocator
    ) -> tuple[BatchPlan, dict[str, NDArray[Any]], dict[str, list[NDArray[Any]]]]:
        """Returns the exact plan, the padded fields' arrays, and the stacked fields' rows."""
        planner, read_ahead = self._planner, self._read_ahead
        disk_seconds, is_slow = stopwatch.seconds["disk"], read_ahead.is_on
        # On a slow disk each clip is read by a thread of its own.
        edges = range(len(plan.examples) + 1) if is_slow else self._chunk_edges(plan)
        chunks: Iterable[Chunk] = [
            Chunk(plan.examples, slice(*e), stopwatch) for e in pairwise(edges)
        ]
        first_values: dict[str, NDArray[Any]] = {}
        if planner.measured_fields:
            ready = read_ahead.preloaded(chunks, planner.preload) if is_slow else chunks
            plan, first_values = planner.measure(plan, ready)
        elif is_slow:
            chunks = read_ahead.preloaded(chunks, partial(self._preload, plan))
        if self.packer and plan.packed:
            self.packer.check_lengths(plan.packed, plan.lengths, plan.examples)

        arrays, rows = {}, {}
        for name, field in self._written.items():
            arrays[name] = allocate(*planner.shape_and_dtype(field, plan, first_values.get(name)))
            rows[name] = field.time_last(arrays[name])
        stacked: dict[str, list[NDArray[Any]]] = {name: [] for name in self._stacked}
        scratch = _thread_scratch()
        for chunk in chunks:
            scratch.reset()
            chunk.scratch = scratch
            for writer in self._writers:
                writer.write_chunk(chunk, plan, rows)
            for name, stacked_field in self._stacked.items():
                stacked[name] += chunk.map(stacked_field.feature.get)
            chunk.clear()
        for writer in self._writers:
            writer.finish(plan, rows)
        if self._masked and plan.examples.rng:
            self._apply_masks(plan, rows)
        for field in self._left_padded:
            field.move_padding_left(rows[field.name], plan.lengths(field.name)[plan.order])
        if not is_slow:
            read_ahead.record(stopwatch.seconds["disk"] - disk_seconds, len(plan.examples))
        return plan, arrays, stacked

    def _chunk_edges(self, plan: BatchPlan) -> list[int]:
        """The first row of each of a batch's chunks, and the end of the last."""
        group = plan.group
        if self not in group.cache:
            ends = [0, *self._scratch_bytes(group).cumsum().tolist()]
            group.cache[self] = [list(_split(ends, *batch)) for batch in pairwise(group.edges)]
        return group.cache[self][plan.number]  # type: ignore[no-any-return]

    def _scratch_bytes(self, group: BatchPlanGroup) -> Ints:
        examples = group.examples
        nbytes = 4 * self._has_audio_by_example * examples.table.frames[examples.clips]
        return np.maximum(nbytes, sum(writer.scratch_bytes(group) for writer in self._writers))

    def _preload(self, plan: BatchPlan, example: Example) -> None:
        for writer in self._writers:
            writer.preload(example, plan)
        for field in self._stacked.values():
            field.feature.preload(example)

    def _apply_masks(self, plan: BatchPlan, rows: Mapping[str, NDArray[Any]]) -> None:
        for name, field in self._masked.items():
            assert field.output.masks is not None
            seeds = plan.examples.seeds(RngPurpose.MASKS.format(field=name))[plan.order]
            values = rows[name][..., field.padding.context :]
            field.output.masks.apply(values, plan.lengths(name)[plan.order], seeds)


def describe(builder: BatchBuilder) -> dict[str, dict[str, Any]]:
    """Each field's type and shape, for `loader.info`. None means variable or not yet known."""
    described: dict[str, dict[str, Any]] = {}
    for name, field in builder.fields.items():
        dtype = None if field.dtype is None else field.dtype.name
        if isinstance(field, PaddedField):
            inner = field.feature.inner_shape
            shape = None if inner is None else list(field.shape(None, inner, None))
            if shape and field.spreads_rows:
                del shape[1]
            described[name] = {"dtype": dtype, "shape": shape}
            described[f"{name}_lengths"] = {"dtype": field.output.lengths_dtype, "shape": [None]}
            if field.padding.pad_side == "left":
                described[name] |= {"pad_side": "left"}
            if field.sample_rate:
                described[name] |= {"sample_rate": field.sample_rate}
                described[name] |= {"hop_length": field.hop_length}
        elif isinstance(field, StackedField):
            described[name] = {"dtype": dtype, "shape": None}
        else:
            described[name] = {"dtype": dtype or "string", "shape": [None, *field.inner_shape]}
    return described | (builder.packer.describe() if builder.packer else {})


def _mark_as_needed(feature: Feature) -> None:
    feature.is_always_needed = True
    for source in feature.required_inputs:
        _mark_as_needed(source)


def _split(ends: list[int], first: int, stop: int) -> Iterator[int]:
    """Split rows [first, stop) into chunks, given the running sum of their sizes."""
    row = first
    yield 0
    while row < stop:
        row = max(bisect(ends, ends[row] + _CHUNK_BYTES, row, stop + 1) - 1, row + 1)
        yield row - first


def _thread_scratch() -> Scratch:
    if not hasattr(_thread_local, "scratch"):
        # Sizes are only estimated. Memory that is never used costs nothing.
        _thread_local.scratch = Scratch(3 * _CHUNK_BYTES)
    return _thread_local.scratch  # type: ignore[no-any-return]


def _warm_up(feature: Feature) -> None:
    """A model's inputs are not needed once it is prepared."""
    feature.warm_up()
    if not (isinstance(feature, StoredFeature) and feature.is_model):
        for source in feature.inputs:
            _warm_up(source)


def _in_order(values: NDArray[Any] | list[str], order: Ints) -> Value:
    return [values[row] for row in order.tolist()] if isinstance(values, list) else values[order]


def _call_batch_function(code: UserFunction, values: Values, examples: Examples) -> Values:
    seed = int(examples.rng.per_row(RngPurpose.BATCH_FUNCTION)[0]) if examples.rng else 0
    try:
        return code.run(call_batch_function, [Call((values, seed, DTYPE_NAMES))])[0]
    except FeederError as error:
        if type(error) is not FeederError:  # a mistake in the settings, or the function's own words
            raise
        ids = ", ".join(map(repr, examples.table.ids(examples.clips)))
        raise FeederError(f"Building the batch of the clips {ids} failed: {error}") from error

"""Builds a batch: allocates its arrays, and fills them in the fastest way that its clips allow."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._collate.crops import Cropper
from feeder._collate.fast_path import BulkAudioWriter, BulkTokenWriter
from feeder._collate.fields import PaddedField, RowWriter, StackedField, make_writer
from feeder._collate.planner import BatchPlan, BatchPlanner
from feeder._collate.read_ahead import ReadAhead
from feeder._core.arrays import Ints, Mask
from feeder._core.errors import SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._core.user_code import UserCode
from feeder._features.base import MISSING, Feature, LengthMatchedFeature, ValueField
from feeder._features.examples import ClipTable, Example, Examples, naming_clip_in_errors
from feeder._features.stored import StoredFeature
from feeder._io import batched_source
from feeder._sampling.rng import RngPurpose
from feeder._wire.frames import DTYPE_NAMES

Field = PaddedField | StackedField | ValueField
Allocator = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


Value = NDArray[Any] | list[str] | list[NDArray[Any]]
Values = dict[str, Value]


@dataclass(frozen=True)
class BatchOptions:
    """A `BatchBuilder`'s cropper, sort field, user batch function and output tuple order."""

    crop: Cropper | None
    sort_by: str | None
    function: UserCode | None
    order: tuple[str | bool, ...] | None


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
    ) -> None:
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
        self.order = options.order
        self.stored = stored
        self.losses = losses or {}
        self._options = options
        self._written = {name: f for name, f in self.padded.items() if name in self.fields}
        self._stacked = {n: f for n, f in self.fields.items() if isinstance(f, StackedField)}
        self._planner = BatchPlanner(self.padded, self.fields, options.crop, options.sort_by)
        self._bulk_tokens = BulkTokenWriter(self._written)
        # If another field reads the audio too, the fast path would read it a second time.
        self._bulk_audio = BulkAudioWriter(self._written, crops=self.crop is not None)
        others = (n for n in (*self._written, *self._stacked) if n not in self._bulk_audio.fields)
        if any(_reads_audio(self.features[name]) for name in others):
            self._bulk_audio = BulkAudioWriter({}, crops=False)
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
        return self.features[name].lengths(Examples(table, np.arange(len(table.frames))))

    def missing_inputs(self, table: ClipTable) -> Mask:
        """The clips without the audio or the array that some field needs."""
        missing = np.zeros(len(table.frames), dtype=bool)
        for name in self.features:
            missing |= self.full_lengths(name, table) == MISSING
        return missing

    def warm_up(self) -> None:
        for feature in self.features.values():
            _warm_up(feature)
        if self._bulk_audio.fields:
            batched_source.load_kernel()

    def plan_batch(self, examples: Examples, at_least: BatchPlan | None = None) -> BatchPlan:
        return self._planner.plan_batches(examples, [0, len(examples)], at_least)[0]

    def plan_batches(self, examples: Examples, edges: list[int]) -> list[BatchPlan]:
        """One plan for each batch. Batch b has the examples from `edges[b]` to `edges[b + 1]`."""
        return self._planner.plan_batches(examples, edges)

    def build(
        self, batch_plan: BatchPlan, stopwatch: Stopwatch, allocate: Allocator
    ) -> tuple[Values, Ints]:
        """Returns the batch's fields, and the number of the example in each of its rows."""
        examples, planner = batch_plan.examples, self._planner
        disk_seconds, is_slow = stopwatch.seconds["disk"], self._read_ahead.is_on
        rows: Iterable[Example] = examples.iterate(stopwatch)
        first_values: dict[str, NDArray[Any]] = {}
        if planner.measured_fields:
            rows = list(rows)
            ready = self._read_ahead.preloaded(rows, planner.preload) if is_slow else rows
            batch_plan, first_values = planner.measure(batch_plan, ready)
        order = batch_plan.group.order[batch_plan.rows]
        arrays = {
            name: allocate(*planner.shape_and_dtype(field, batch_plan, first_values.get(name)))
            for name, field in self._written.items()
        }
        filled = self._bulk_tokens.fill(examples, order, arrays)
        if not is_slow:
            filled += self._bulk_audio.fill(batch_plan, arrays, stopwatch)
        others = (field for name, field in self._written.items() if name not in filled)
        writers = [
            make_writer(f, arrays[f.name], batch_plan.spans(f.name), self.crop) for f in others
        ]
        if is_slow and not planner.measured_fields:
            rows = self._read_ahead.preloaded(rows, partial(self._preload, writers))
        stacked = self._write_rows(rows, writers, batch_plan) if writers or self._stacked else {}
        if not is_slow:
            self._read_ahead.record(stopwatch.seconds["disk"] - disk_seconds, len(examples))

        values: Values = {}
        for name, field in self.fields.items():
            if isinstance(field, ValueField):
                values[name] = _in_order(field.values(examples), order)
            elif isinstance(field, StackedField):
                values[name] = _in_order(field.stack(stacked[name], examples), order)
            else:
                lengths = batch_plan.lengths(name)[order]
                values[name], values[f"{name}_lengths"] = field.to_output(arrays[name], lengths)
        if self._options.function:
            values = _call_batch_function(self._options.function, values, examples)
        stopwatch.lap("features")
        return values, order

    def _preload(self, writers: list[RowWriter], example: Example) -> None:
        for writer in writers:
            writer.preload(example)
        for field in self._stacked.values():
            field.feature.preload(example)

    def _write_rows(
        self, rows: Iterable[Example], writers: list[RowWriter], batch_plan: BatchPlan
    ) -> dict[str, list[NDArray[Any]]]:
        """Write the padded fields, and return the values of the stacked ones."""
        stacked: dict[str, list[NDArray[Any]]] = {name: [] for name in self._stacked}
        positions = batch_plan.group.positions[batch_plan.rows].tolist()
        with naming_clip_in_errors(lambda: example):
            for example in rows:
                for writer in writers:
                    writer.write(example, positions[example.row])
                for name, field in self._stacked.items():
                    stacked[name].append(field.feature.get(example))
                example.cache.clear()
        return stacked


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
            if field.sample_rate:
                described[name] |= {"sample_rate": field.sample_rate}
                described[name] |= {"hop_length": field.hop_length}
        elif isinstance(field, StackedField):
            described[name] = {"dtype": dtype, "shape": None}
        else:
            described[name] = {"dtype": dtype or "string", "shape": [None, *field.inner_shape]}
    return described


def _reads_audio(feature: Feature) -> bool:
    if isinstance(feature, StoredFeature | LengthMatchedFeature):
        return isinstance(feature, LengthMatchedFeature) and _reads_audio(feature.inputs[0])
    return "audio" in feature.own_dependencies or any(map(_reads_audio, feature.inputs))


def _warm_up(feature: Feature) -> None:
    """A model's inputs are not needed once it is prepared."""
    feature.warm_up()
    if not (isinstance(feature, StoredFeature) and feature.is_model):
        for source in feature.inputs:
            _warm_up(source)


def _in_order(values: NDArray[Any] | list[str], order: Ints) -> Value:
    return [values[row] for row in order.tolist()] if isinstance(values, list) else values[order]


def _call_batch_function(code: UserCode, values: Values, examples: Examples) -> Values:
    seed = int(examples.rng.per_row(RngPurpose.BATCH_FUNCTION)[0]) if examples.rng else 0
    result = code.call(values, np.random.default_rng(seed))
    result = values if result is None else result
    if not isinstance(result, Mapping):
        raise SettingsError(f"{code.reference} must change the batch, or return a dict of fields.")
    for name, value in result.items():
        if not isinstance(name, str) or not _can_be_sent(value):
            raise SettingsError(
                f"{code.reference} left {value!r:.60} in `{name}`. A field is a NumPy array of "
                "numbers with at least one axis, a list of such arrays, or a list of strings."
            )
    return dict(result)


def _can_be_sent(value: object) -> bool:
    def is_array(each: object) -> bool:
        return isinstance(each, np.ndarray) and each.ndim > 0 and each.dtype.name in DTYPE_NAMES

    if isinstance(value, list):
        return all(isinstance(each, str) for each in value) or all(map(is_array, value))
    return is_array(value)

"""Builds one batch as the daemon would, and gives access to its rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._collate.builder import BatchBuilder, BatchOptions
from feeder._collate.fields import PaddedField
from feeder._core.errors import SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._features.examples import Chunk, Example
from feeder._stream.stream import BatchJob, BuiltBatch, Stream
from feeder._tools.lengths import length_unit
from feeder._wire.limits import MAX_BATCH_BYTES


class BatchPreview:
    """A batch that was built for `feeder show`, with access to the values of each row."""

    def __init__(self, stream: Stream, title: str, batch: BuiltBatch) -> None:
        """`title` says which batch this is, such as "epoch 0, step 3 of 15"."""
        assert batch.batch_plan is not None
        assert batch.rows is not None
        self.stream, self.title, self.batch = stream, title, batch
        self.builder = stream.builder
        self.specs = stream.config.batch_spec.specs
        self.examples = batch.batch_plan.examples
        self._example_rows = batch.rows.tolist()
        self.packed = batch.batch_plan.packed
        """Where the examples lie, with `pack_length`. A "row" here is then one example."""
        self.values = batch.values
        """The fields before any `batch_function`, whose result could hold anything."""
        if (settings := stream.config.batch_spec.settings).batch_function:
            options = BatchOptions(
                self.builder.crop, settings.sort_rows_by, None, None, self.builder.packer
            )
            builder = BatchBuilder(self.builder.all_fields, options)
            self.values, _ = builder.build(batch.batch_plan, Stopwatch(), np.empty)

    def example(self, row: int) -> Example:
        """Returns a row's example, which recomputes any feature with the same random numbers."""
        example_row = self._example_rows[row]
        chunk = Chunk(self.examples, slice(example_row, example_row + 1), Stopwatch())
        return Example(chunk, example_row)

    def row_values(self, name: str, row: int) -> NDArray[Any]:
        """Returns one row of a field with time as the last axis, with context but no padding."""
        field, values = self.builder.fields[name], self.values[name]
        if not isinstance(field, PaddedField):
            return np.asarray(values[row])
        length = self.lengths(name)[row] + 2 * field.padding.context
        if self.packed and self.is_packed(name):
            packed_row = field.time_last(np.asarray(values[self.packed.rows.item(row)])[None])[0]
            return np.asarray(packed_row[..., self.packed.columns[row] :][..., :length])
        if isinstance(values, np.ndarray) and field.spreads_rows:
            values = values.reshape(len(self._example_rows), -1, *values.shape[1:])
        padded = field.time_last(np.asarray(values[row])[None])[0]
        start = padded.shape[-1] - length if field.padding.pad_side == "left" else 0
        return np.asarray(padded[..., start : start + length])

    def is_packed(self, name: str) -> bool:
        return self.builder.packer is not None and name in self.builder.packer.fields

    def describe_rows(self) -> str:
        """Says how many rows the batch has and, with a `budget_field`, how many tokens."""
        count, plan = len(self.batch.ids), self.batch.batch_plan
        text = f"{count:,} row{'s' * (count > 1)}"
        if not (plan and (budget := self.stream.filter_result.budget_lengths)):
            return text
        name, unit = budget.name, length_unit(self.builder.features[budget.name].dtype)
        tokens = int(
            (self.lengths(name) if name in self.builder.fields else plan.lengths(name)).sum()
        )
        if self.packed and self.builder.packer:
            rows = self.packed.row_count
            fill = tokens / (rows * self.builder.packer.width)
            text = (
                f"{count:,} example{'s' * (count > 1)} in {rows:,} packed row{'s' * (rows > 1)}, "
                f"{fill:.1%} full"
            )
        return f"{text}, with {tokens:,} {unit}"

    def lengths(self, name: str) -> NDArray[np.int64]:
        return np.asarray(self.values[f"{name}_lengths"], np.int64)

    def width(self, name: str) -> int:
        """Returns the padded length of a field with its context; if ragged, of its longest row."""
        field, values = self.builder.padded[name], self.values[name]
        if isinstance(values, list):
            return int(self.lengths(name).max()) + 2 * field.padding.context
        is_swapped = field.output.time_first and values.ndim + field.spreads_rows > 2
        return int(values.shape[-2 if is_swapped else -1])

    def cell(self, row: int, column: str) -> str:
        return self.stream.table.cell(self.example(row).clip, column)


def preview_step(
    stream: Stream, *, epoch: int, step: int, rank: int, world_size: int
) -> BatchPreview:
    address = stream.epoch(epoch, world_size)
    plan = stream.plan(address)
    title = f"epoch {epoch}, step {step} of {plan.steps:,}"
    if world_size > 1:
        title += f", rank {rank} of {world_size}"
    return _build_preview(stream, title, stream.job(address, plan, step, rank))


def preview_ids(stream: Stream, id_lists: Sequence[str]) -> BatchPreview:
    """Each string holds ids separated by commas, unless the whole string is the id of a clip."""
    ids: list[str] = []
    for given in id_lists:
        is_single_id = stream.table.find(given) is not None
        ids += [given] if is_single_id else [id.strip() for id in given.strip(", ").split(",")]
    return _build_preview(stream, "chosen clips", stream.fetch(ids))


def _build_preview(stream: Stream, title: str, job: BatchJob) -> BatchPreview:
    if job.nbytes > MAX_BATCH_BYTES:
        raise SettingsError(
            f"{stream.config.place}: this batch takes {job.nbytes / 2**30:.1f} GiB, and the limit "
            f"is {MAX_BATCH_BYTES // 2**30}. Make the batches smaller, or name a few clips with "
            "--ids."
        )
    return BatchPreview(stream, title, job.build(Stopwatch()))

"""Builds one batch as the daemon would, and takes it apart into rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._collate.builder import BatchBuilder, BatchOptions
from feeder._collate.fields import PaddedField
from feeder._config.config import Config
from feeder._core.errors import SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._features.examples import Example
from feeder._stream.catalog import Display, StreamCatalog
from feeder._stream.stream import BatchJob, BuiltBatch, Stream
from feeder._wire.limits import MAX_BATCH_BYTES


class Step(NamedTuple):
    number: int
    epoch: int
    rank: int
    world_size: int


class Preview:
    def __init__(self, stream: Stream, place: str, batch: BuiltBatch) -> None:
        """`place` says which batch this is, in words."""
        assert batch.batch_plan is not None
        assert batch.rows is not None
        self.stream, self.place, self.batch = stream, place, batch
        self.builder = stream.builder
        self.specs = stream.config.batch_spec.specs
        self.items = batch.batch_plan.examples
        self._rows = batch.rows.tolist()
        self.values = batch.values
        """The fields before any `batch_function`, whose result could hold anything."""
        if (settings := stream.config.batch_spec.settings).batch_function:
            plain = BatchOptions(self.builder.crop, settings.sort_rows_by, None, None)
            builder = BatchBuilder(self.builder.all_fields, plain)
            self.values, _ = builder.build(batch.batch_plan, Stopwatch(), np.empty)

    def item(self, row: int) -> Example:
        """From which any track can be made again, with the chance that the row had."""
        drawn = self._rows[row]
        return Example(self.items, drawn, int(self.items.clips[drawn]), Stopwatch())

    def of_row(self, name: str, row: int) -> NDArray[Any]:
        """A row of a field with time last, and with its context but no padding."""
        field, values = self.builder.fields[name], self.values[name]
        if not isinstance(field, PaddedField):
            return np.asarray(values[row])
        if isinstance(values, np.ndarray) and field.spreads_rows:
            values = values.reshape(len(self._rows), -1, *values.shape[1:])
        padded = field.time_last(np.asarray(values[row])[None])[0]
        return np.asarray(padded[..., : self.lengths(name)[row] + 2 * field.padding.context])

    def lengths(self, name: str) -> NDArray[np.int64]:
        return np.asarray(self.values[f"{name}_lengths"], np.int64)

    def width(self, name: str) -> int:
        """Of a padded field, with its context. For a ragged one, that of the longest row."""
        field, values = self.builder.padded[name], self.values[name]
        if isinstance(values, list):
            return int(self.lengths(name).max()) + 2 * field.padding.context
        is_swapped = field.output.time_first and values.ndim + field.spreads_rows > 2
        return int(values.shape[-2 if is_swapped else -1])

    def cell(self, row: int, column: str) -> str:
        return self.stream.table.cell(self.item(row).clip, column)


def open_stream(config: Config, name: str | None, display: Display) -> Stream:
    """The named stream; by default `train`, or else the first."""
    name = name or ("train" if "train" in config.streams else next(iter(config.streams)))
    name = config.stream(name).name  # a slip is refused before any indexing
    return StreamCatalog(config, display, lenient=True).stream(name)


def preview_step(stream: Stream, step: Step) -> Preview:
    epoch = stream.epoch(step.epoch, step.world_size)
    plan = stream.plan(epoch)
    place = f"epoch {step.epoch}, step {step.number} of {plan.steps:,}"
    if step.world_size > 1:
        place += f", rank {step.rank} of {step.world_size}"
    return _build(stream, place, stream.job(epoch, plan, step.number, step.rank))


def preview_ids(stream: Stream, lists: Sequence[str]) -> Preview:
    """Commas separate ids, except in what is itself the id of a clip."""
    ids: list[str] = []
    for given in lists:
        is_one = stream.table.find(given) is not None
        ids += [given] if is_one else [id.strip() for id in given.strip(", ").split(",")]
    return _build(stream, "chosen clips", stream.fetch(ids))


def _build(stream: Stream, place: str, job: BatchJob) -> Preview:
    if job.nbytes > MAX_BATCH_BYTES:
        raise SettingsError(
            f"{stream.config.place}: this batch takes {job.nbytes / 2**30:.1f} GiB, and the limit "
            f"is {MAX_BATCH_BYTES // 2**30}. Lower the batch budget, or name a few clips with "
            "--ids."
        )
    return Preview(stream, place, job.build(Stopwatch()))

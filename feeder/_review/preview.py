"""Builds one batch as the daemon would, along with the audio that each row was made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from feeder._batch.blueprint import Blueprint
from feeder._batch.builder import Field
from feeder._errors import SettingsError
from feeder._stopwatch import Stopwatch
from feeder._stream.catalog import Catalog, Display
from feeder._stream.config import Config, StreamConfig
from feeder._stream.stream import BuiltBatch, Job, Stream
from feeder._wire.limits import MAX_BATCH_BYTES

_PLAYBACK = "<playback>"
_PLAYBACK_RATE = 24_000  # for a stream that has no audio field


class Step(NamedTuple):
    number: int
    epoch: int
    rank: int
    world_size: int


@dataclass(frozen=True)
class Preview:
    stream: Stream
    place: str
    """Which batch this is, in words."""
    batch: BuiltBatch

    @property
    def fields(self) -> dict[str, Field]:
        """Those that a trainer gets."""
        fields = self.stream.builder.fields
        return {name: field for name, field in fields.items() if name != _PLAYBACK}

    @property
    def sample_rate(self) -> int:
        return self.stream.builder.padded[_PLAYBACK].sample_rate or _PLAYBACK_RATE

    def audio(self, row: int) -> NDArray[np.float32]:
        return self.padded(_PLAYBACK)[row, : self.lengths(_PLAYBACK)[row]]

    def padded(self, name: str) -> NDArray[Any]:
        return np.asarray(self.batch.values[name])

    def lengths(self, name: str) -> NDArray[np.int64]:
        return np.asarray(self.batch.values[f"{name}_lengths"])

    def cell(self, row: int, column: str) -> str:
        clip = self.stream.table.find(self.batch.ids[row])
        assert clip is not None
        return self.stream.table.cell(clip, column)


def open_stream(config: Config, name: str | None, display: Display) -> Stream:
    """The named stream; by default `train`, or else the first."""
    name = name or ("train" if "train" in config.streams else next(iter(config.streams)))
    streams = config.streams | {name: _with_playback(config.stream(name))}
    return Catalog(replace(config, streams=streams), display, lenient=True).stream(name)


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


def _with_playback(config: StreamConfig) -> StreamConfig:
    """A waveform at the stream's own rate changes neither the plan nor where crops fall."""
    blueprint = config.blueprint
    rates = (field.sample_rate for field in blueprint.draft.padded.values() if field.sample_rate)
    playback = {"kind": "waveform", "sample_rate": next(rates, _PLAYBACK_RATE)}
    tables = {**blueprint.tables, _PLAYBACK: playback}
    return replace(
        config, blueprint=Blueprint(tables, blueprint.settings, blueprint.folder, config.place)
    )


def _build(stream: Stream, place: str, job: Job) -> Preview:
    if job.nbytes > MAX_BATCH_BYTES:
        raise SettingsError(
            f"{stream.config.place}: this batch and its audio take {job.nbytes / 2**30:.1f} GiB, "
            f"and the limit is {MAX_BATCH_BYTES // 2**30}. Lower the batch budget, or name a few "
            "clips with --ids."
        )
    return Preview(stream, place, job.build(Stopwatch()))

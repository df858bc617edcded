"""The clips that align worst."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feeder._core.arrays import Floats, Ints
from feeder._stream.clips import StreamClipTable
from feeder._stream.filter_rules import outlier_cause
from feeder._stream.stream import Stream


class Loss(NamedTuple):
    id: str
    loss: float
    text: str


class Ranking(NamedTuple):
    field: str
    median: float
    outliers: list[Loss]
    worst: list[Loss]  # of the clips that are served


def rank_losses(stream: Stream, count: int) -> Iterator[Ranking]:
    """For each field of durations in a stream that is ready to serve."""
    table, members = stream.table, stream.filter_result.clips
    left_out = {rule.cause: rule.clips for rule in stream.filter_result.left_out}
    for name, stored in stream.builder.losses.items():
        losses = stored.lookup.scalars()

        outliers = _ranked(table, losses, left_out.get(outlier_cause(name), members[:0]), None)
        worst = _ranked(table, losses, members, count)
        yield Ranking(name, float(np.median(losses[members])), outliers, worst)


def _ranked(table: StreamClipTable, losses: Floats, clips: Ints, most: int | None) -> list[Loss]:
    return [
        Loss(table.id(clip), float(losses[clip]), table.cell(clip, "text"))
        for clip in clips[np.argsort(-losses[clips], kind="stable")[:most]].tolist()
    ]

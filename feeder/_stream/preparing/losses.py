"""The clips that align worst."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feeder._batch.items import Integers
from feeder._dsp.arrays import Floats
from feeder._stream.clips import StreamClips
from feeder._stream.model_rules import outlier_cause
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
    table, members = stream.table, stream.membership.clips
    left_out = {rule.cause: rule.clips for rule in stream.membership.left_out}
    for name, kept in stream.builder.losses.items():
        losses = kept.found.scalars()

        outliers = _ranked(table, losses, left_out.get(outlier_cause(name), members[:0]), None)
        worst = _ranked(table, losses, members, count)
        yield Ranking(name, float(np.median(losses[members])), outliers, worst)


def _ranked(table: StreamClips, losses: Floats, clips: Integers, most: int | None) -> list[Loss]:
    return [
        Loss(table.id(clip), float(losses[clip]), table.cell(clip, "text"))
        for clip in clips[np.argsort(-losses[clips], kind="stable")[:most]].tolist()
    ]

"""Finds the clips whose text aligns worst with their audio, for the report of `feeder prepare`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feeder._core.arrays import Floats, Ints
from feeder._stream.clips import StreamClipTable
from feeder._stream.filter_rules import outlier_cause
from feeder._stream.stream import Stream


class ClipLoss(NamedTuple):
    """One clip's CTC loss from aligning its text with its audio."""

    id: str
    loss: float
    text: str


class LossRanking(NamedTuple):
    """The clips with the highest CTC alignment losses, for one field of durations."""

    field: str
    median: float
    outliers: list[ClipLoss]  # the clips that are left out for their loss
    worst: list[ClipLoss]  # the worst of the clips that are served


def rank_losses(stream: Stream, count: int) -> Iterator[LossRanking]:
    """Yield a ranking for each field of durations. The stream must be fully prepared."""
    table, served = stream.table, stream.filter_result.clips
    left_out = {group.cause: group.clips for group in stream.filter_result.left_out}
    for name, feature in stream.builder.losses.items():
        losses = feature.lookup.scalars()
        outliers = _worst(table, losses, left_out.get(outlier_cause(name), served[:0]), None)
        worst = _worst(table, losses, served, count)
        yield LossRanking(name, float(np.median(losses[served])), outliers, worst)


def _worst(
    table: StreamClipTable, losses: Floats, clips: Ints, count: int | None
) -> list[ClipLoss]:
    return [
        ClipLoss(table.id(clip), float(losses[clip]), table.cell(clip, "text"))
        for clip in clips[np.argsort(-losses[clips], kind="stable")[:count]].tolist()
    ]

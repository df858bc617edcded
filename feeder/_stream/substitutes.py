"""What happens when a clip that was indexed can no longer be read."""

import logging
import threading

import numpy as np

from feeder._collate.builder import BatchBuilder
from feeder._collate.planner import BatchPlan
from feeder._core.arrays import Ints
from feeder._core.errors import DataError
from feeder._features.examples import Examples, UnreadableClipError
from feeder._sampling.rng import Purpose
from feeder._stream.clips import StreamClipTable

log = logging.getLogger("feeder")

# More failures than this mean a vanished disk, not bad files.
_TRIES_PER_ROW = 8
_BAD_SHARE, _BAD_FLOOR, _BAD_CEILING = 0.01, 16, 1000
_SHORTLIST = 256


class UnreadableClips:
    """A stream's unreadable clips: id -> cause. Each is logged once, and dropped if it returns."""

    def __init__(self, stream: str) -> None:
        self._stream = stream
        self._causes: dict[str, str] = {}
        self._lock = threading.Lock()

    def causes(self) -> dict[str, str]:
        with self._lock:
            return dict(self._causes)

    def add(self, table: StreamClipTable, clip: int, cause: str) -> int:
        id, (source, row) = table.id(clip), table.locate(clip)
        # A trainer rewrites such a corpus under batches that its `refresh()` is about to drop.
        is_expected = source.index.is_optional and source.index.is_replaced(row)
        level = logging.DEBUG if is_expected else logging.WARNING
        with self._lock:
            if id not in self._causes and len(self._causes) <= _BAD_CEILING:
                self._causes[id] = cause
                log.log(level, "Stream `%s` cannot read the clip %r: %s", self._stream, id, cause)
            return len(self._causes)

    def were_read(self, ids: list[str]) -> None:
        if self._causes:
            with self._lock:
                for id in ids:
                    self._causes.pop(id, None)


class Substitutes:
    """Replaces the unreadable rows of one batch."""

    def __init__(
        self,
        table: StreamClipTable,
        members: Ints,
        builder: BatchBuilder,
        bad: UnreadableClips,
        planned: BatchPlan,
        same_speaker: bool,
    ) -> None:
        self._table = table
        self._members = members
        self._builder = builder
        self._bad = bad
        self._planned = planned
        self._same_speaker = same_speaker
        self._failed: list[int] = []
        self.tries = np.zeros(len(planned.examples), dtype=np.int64)

    def replace(self, batch_plan: BatchPlan, error: UnreadableClipError) -> BatchPlan:
        row, clip = error.row, int(batch_plan.examples.clips[error.row])
        self._failed.append(clip)
        self.tries[row] += 1
        bad = self._bad.add(self._table, clip, error.cause)
        allowed = np.clip(len(self._members) * _BAD_SHARE, _BAD_FLOOR, _BAD_CEILING)
        choices = self._like(int(self._planned.examples.clips[row]))
        if bad > allowed or self.tries[row] > _TRIES_PER_ROW or not len(choices):
            raise DataError(
                f"{error} It is one of {bad} unreadable clips, too many to stand in for. Is the "
                "corpus's disk still there? `feeder check` looks at every file."
            )
        choice = choices[batch_plan.examples.random_uint64(row, Purpose.SUBSTITUTE) % len(choices)]
        items = batch_plan.examples.replacing(row, int(choice))
        return self._builder.plan_batch(items, at_least=self._planned)

    def _like(self, clip: int) -> Ints:
        """The corpus's clips that are most like `clip`, and no longer if there are any."""
        table = self._table
        clips = self._members[slice(*np.searchsorted(self._members, table.corpus_range(clip)))]
        clips = clips[~np.isin(clips, self._failed)]
        if self._same_speaker:
            # The batch's order says who speaks, and its loss wants clips that differ.
            speakers = table.hashes("speaker")
            clips = clips[speakers[clips] == speakers[clip]]
            unused = clips[~np.isin(clips, self._planned.examples.clips)]
            clips = unused if len(unused) else clips
        excess = table.seconds(clips) - table.seconds(np.array([clip]))
        if not (excess <= 0).any():
            return clips[np.argsort(excess, kind="stable")[:1]]
        clips = clips[np.argsort(-excess, kind="stable")[np.count_nonzero(excess > 0) :]]
        clips = clips[:_SHORTLIST]

        batch_plan = self._builder.plan_batch(Examples(table, clips))
        keeps_shapes = np.ones(len(clips), dtype=bool)
        for name, width in self._planned.widths.items():
            keeps_shapes &= batch_plan.lengths(name) <= width
        same_speaker = table.speakers[clips] == table.speakers[clip]
        likeness: Ints = 2 * keeps_shapes + same_speaker
        return clips[np.flatnonzero(likeness == likeness.max())[:_TRIES_PER_ROW]]

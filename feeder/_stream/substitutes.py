"""Replaces clips that were indexed but can no longer be read, so that training goes on."""

import logging
import threading
from functools import reduce

import numpy as np

from feeder._collate.builder import BatchBuilder
from feeder._collate.planner import BatchPlan
from feeder._core.arrays import Ints
from feeder._core.errors import DataError
from feeder._features.examples import Examples, UnreadableClipError
from feeder._sampling.rng import RngPurpose
from feeder._stream.clips import StreamClipTable
from feeder._stream.filtering import FilterResult

log = logging.getLogger("feeder")

# More failures than these limits allow mean that a disk is gone, and not that some files are bad.
_MAX_TRIES_PER_ROW = 8
# A stream may have this share of unreadable clips, but the limit stays between the two counts.
_UNREADABLE_SHARE, _LOWEST_LIMIT, _HIGHEST_LIMIT = 0.01, 16, 1000
# Only this many clips, the nearest in duration, are compared by shape and speaker.
_MAX_CANDIDATES = 256


class UnreadableClips:
    """A thread-safe record of the clips that a stream has failed to read, with the causes.

    Each clip is logged once, and is removed when it can be read again.
    """

    def __init__(self, stream: str) -> None:
        self._stream = stream
        self._causes: dict[str, str] = {}
        self._lock = threading.Lock()

    def causes(self) -> dict[str, str]:
        """Return the cause for each clip id."""
        with self._lock:
            return dict(self._causes)

    def add(self, table: StreamClipTable, clip: int, cause: str) -> int:
        """Record a clip, and return how many are recorded now."""
        id, (corpus, row) = table.id(clip), table.locate(clip)
        # A trainer may rewrite an optional corpus while batches are prefetched from it. Its
        # `refresh()` is about to drop those batches, so that needs no warning.
        is_expected = corpus.index.is_optional and corpus.index.is_replaced(row)
        level = logging.DEBUG if is_expected else logging.WARNING
        with self._lock:
            if id not in self._causes and len(self._causes) <= _HIGHEST_LIMIT:
                self._causes[id] = cause
                log.log(level, "Stream `%s` cannot read the clip %r: %s", self._stream, id, cause)
            return len(self._causes)

    def discard(self, ids: list[str]) -> None:
        if self._causes:
            with self._lock:
                for id in ids:
                    self._causes.pop(id, None)


def unreadable_clip(plan: BatchPlan, error: UnreadableClipError) -> tuple[StreamClipTable, int]:
    """Return the clip that has failed, which may be a row's related clip, and its table."""
    examples = reduce(Examples.related, error.relations, plan.examples)
    assert isinstance(examples.table, StreamClipTable)
    return examples.table, examples.clips.item(error.row)


class SubstitutePicker:
    """Replaces the unreadable clips of one batch with similar clips from the same corpus.

    `served` has the clips to choose from. With `same_speaker`, a substitute must have the
    speaker of the clip that it replaces. `tries` counts the substitutes of each row.
    """

    def __init__(
        self,
        table: StreamClipTable,
        served: FilterResult,
        builder: BatchBuilder,
        unreadable: UnreadableClips,
        original_plan: BatchPlan,
        same_speaker: bool,
    ) -> None:
        self._table = table
        self._clips = served.clips
        self._budget_lengths = served.budget_lengths
        self._builder = builder
        self._unreadable = unreadable
        self._original_plan = original_plan
        self._same_speaker = same_speaker
        self._failed: list[int] = []
        self.tries = np.zeros(len(original_plan.examples), dtype=np.int64)
        self._redraws = self.tries.copy()

    def replace(self, batch_plan: BatchPlan, error: UnreadableClipError) -> BatchPlan:
        """Return the plan with a substitute for the clip that failed."""
        examples, row = batch_plan.examples, error.row
        clip = int(examples.clips[row])
        count = self._unreadable.add(*unreadable_clip(batch_plan, error), error.cause)
        limit = np.clip(len(self._clips) * _UNREADABLE_SHARE, _LOWEST_LIMIT, _HIGHEST_LIMIT)
        # A row keeps its own clip, unless none of the related clips that are tried can be read.
        self._redraws[row] += bool(error.relations)
        if error.relations and count <= limit and self._redraws[row] % _MAX_TRIES_PER_ROW:
            return self._builder.plan_batch(examples.redrawing(row), self._original_plan)
        self._failed.append(clip)
        self.tries[row] += 1
        choices = self._similar_clips(int(self._original_plan.examples.clips[row]))
        if count > limit or self.tries[row] > _MAX_TRIES_PER_ROW or not len(choices):
            raise DataError(
                f"{error} It is one of {count} unreadable clips, too many to substitute. Check "
                "that the corpus's disk is still mounted. Run `feeder check` to examine every "
                "file."
            )
        choice = choices[examples.seeds(RngPurpose.SUBSTITUTE).item(row) % len(choices)]
        examples = examples.replacing(row, int(choice))
        plan, packer = self._builder.plan_batch(examples, self._original_plan), self._builder.packer
        if packer and plan.packed and plan.packed.outside(packer.width).any():
            return self._builder.plan_batch(examples)  # there was no clip as short
        return plan

    def _similar_clips(self, clip: int) -> Ints:
        """Return the clips of the same corpus that are most like `clip`, preferably not longer."""
        table = self._table
        clips = self._clips[slice(*np.searchsorted(self._clips, table.corpus_range(clip)))]
        clips = clips[~np.isin(clips, self._failed)]
        if self._same_speaker:
            # In such a batch a row's position implies its speaker, and the loss needs each
            # speaker's clips to differ.
            speakers = table.hashes("speaker")
            clips = clips[speakers[clips] == speakers[clip]]
            unused = clips[~np.isin(clips, self._original_plan.examples.clips)]
            clips = unused if len(unused) else clips
        lengths_of = self._budget_lengths.values.take if self._budget_lengths else table.seconds
        excess = lengths_of(clips) - lengths_of(np.array([clip]))
        if not (excess <= 0).any():
            return clips[np.argsort(excess, kind="stable")[:1]]
        clips = clips[np.argsort(-excess, kind="stable")[np.count_nonzero(excess > 0) :]]
        clips = clips[:_MAX_CANDIDATES]

        batch_plan = self._builder.plan_batch(Examples(table, clips))
        keeps_shapes = np.ones(len(clips), dtype=bool)
        for name, width in self._original_plan.widths.items():
            keeps_shapes &= batch_plan.lengths(name) <= width
        same_speaker = table.speakers[clips] == table.speakers[clip]
        scores: Ints = 2 * keeps_shapes + same_speaker
        return clips[np.flatnonzero(scores == scores.max())[:_MAX_TRIES_PER_ROW]]

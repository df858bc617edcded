"""Draws the related clip of each row: another clip of its speaker, say, or a clip of noise."""

import math
from collections.abc import Callable

import numpy as np

from feeder._config.config import StreamConfig
from feeder._core.arrays import Int32s, Ints, Mask
from feeder._corpus.columns import name_hashes
from feeder._features.examples import Examples
from feeder._sampling.rng import RngPurpose, keyed_uint64s, top_bits
from feeder._sampling.sorting import stable_order
from feeder._stream.clips import StreamClipTable


class RelatedClips:
    """One entry of a stream's `related`. It implements the `Relation` protocol.

    The *pool* holds the clips that may be drawn, sorted by group. A group is a speaker, or whatever
    else `same` names. The pool is set last, when the stream's clips have been filtered.
    """

    def __init__(self, name: str, config: StreamConfig, table: StreamClipTable) -> None:
        self.name = name
        self.table = table
        self.settings = config.batch_spec.related[name]
        self.is_ready = False
        self._repeats = math.ceil(config.sampling.repeat)
        self._purpose = RngPurpose.RELATED.format(name=name)

    @property
    def warnings(self) -> list[str]:
        return [
            f"`related.{self.name}`: clips of the corpus `{corpus.name}` name no speaker, so they "
            "all count as one speaker. If that is right, set the corpus's `speaker`"
            for corpus in self.table.corpora
            if self.settings.same == "speaker" and "" in corpus.index.speakers.names[:1]
        ]

    def set_pool(self, allowed: Mask, own_table: StreamClipTable) -> Mask:
        """Draw from these clips of `table`. Mark the stream's clips that have none to draw."""
        pool = np.flatnonzero(allowed)
        self._groups = np.zeros(len(own_table), np.int32)
        if self.settings.same:
            self._groups, has_group = self._find_groups(self.settings.same)
            pool = pool[has_group[pool]]
            pool = pool[stable_order(self._groups[pool])]
        groups = self._groups[pool] if self.settings.same else np.zeros(len(pool), np.int32)
        self._pool = pool.astype(np.int32)
        self._sizes = np.bincount(groups, minlength=self._groups.max() + 1)
        self._starts = self._sizes.cumsum() - self._sizes
        # Each clip's own position in its group, which it must not draw, or -1.
        self._positions = np.full(len(own_table), -1, np.int32)
        if not self.settings.corpora:
            self._positions[pool] = np.arange(len(pool)) - self._starts[groups]
        self.is_ready = True
        is_alone: Mask = self._sizes[self._groups] <= (self._positions >= 0)
        return is_alone

    def draw(self, examples: Examples) -> Ints:
        clips, rng = examples.clips, examples.rng
        groups, own = self._groups[clips], self._positions[clips]
        if rng and not self.settings.same:
            turns = top_bits(rng.per_row(self._purpose), 62)
        else:
            turns = top_bits(keyed_uint64s(clips, rng.seed if rng else 0, 0, self._purpose), 62)
            # A clip takes the others of its group in turn, so no two epochs in a row are alike.
            turns += rng.epoch * self._repeats + rng.draws % self._repeats if rng else 0
        choices = self._sizes[groups] - (own >= 0)
        picks = (turns + examples.redraws) % np.maximum(choices, 1)
        picks += (own >= 0) & (picks >= own)
        # Only `feeder prepare` keeps clips that have no choice, and it uses no related clip.
        drawn: Int32s = self._pool.take(self._starts[groups] + picks, mode="clip")
        return drawn.astype(np.int64)

    def longest(self, clips: Ints, lengths_of: Callable[[Examples], Ints]) -> Ints:
        longest = np.ones(len(self._sizes), np.int64)
        lengths = lengths_of(Examples(self.table, self._pool.astype(np.int64)))
        longest[self._sizes > 0] = np.maximum.reduceat(lengths, self._starts[self._sizes > 0])
        return longest[self._groups[clips]]

    def _find_groups(self, column: str) -> tuple[Int32s, Mask]:
        """Number the values of a column, and mark the clips whose cell is not empty."""
        table = self.table
        if column in ("speaker", "language"):
            hashes = table.hashes(column)
        else:
            hashes = name_hashes(table.cell(clip, column) for clip in range(len(table)))
        groups = np.unique(hashes, return_inverse=True)[1]
        return groups.astype(np.int32), hashes != name_hashes([""])

"""What every planner is given."""

from dataclasses import dataclass

import numpy as np

from feeder._plan.chance import Words, permutation, random_words
from feeder._plan.selection import Draws, Integers, Seconds, Selection
from feeder._plan.settings import PlanSettings
from feeder._wire.address import Layout


@dataclass(frozen=True)
class Turn:
    """One layout's turn at an epoch."""

    selection: Selection
    settings: PlanSettings
    seed: int
    epoch: int
    layout: Layout
    number: int  # how many layouts came before this one in the epoch
    seen: Integers  # the draws that those served
    opening: Layout  # the layout of the epoch's first step

    @property
    def multiple(self) -> int:
        """An epoch's batches come in multiples of this."""
        return self.layout.world_size * self.settings.step_multiple

    @property
    def rows(self) -> int:
        return self.settings.rows(self.layout)

    def draws(self) -> Draws:
        """Those of the whole epoch."""
        return self.selection.draw(self.seed, self.epoch, self.layout.batch_seconds or np.inf)

    def unseen(self, draws: Draws) -> Draws:
        return draws[~np.isin(draws.numbers, self.seen)] if len(self.seen) else draws

    def caps(self, seconds: Seconds) -> Integers:
        """The most rows that a batch can have beside a clip of each length."""
        budget, settings = self.layout.batch_seconds, self.settings
        if budget is None:
            return np.full(len(seconds), self.rows, dtype=np.int64)
        rows = budget // (seconds + seconds * seconds / (settings.quadratic_seconds or np.inf))
        return np.array(rows.clip(1, settings.max_batch_size), dtype=np.int64)

    def words(self, count: int, purpose: str) -> Words:
        return random_words(count, self.seed, purpose, self.epoch, self.number)

    def order(self, count: int, purpose: str) -> Integers:
        """A permutation; the identity where the stream is not shuffled."""
        if not self.settings.shuffle:
            return np.arange(count)
        return permutation(count, self.seed, purpose, self.epoch, self.number)

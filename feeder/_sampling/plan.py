"""The batch of every step and rank."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints, UInt64s
from feeder._sampling.rng import permutation, random_uint64s
from feeder._sampling.selection import ClipSelector, Draws, Seconds
from feeder._sampling.settings import SamplerSettings
from feeder._wire.address import EpochLayout


class PlannedRows(NamedTuple):
    clips: Ints
    draws: Ints
    filler: NDArray[np.bool_]


@dataclass(frozen=True)
class EpochPlan:
    world_size: int
    draws: Draws  # batch after batch; filler comes last
    filler_from: int
    edges: Ints  # batch b is line[edges[b]:edges[b + 1]]
    places: Ints  # step s holds the batches from places[s] * world_size on
    # Where filler stands among the draws, the edges cut this list of places in the line.
    slots: Ints | None = None

    @classmethod
    def of(
        cls,
        world_size: int,
        rows: Draws,
        filler: NDArray[np.bool_],
        edges: Ints,
        places: Ints,
    ) -> "EpochPlan":
        """From the rows of batch after batch, with filler anywhere."""
        real = int(np.count_nonzero(~filler))
        if not filler[:real].any():
            return cls(world_size, rows, real, edges, places)
        slots = np.where(filler, real + np.cumsum(filler), np.cumsum(~filler)) - 1
        return cls(world_size, rows[np.argsort(filler, kind="stable")], real, edges, places, slots)

    @property
    def steps(self) -> int:
        return len(self.places)

    @property
    def nbytes(self) -> int:
        columns = 3 if self.slots is None else 4
        return columns * self.draws.clips.nbytes + self.edges.nbytes + self.places.nbytes

    def rows(self, step: int, rank: int) -> PlannedRows:
        return self.rows_of(np.array([step]), rank)[0]

    def rows_of(self, steps: Ints, rank: int) -> tuple[PlannedRows, Ints]:
        """The rows of several steps end to end, and how many each step has."""
        batches = self.places[steps] * self.world_size + rank
        starts = self.edges[batches]
        sizes = self.edges[batches + 1] - starts
        slots = np.arange(sizes.sum()) + (starts + sizes - sizes.cumsum()).repeat(sizes)
        slots = slots if self.slots is None else self.slots[slots]
        rows = PlannedRows(
            self.draws.clips[slots], self.draws.numbers[slots], slots >= self.filler_from
        )
        return rows, sizes

    def draws_before(self, step: int) -> Ints:
        """The draws that some rank has had once `step` steps are done."""
        done = np.zeros(self.steps, dtype=bool)
        done[self.places[:step]] = True
        had: NDArray[np.bool_] = np.repeat(done, np.diff(self.edges[:: self.world_size]))
        slots = self._all_slots()[had]
        return self.draws.numbers[slots[slots < self.filler_from]]

    def shapes(self, seconds: Seconds) -> tuple[Ints, Seconds]:
        """The rows and the longest clip of every batch, each as [steps, world_size]."""
        clips = self.draws.clips[self._all_slots()]
        longest = np.maximum.reduceat(seconds[clips], self.edges[:-1])
        batches = self.places[:, None] * self.world_size + np.arange(self.world_size)
        return np.diff(self.edges)[batches], longest[batches]

    def largest(self, seconds: Seconds) -> list[tuple[int, int]]:
        """(step, rank) of the batches with the most padded audio, longest clip and most rows."""
        if not self.steps:
            return []
        rows, longest = (array.ravel() for array in self.shapes(seconds))
        padded = rows * longest
        found = (int(np.lexsort((padded, size))[-1]) for size in (padded, longest, rows))
        return [divmod(batch, self.world_size) for batch in dict.fromkeys(found)]

    def _all_slots(self) -> Ints:
        return np.arange(len(self.draws)) if self.slots is None else self.slots


# MERGED: What every planner is given.


@dataclass(frozen=True)
class SamplerContext:
    """One layout's turn at an epoch."""

    selection: ClipSelector
    settings: SamplerSettings
    seed: int
    epoch: int
    layout: EpochLayout
    number: int  # how many layouts came before this one in the epoch
    seen: Ints  # the draws that those served
    opening: EpochLayout  # the layout of the epoch's first step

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

    def caps(self, seconds: Seconds) -> Ints:
        """The most rows that a batch can have beside a clip of each length."""
        budget, settings = self.layout.batch_seconds, self.settings
        if budget is None:
            return np.full(len(seconds), self.rows, dtype=np.int64)
        rows = budget // (seconds + seconds * seconds / (settings.quadratic_seconds or np.inf))
        return np.array(rows.clip(1, settings.max_batch_size), dtype=np.int64)

    def words(self, count: int, purpose: str) -> UInt64s:
        return random_uint64s(count, self.seed, purpose, self.epoch, self.number)

    def order(self, count: int, purpose: str) -> Ints:
        """A permutation; the identity where the stream is not shuffled."""
        if not self.settings.shuffle:
            return np.arange(count)
        return permutation(count, self.seed, purpose, self.epoch, self.number)

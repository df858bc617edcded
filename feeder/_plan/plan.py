"""The batch of every step and rank."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._plan.selection import Draws, Integers, Seconds


class Rows(NamedTuple):
    clips: Integers
    draws: Integers
    filler: NDArray[np.bool_]


@dataclass(frozen=True)
class Plan:
    world_size: int
    line: Draws  # batch after batch; filler comes last
    filler_from: int
    edges: Integers  # batch b is line[edges[b]:edges[b + 1]]
    places: Integers  # step s holds the batches from places[s] * world_size on
    # Where filler stands among the draws, the edges cut this list of places in the line.
    slots: Integers | None = None

    @classmethod
    def of(
        cls,
        world_size: int,
        rows: Draws,
        filler: NDArray[np.bool_],
        edges: Integers,
        places: Integers,
    ) -> "Plan":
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
        return columns * self.line.clips.nbytes + self.edges.nbytes + self.places.nbytes

    def rows(self, step: int, rank: int) -> Rows:
        return self.rows_of(np.array([step]), rank)[0]

    def rows_of(self, steps: Integers, rank: int) -> tuple[Rows, Integers]:
        """The rows of several steps end to end, and how many each step has."""
        batches = self.places[steps] * self.world_size + rank
        starts = self.edges[batches]
        sizes = self.edges[batches + 1] - starts
        slots = np.arange(sizes.sum()) + (starts + sizes - sizes.cumsum()).repeat(sizes)
        slots = slots if self.slots is None else self.slots[slots]
        rows = Rows(self.line.clips[slots], self.line.numbers[slots], slots >= self.filler_from)
        return rows, sizes

    def draws_before(self, step: int) -> Integers:
        """The draws that some rank has had once `step` steps are done."""
        done = np.zeros(self.steps, dtype=bool)
        done[self.places[:step]] = True
        had: NDArray[np.bool_] = np.repeat(done, np.diff(self.edges[:: self.world_size]))
        slots = self._all_slots()[had]
        return self.line.numbers[slots[slots < self.filler_from]]

    def shapes(self, seconds: Seconds) -> tuple[Integers, Seconds]:
        """The rows and the longest clip of every batch, each as [steps, world_size]."""
        clips = self.line.clips[self._all_slots()]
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

    def _all_slots(self) -> Integers:
        return np.arange(len(self.line)) if self.slots is None else self.slots

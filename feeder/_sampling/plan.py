"""The result of sampling: the batch of every step and rank in an epoch."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Int32s, Ints, Mask
from feeder._sampling.selection import Lengths, PlannedDraws

_T = TypeVar("_T", bound=np.generic)


class PlannedRows(NamedTuple):
    """One planned batch as parallel arrays: each row's clip, draw number and filler flag."""

    clips: Ints
    draws: Ints  # the number of each row's draw, which seeds its crop and augmentation
    filler: Mask  # rows that repeat a draw only so that every rank has a batch


@dataclass(frozen=True)
class EpochPlan:
    """Says which clips are in the batch of each step and rank, for one epoch.

    Batch `b` has the rows `edges[b]:edges[b + 1]`. At step `s`, rank `r` gets the batch
    `step_order[s] * world_size + r`.
    """

    world_size: int
    draws: PlannedDraws  # the real draws in row order, and then the filler
    first_filler: int  # the index in `draws` where the filler starts
    edges: Ints
    step_order: Ints
    # Each row's index in `draws`. It is None if all filler rows come last, so row i is draw i.
    draw_indices: Int32s | None = None

    @classmethod
    def from_rows(
        cls, world_size: int, rows: PlannedDraws, filler: Mask, edges: Ints, step_order: Ints
    ) -> "EpochPlan":
        """Make a plan from the rows of all batches in order, where any row may be filler."""
        rows = PlannedDraws(rows.numbers, rows.clips)
        real = int(np.count_nonzero(~filler))
        if not filler[:real].any():
            return cls(world_size, rows, real, edges, step_order)
        draw_indices = np.empty(len(filler), np.int32)
        draw_indices[~filler] = np.arange(real, dtype=np.int32)
        draw_indices[filler] = np.arange(real, len(filler), dtype=np.int32)
        draws = PlannedDraws.join([rows[~filler], rows[filler]])
        return cls(world_size, draws, real, edges, step_order, draw_indices)

    @property
    def steps(self) -> int:
        return len(self.step_order)

    @property
    def nbytes(self) -> int:
        columns = 2 if self.draw_indices is None else 3
        return columns * self.draws.clips.nbytes + self.edges.nbytes + self.step_order.nbytes

    def rows(self, step: int, rank: int) -> PlannedRows:
        return self.rows_of_steps(np.array([step]), rank)[0]

    def rows_of_steps(self, steps: Ints, rank: int) -> tuple[PlannedRows, Ints]:
        """Return a rank's rows for several steps, concatenated, and the size of each batch."""
        rows, sizes = self._positions(steps, rank)
        indices = rows if self.draw_indices is None else self.draw_indices[rows]
        clips, numbers = self.draws.clips[indices], self.draws.numbers[indices]
        is_filler = indices >= self.first_filler
        return PlannedRows(clips.astype(np.int64), numbers.astype(np.int64), is_filler), sizes

    def draws_before(self, step: int) -> Int32s:
        """Return the numbers of the draws that the first `step` steps serve, over all ranks."""
        is_done = np.zeros(self.steps, dtype=bool)
        is_done[self.step_order[:step]] = True
        is_served: Mask = np.repeat(is_done, np.diff(self.edges[:: self.world_size]))
        indices = self.all_draw_indices()[is_served]
        return self.draws.numbers[indices[indices < self.first_filler]]

    def shapes(self, lengths: Lengths) -> tuple[Ints, Lengths]:
        """Return the size and the longest clip of every batch, each as [steps, world_size]."""
        clips = self.draws.clips[self.all_draw_indices()]
        longest = np.maximum.reduceat(lengths[clips], self.edges[:-1])
        return self._by_step(np.diff(self.edges)), self._by_step(longest)

    def largest(self, lengths: Lengths) -> list[tuple[int, int]]:
        """Find the batches with the most padded audio, the longest clip and the most rows.

        Each is returned as (step, rank), and only once.
        """
        if not self.steps:
            return []
        rows, longest = (array.ravel() for array in self.shapes(lengths))
        padded = rows * longest
        found = (int(np.lexsort((padded, size))[-1]) for size in (padded, longest, rows))
        return [divmod(batch, self.world_size) for batch in dict.fromkeys(found)]

    def with_equal_rows(self, parts: int, *, wraps: bool) -> "EpochPlan":
        """Split each batch into `parts`, and add filler until all batches of a step are equal.

        A short batch is filled with the rows that follow it in its step. At the end of the
        step it `wraps` around, or else takes the row before it, so that its rows stay neighbours.
        """
        world_size = self.world_size * parts
        ends = -(-np.diff(self.edges)[:, None] * np.arange(1, parts + 1) // parts)
        edges = np.concatenate([[0], (self.edges[:-1, None] + ends).ravel()])
        sizes, step_edges = np.diff(edges), edges[::world_size]
        widths = sizes.reshape(-1, world_size).max(axis=1).repeat(world_size)
        new_edges = np.concatenate([[0], widths.cumsum()])

        # The rows stay in order, and the filler is inserted after each short batch.
        missing = widths - sizes
        batch = np.arange(len(widths)).repeat(missing)
        end, step = edges[batch + 1], batch // world_size
        position = np.arange(len(batch)) - (missing.cumsum() - missing)[batch]
        start = step_edges[step]
        rows = start + (end + position - start) % np.diff(step_edges)[step]
        if not wraps:
            rows = np.where(rows < edges[batch], edges[batch] - 1, rows)
        indices = self.all_draw_indices()
        filler = np.insert(indices >= self.first_filler, end, True)
        indices = np.insert(indices, end, indices[rows])
        return self.from_rows(world_size, self.draws[indices], filler, new_edges, self.step_order)

    def row_beginnings(self, steps: Ints, rank: int) -> Mask | None:
        """In a packed plan, mark the draws of `rows_of_steps` that are the first of their row."""
        return None

    def all_draw_indices(self) -> Int32s:
        if self.draw_indices is None:
            return np.arange(len(self.draws), dtype=np.int32)
        return self.draw_indices

    def _positions(self, steps: Ints, rank: int) -> tuple[Ints, Ints]:
        batches = self.step_order[steps] * self.world_size + rank
        starts = self.edges[batches]
        sizes = self.edges[batches + 1] - starts
        return np.arange(sizes.sum()) + (starts + sizes - sizes.cumsum()).repeat(sizes), sizes

    def _by_step(self, values: NDArray[_T]) -> NDArray[_T]:
        """Arrange one value for each batch as [steps, world_size]."""
        return values.reshape(-1, self.world_size)[self.step_order]

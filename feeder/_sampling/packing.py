"""The sampler for `pack_length`: it puts several whole examples into each row.

Which lengths share a row is decided from the histogram of the draws' lengths. That is the same in
every epoch and under every layout, so the number of rows is too. Each epoch then shuffles the draws
among the places of their length, and the rows are batched as the "random" sampler batches clips.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from feeder._core.arrays import Ints, Mask
from feeder._sampling.plan import EpochPlan
from feeder._sampling.rng import RngPurpose, permutation
from feeder._sampling.sampler import plan_epoch
from feeder._sampling.selection import ClipSelector, Lengths, PlannedDraws
from feeder._sampling.settings import SamplerSettings
from feeder._sampling.sorting import stable_order
from feeder._wire.address import EpochLayout

_MAX_PAIRS = 4096  # to look at for one row, so that very long rows are planned quickly too


@dataclass(frozen=True)
class PackedPlan(EpochPlan):
    """An epoch's plan in which each of the base class's rows is one example of a packed row."""

    pack_length: int = field(kw_only=True)
    begins_row: Mask = field(kw_only=True)  # for each example, in the order of `edges`

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.begins_row.nbytes

    def row_beginnings(self, steps: Ints, rank: int) -> Mask:
        return self.begins_row[self._positions(steps, rank)[0]]

    def shapes(self, lengths: Lengths) -> tuple[Ints, Lengths]:
        """Return the number of packed rows and the width of every batch."""
        rows = self._by_step(np.add.reduceat(self.begins_row, self.edges[:-1], dtype=np.int64))
        return rows, np.full(rows.shape, float(self.pack_length))


def plan_packed_epoch(
    selector: ClipSelector,
    pack_length: int,
    settings: SamplerSettings,
    seed: int,
    epoch: int,
    layout: EpochLayout,
    earlier: Sequence[tuple[EpochLayout, int]] = (),
) -> PackedPlan:
    """Plan an epoch of packed rows. The selector's lengths are whole, from 1 to `pack_length`."""
    draws, row_sizes = _pack(selector, pack_length, settings.shuffle, seed, epoch)
    count = len(row_sizes)
    rows = ClipSelector(np.ones(count), np.zeros(count, np.int64), np.array([count]))
    plan = plan_epoch(rows, replace(settings, sampler="random"), seed, epoch, layout, earlier)

    # Each planned row is replaced by its examples.
    indices = plan.all_draw_indices()
    chosen = plan.draws.clips[indices]
    sizes = row_sizes[chosen]
    edges = np.concatenate([[0], sizes.cumsum()])
    examples = ((row_sizes.cumsum() - row_sizes)[chosen] - edges[:-1]).repeat(sizes)
    examples += np.arange(len(examples))
    begins_row = np.zeros(len(examples), bool)
    begins_row[edges[:-1]] = True
    filler = (indices >= plan.first_filler).repeat(sizes)
    expanded = EpochPlan.from_rows(
        plan.world_size, draws[examples], filler, edges[plan.edges], plan.step_order
    )
    return PackedPlan(**vars(expanded), pack_length=pack_length, begins_row=begins_row)


def pack_in_order(lengths: Ints, pack_length: int) -> Mask:
    """Mark the first example of each row, if a row takes the next examples that fit."""
    ends = lengths.cumsum()
    next_rows = ends.searchsorted(ends - lengths + pack_length, "right")
    begins_row, start = np.zeros(len(lengths), bool), 0
    while start < len(lengths):
        begins_row[start] = True
        start = max(next_rows.item(start), start + 1)
    return begins_row


def _pack(
    selector: ClipSelector, pack_length: int, shuffle: bool, seed: int, epoch: int
) -> tuple[PlannedDraws, Ints]:
    """Return the epoch's draws, row after row, and the number of draws in each row."""
    drawn = selector.draw(seed, epoch, np.inf)
    drawn = drawn if shuffle else drawn.in_corpus_order()
    draws, lengths = PlannedDraws(drawn.numbers, drawn.clips), drawn.max_lengths.astype(np.int32)
    del drawn
    if not shuffle:
        starts = np.flatnonzero(pack_in_order(lengths.astype(np.int64), pack_length))
        return draws, np.diff(starts, append=len(draws))

    rows, copies = zip(*_row_patterns(np.bincount(lengths), pack_length), strict=True)
    places = np.concatenate(
        [np.tile(np.int32(row), n) for row, n in zip(rows, copies, strict=True)]
    )
    shuffled = permutation(len(draws), seed, RngPurpose.PACKING, epoch).astype(np.int32)
    order = np.empty(len(draws), np.int32)
    order[stable_order(places)] = shuffled[stable_order(lengths[shuffled])]
    return draws[order], np.repeat([len(row) for row in rows], copies)


def _row_patterns(counts: Ints, pack_length: int) -> Iterator[tuple[list[int], int]]:
    """Use up a histogram of lengths. Yield the lengths in a row, and the number of such rows.

    This is first-fit decreasing with one change: a row that two more examples can fill exactly
    takes those two. It is made as often as the histogram allows, so the time depends on the number
    of different lengths, and hardly on the number of examples.
    """
    left: list[int] = np.flatnonzero(counts).tolist()  # the lengths whose count is not 0

    def take(length: int, count: int) -> None:
        counts[length] -= count
        if not counts[length]:
            del left[bisect_left(left, length)]

    while left:
        row: list[int] = []
        room = pack_length
        while left and left[0] <= room:
            length = left[bisect_right(left, room) - 1]
            if row and length < room:
                length = _longer_of_pair(counts, room, max(left[0], room - length)) or length
            take(length, 1)
            row.append(length)
            room -= length
        uses = Counter(row)
        if more := min(counts.item(length) // count for length, count in uses.items()):
            for length, count in uses.items():
                take(length, more * count)
        yield row, 1 + more


def _longer_of_pair(counts: Ints, total: int, shortest: int) -> int | None:
    """Find the most common two lengths that add up to `total`, and return the longer one."""
    half = total // 2
    shortest = max(shortest, half - _MAX_PAIRS)
    if shortest > half:
        return None
    pairs = np.minimum(
        counts[shortest : half + 1], counts[total - half : total - shortest + 1][::-1]
    )
    if total == 2 * half:
        pairs[-1] //= 2
    best = int(pairs.argmax())
    return total - shortest - best if pairs[best] else None

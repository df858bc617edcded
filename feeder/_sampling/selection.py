"""Chooses which clips an epoch draws, and how often.

A group (a corpus, a speaker, or everything) of `n` clips gives `d` draws. Its clips are sorted from
long to short, and draw `j` takes the clip at `(j * n + offset) // d`. With `d = n` each clip comes
once, and with `d = 3n` three times. The offset changes from epoch to epoch, so that with any other
`d` all clips are still used equally often over time.

Whatever the offset, draw `j` is never longer than the clip at `j * n // d`. Batches are cut by that
upper bound, which keeps the number of steps the same in every epoch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Int32s, Ints, Mask
from feeder._sampling.rng import RngPurpose, random_uint64s, top_bits
from feeder._sampling.sorting import longest_first, occurrences, stable_order

Lengths = NDArray[np.float64]  # in seconds, or in positions of the stream's `budget_field`
_D = TypeVar("_D", bound="PlannedDraws")

# Draws are computed in blocks of this many, so that the temporary arrays stay small.
_BLOCK_DRAWS = 2**16


@dataclass(frozen=True)
class PlannedDraws:
    """A sequence of sampled clips, as parallel arrays. Each draw is one use of a clip."""

    numbers: Int32s  # identifies each draw within its epoch, under any layout
    clips: Int32s

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self: _D, index: NDArray[np.integer] | Mask | slice) -> _D:
        return type(self)(*(column[index] for column in vars(self).values()))

    @classmethod
    def join(cls: type[_D], parts: Sequence[_D]) -> _D:
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))


@dataclass(frozen=True)
class Draws(PlannedDraws):
    """Draws with the lengths that a sampler needs. A finished plan does not keep those."""

    max_lengths: Lengths  # an upper bound on the clip's length, which is the same in every epoch

    def in_corpus_order(self) -> "Draws":
        """Put every clip's first draw in corpus order, then every clip's second, and so on."""
        clip_count = int(self.clips.max(initial=0)) + 1
        return self[stable_order(occurrences(self.clips) * clip_count + self.clips)]


class ClipSelector:
    """Draws the clips of each epoch, with a fixed number of draws from each group of clips.

    `groups` gives each clip's group, numbered from 0 with no empty group. `draw_counts` has one
    value for each group. `keys` gives each clip's value for samplers that sort or alternate clips,
    and defaults to `groups`. `buckets` gives each clip's bucket. A group must lie within one
    bucket, so that each bucket has the same number of draws in every epoch.
    """

    def __init__(
        self,
        lengths: Lengths,
        groups: Ints,
        draw_counts: Ints,
        keys: Ints | None = None,
        buckets: Ints | None = None,
    ) -> None:
        self.lengths = lengths
        self.keys: NDArray[np.integer] = (
            groups.astype(np.min_scalar_type(len(draw_counts))) if keys is None else keys
        )
        self._buckets = None if buckets is None else buckets.astype(np.int16)
        self._draw_counts = draw_counts
        self._group_sizes = np.bincount(groups)
        self._group_starts = np.cumsum(self._group_sizes) - self._group_sizes
        by_length = longest_first(lengths).astype(np.int32)
        has_groups = len(draw_counts) > 1
        self._sorted_clips = by_length[stable_order(groups[by_length])] if has_groups else by_length

    def __len__(self) -> int:
        """Return the number of draws in an epoch."""
        return int(self._draw_counts.sum())

    def by_bucket(self, draws: Draws) -> list[tuple[Draws, int]]:
        """For each bucket that has clips, return its draws in order and its number of clips."""
        if self._buckets is None:
            return [(draws, len(self.lengths))]
        buckets, sizes = self._buckets[draws.clips], np.bincount(self._buckets).tolist()
        return [(draws[buckets == bucket], size) for bucket, size in enumerate(sizes) if size]

    def draw(self, seed: int, epoch: int, longest: float) -> Draws:
        """Return an epoch's draws, without those that can only be a clip over `longest`."""
        sizes, counts, starts = self._group_sizes, self._draw_counts, self._group_starts
        first_offsets = top_bits(random_uint64s(len(sizes), seed, RngPurpose.DRAW_OFFSET), 63)
        offsets = (first_offsets % sizes + epoch % sizes * (counts % sizes)) % sizes
        is_too_long = (self.lengths > longest)[self._sorted_clips]
        first_that_fits = np.add.reduceat(is_too_long, starts, dtype=int)

        total, kept, ends = len(self), 0, np.cumsum(counts)
        draws = Draws(np.empty(total, np.int32), np.empty(total, np.int32), np.empty(total))
        for first in range(0, total, _BLOCK_DRAWS):
            numbers = np.arange(first, min(first + _BLOCK_DRAWS, total))
            group = ends.searchsorted(numbers, "right")
            size, count, lowest = sizes[group], counts[group], first_that_fits[group]
            base = (numbers - ends[group] + count) * size  # j * n
            keep = base + size > lowest * count
            drawn, bounds = (
                self._sorted_clips[(starts[group] + np.maximum(position // count, lowest))[keep]]
                for position in (base + offsets[group], base)
            )
            block = slice(kept, kept + len(drawn))
            draws.numbers[block], draws.clips[block] = numbers[keep], drawn
            draws.max_lengths[block], kept = self.lengths[bounds], block.stop
        return draws[:kept]


def divide_draws(total: int, weights: NDArray[np.float64]) -> Ints:
    """Divide `total` draws among groups in proportion to `weights`, with at least one for each."""
    ends: Ints = np.rint(np.cumsum(weights) / weights.sum() * total).astype(np.int64)
    return np.diff(ends, prepend=0).clip(min=1)

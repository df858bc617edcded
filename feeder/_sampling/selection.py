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

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints, Mask
from feeder._sampling.rng import RngPurpose, random_uint64s, top_bits

Seconds = NDArray[np.float64]


@dataclass(frozen=True)
class Draws:
    """A sequence of sampled clips, as parallel arrays. Each draw is one use of a clip."""

    numbers: Ints  # identifies each draw within its epoch, under any layout
    clips: Ints
    max_seconds: Seconds  # an upper bound on the clip's length, which is the same in every epoch

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: NDArray[np.integer] | Mask | slice) -> "Draws":
        return Draws(self.numbers[index], self.clips[index], self.max_seconds[index])

    @staticmethod
    def join(parts: Sequence["Draws"]) -> "Draws":
        if len(parts) == 1:
            return parts[0]
        return Draws(
            np.concatenate([part.numbers for part in parts]),
            np.concatenate([part.clips for part in parts]),
            np.concatenate([part.max_seconds for part in parts]),
        )

    def in_corpus_order(self) -> "Draws":
        """Put every clip's first draw in corpus order, then every clip's second, and so on."""
        return self[np.lexsort((self.clips, occurrences(self.clips)))]


class ClipSelector:
    """Draws the clips of each epoch, with a fixed number of draws from each group of clips.

    `groups` gives each clip's group, numbered from 0 with no empty group. `draw_counts` has one
    value for each group. `keys` gives each clip's value for samplers that sort or alternate clips,
    and defaults to `groups`. `buckets` gives each clip's bucket. A group must lie within one
    bucket, so that each bucket has the same number of draws in every epoch.
    """

    def __init__(
        self,
        seconds: Seconds,
        groups: Ints,
        draw_counts: Ints,
        keys: Ints | None = None,
        buckets: Ints | None = None,
    ) -> None:
        self.seconds = seconds
        self.keys = groups if keys is None else keys
        self._buckets = buckets
        self._draw_counts = draw_counts
        self._group_sizes = np.bincount(groups)
        self._group_starts = np.cumsum(self._group_sizes) - self._group_sizes
        self._sorted_clips: Ints = np.lexsort((-seconds, groups))

    def __len__(self) -> int:
        """Return the number of draws in an epoch."""
        return int(self._draw_counts.sum())

    def by_bucket(self, draws: Draws) -> list[tuple[Draws, int]]:
        """For each bucket that has clips, return its draws in order and its number of clips."""
        if self._buckets is None:
            return [(draws, len(self.seconds))]
        buckets, sizes = self._buckets[draws.clips], np.bincount(self._buckets).tolist()
        return [(draws[buckets == bucket], size) for bucket, size in enumerate(sizes) if size]

    def draw(self, seed: int, epoch: int, max_seconds: float) -> Draws:
        """Return an epoch's draws, without those that can only be a clip over `max_seconds`."""
        sizes, counts, starts = self._group_sizes, self._draw_counts, self._group_starts
        first_offsets = top_bits(random_uint64s(len(sizes), seed, RngPurpose.DRAW_OFFSET), 63)
        offsets = (first_offsets % sizes + epoch % sizes * (counts % sizes)) % sizes
        is_too_long = self.seconds[self._sorted_clips] > max_seconds
        first_that_fits = np.add.reduceat(is_too_long, starts, dtype=int)

        group = np.repeat(np.arange(len(sizes)), counts)
        numbers = np.arange(len(group))
        base = (numbers - (np.cumsum(counts) - counts)[group]) * sizes[group]  # j * n
        keep = (base + sizes[group] - 1) // counts[group] >= first_that_fits[group]
        group, base = group[keep], base[keep]

        def clips_at(offset: Ints | int) -> Ints:
            position: Ints = np.maximum((base + offset) // counts[group], first_that_fits[group])
            return self._sorted_clips.take(starts[group] + position)

        return Draws(numbers[keep], clips_at(offsets[group]), self.seconds[clips_at(0)])


def occurrences(values: Ints) -> Ints:
    """For each entry, count how often its value has come before: [7, 3, 7] gives [0, 0, 1]."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(values)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


def divide_draws(total: int, weights: NDArray[np.float64]) -> Ints:
    """Divide `total` draws among groups in proportion to `weights`, with at least one for each."""
    ends: Ints = np.rint(np.cumsum(weights) / weights.sum() * total).astype(np.int64)
    return np.diff(ends, prepend=0).clip(min=1)

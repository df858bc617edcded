"""Which clips an epoch draws, and how often.

A group (a corpus, a speaker, or everything) of `n` clips gives `d` draws. Its clips are laid out
longest first, and draw `j` takes the one at `(j * n + offset) // d`. With `d = n` that is each clip
once, with `d = 3n` each clip three times, and otherwise the offset rotates from epoch to epoch, so
that every clip gets its turn. Draw `j` is never longer than the clip at `j * n // d`, whatever the
offset: batches are cut by that bound, which keeps the step count the same in every epoch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._sampling.rng import Purpose, random_uint64s

Seconds = NDArray[np.float64]


@dataclass(frozen=True)
class Draws:
    numbers: Ints  # name a draw within its epoch, under any layout
    clips: Ints
    bounds: Seconds  # at least the clip's length, and the same in every epoch

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: NDArray[np.integer] | NDArray[np.bool_] | slice) -> "Draws":
        return Draws(self.numbers[which], self.clips[which], self.bounds[which])

    @staticmethod
    def join(parts: Sequence["Draws"]) -> "Draws":
        if len(parts) == 1:
            return parts[0]
        return Draws(
            np.concatenate([part.numbers for part in parts]),
            np.concatenate([part.clips for part in parts]),
            np.concatenate([part.bounds for part in parts]),
        )

    def in_corpus_order(self) -> "Draws":
        """Every clip's first draw, then every clip's second, and so on."""
        return self[np.lexsort((self.clips, occurrences(self.clips)))]


def occurrences(values: Ints) -> Ints:
    """For each entry, how often its value has come before."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(values)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


def share_out(total: int, weights: NDArray[np.float64]) -> Ints:
    """Split `total` draws among groups in proportion to `weights`, at least one for each."""
    ends: Ints = np.rint(np.cumsum(weights) / weights.sum() * total).astype(np.int64)
    return np.diff(ends, prepend=0).clip(min=1)


class ClipSelector:
    """Clips in groups numbered from 0 (none empty), and how many draws each group gives.

    `keys` is what a sampler sorts the clips by, or takes turns among; by default their groups.
    No group may lie in two `buckets`, so that a bucket has as many draws in every epoch.
    """

    def __init__(
        self,
        seconds: Seconds,
        groups: Ints,
        draws: Ints,
        keys: Ints | None = None,
        buckets: Ints | None = None,
    ) -> None:
        self.seconds = seconds
        self.keys = groups if keys is None else keys
        self._buckets = buckets
        self._draws = draws
        self._sizes = np.bincount(groups)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._clips: Ints = np.lexsort((-seconds, groups))

    def __len__(self) -> int:
        return int(self._draws.sum())

    def by_bucket(self, draws: Draws) -> list[tuple[Draws, int]]:
        """For each bucket that has clips: its part of `draws`, in order, and how many it has."""
        if self._buckets is None:
            return [(draws, len(self.seconds))]
        buckets, sizes = self._buckets[draws.clips], np.bincount(self._buckets).tolist()
        return [(draws[buckets == bucket], size) for bucket, size in enumerate(sizes) if size]

    def draw(self, seed: int, epoch: int, max_seconds: float) -> Draws:
        """The epoch's draws, less those that can only be a clip longer than `max_seconds`."""
        sizes, draws = self._sizes, self._draws
        phases = (random_uint64s(len(sizes), seed, Purpose.DRAW_OFFSET) >> np.uint64(1)).astype(
            np.int64
        )
        offsets = (phases % sizes + epoch % sizes * (draws % sizes)) % sizes
        too_long = np.add.reduceat(self.seconds[self._clips] > max_seconds, self._starts, dtype=int)

        group = np.repeat(np.arange(len(sizes)), draws)
        numbers = np.arange(len(group))
        base = (numbers - (np.cumsum(draws) - draws)[group]) * sizes[group]
        kept = (base + sizes[group] - 1) // draws[group] >= too_long[group]
        group, base = group[kept], base[kept]

        def clips_at(offset: Ints | int) -> Ints:
            place: Ints = np.maximum((base + offset) // draws[group], too_long[group])
            return self._clips.take(self._starts[group] + place)

        return Draws(numbers[kept], clips_at(offsets[group]), self.seconds[clips_at(0)])

"""The input of every sampler."""

from dataclasses import dataclass

import numpy as np

from feeder._core.arrays import Int32s, Ints
from feeder._sampling.rng import permutation, random_uint64s, top_bits
from feeder._sampling.selection import ClipSelector, Draws, Lengths
from feeder._sampling.settings import SamplerSettings
from feeder._wire.address import EpochLayout


@dataclass(frozen=True)
class SamplerContext:
    """Everything that a sampler needs to plan one epoch: clips, settings, seed and batch budget.

    If a run resumes in mid-epoch with another layout (world size or batch budget), the sampler
    gets a new context and plans only the draws that are not in `served`.
    """

    selector: ClipSelector
    settings: SamplerSettings
    seed: int
    epoch: int
    layout: EpochLayout
    layout_index: int  # how many layouts this epoch had before
    served: Int32s  # the numbers of the draws that those layouts served
    first_layout: EpochLayout  # the layout of the epoch's first step
    # Above 1, each batch is a whole step that will be split among so many ranks.
    ranks_per_batch: int = 1

    @property
    def batch_multiple(self) -> int:
        """The number of batches in the epoch, over all ranks, must be a multiple of this."""
        return self.layout.world_size * self.settings.step_multiple

    @property
    def batch_size(self) -> int:
        return self.settings.batch_size(self.layout)

    @property
    def sums_lengths(self) -> bool:
        """Whether the budget limits the sum of a batch's lengths, and not rows x longest."""
        return self.layout.budget is not None and not self.settings.count_padding

    def draws(self) -> Draws:
        """Return the draws of the whole epoch, including those already served."""
        return self.selector.draw(self.seed, self.epoch, self.layout.budget or np.inf)

    def without_served(self, draws: Draws) -> Draws:
        if not len(self.served):
            return draws
        is_left = np.ones(max(len(self.selector), int(self.served.max()) + 1), dtype=bool)
        is_left[self.served] = False
        return draws[is_left[draws.numbers]]

    def costs(self, lengths: Lengths) -> Lengths:
        """For each clip length, return how much of the budget a row of that length takes."""
        return lengths + lengths * lengths / (self.settings.quadratic_seconds or np.inf)

    def max_rows(self, lengths: Lengths) -> Ints:
        """For each clip length, return the size of the largest batch that may hold such a clip."""
        budget, settings = self.layout.budget, self.settings
        if budget is None:
            return np.full(len(lengths), self.batch_size, dtype=np.int64)
        rows = (budget // self.costs(lengths)).clip(1, settings.max_batch_size).astype(np.int64)
        rows *= self.ranks_per_batch
        return rows

    def random_keys(self, count: int, purpose: str) -> Ints:
        """Return random 32-bit sort keys, as int64 so that the upper half can hold another key."""
        values = random_uint64s(count, self.seed, purpose, self.epoch, self.layout_index)
        return top_bits(values, 32)

    def permutation(self, count: int, purpose: str) -> Ints:
        """Return a random permutation, or the identity if the stream is not shuffled."""
        if not self.settings.shuffle:
            return np.arange(count)
        return permutation(count, self.seed, purpose, self.epoch, self.layout_index)

"""The sampler for the `utterances` setting: batches of N speakers with M clips each."""

import numpy as np

from feeder._core.arrays import Ints, UInt64s
from feeder._sampling.plan import EpochPlan
from feeder._sampling.rng import RngPurpose, keyed_uint64s, top_bits
from feeder._sampling.selection import PlannedDraws
from feeder._sampling.sorting import stable_order


class UtteranceSampler:
    """Picks `count` different random clips for each speaker in a batch of speakers.

    `speakers` gives each clip's speaker, numbered from 0. Every speaker must have enough clips.
    """

    def __init__(self, speakers: Ints, count: int) -> None:
        self.count = count
        self._clip_counts = np.bincount(speakers)
        self._starts = np.cumsum(self._clip_counts) - self._clip_counts
        self._clips_by_speaker = stable_order(speakers).astype(np.int32)

    def expand(self, plan: EpochPlan, seed: int, epoch: int) -> EpochPlan:
        """Turn a plan whose rows are speakers into a plan with `count` clips for each of them."""
        count, speakers = self.count, plan.draws.clips
        numbers = plan.draws.numbers[:, None] * count + np.arange(count)
        for_choice = keyed_uint64s(numbers, seed, epoch, RngPurpose.UTTERANCE_CHOICE)
        for_order = keyed_uint64s(numbers, seed, epoch, RngPurpose.UTTERANCE_ORDER)
        picks = _sample_without_replacement(self._clip_counts[speakers], for_choice)
        picks = np.take_along_axis(picks, np.argsort(for_order, kind="stable"), axis=1)
        clips = self._clips_by_speaker[self._starts[speakers, None] + picks].ravel()
        draws = PlannedDraws(numbers.ravel().astype(np.int32), clips)
        first_filler, edges = plan.first_filler * count, plan.edges * count
        indices = plan.draw_indices
        if indices is not None:
            indices = (indices[:, None] * count + np.arange(count)).ravel()
        return EpochPlan(plan.world_size, draws, first_filler, edges, plan.step_order, indices)


def _sample_without_replacement(sizes: Ints, random: UInt64s) -> Ints:
    """Turn row i of `random` into different numbers below `sizes[i]`, by Floyd's algorithm."""
    picks = top_bits(random, 63)
    count = picks.shape[1]
    for column in range(count):
        top = sizes - count + column
        pick = picks[:, column] % (top + 1)
        is_taken = (picks[:, :column] == pick[:, None]).any(axis=1)
        picks[:, column] = np.where(is_taken, top, pick)
    return picks

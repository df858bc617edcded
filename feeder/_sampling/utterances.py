"""Speakers x utterances: from a plan of visits to speakers, to a plan of their clips."""

import numpy as np

from feeder._core.arrays import Ints, UInt64s
from feeder._sampling.plan import EpochPlan
from feeder._sampling.rng import Purpose, keyed_uint64s
from feeder._sampling.selection import Draws, Seconds


class UtteranceSampler:
    """`speakers` numbers each clip's from 0. Every speaker has at least `count` clips."""

    def __init__(self, seconds: Seconds, speakers: Ints, count: int) -> None:
        self.count = count
        self._seconds = seconds
        self._sizes = np.bincount(speakers)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._clips = np.argsort(speakers, kind="stable")

    def fill(self, visits: EpochPlan, seed: int, epoch: int) -> EpochPlan:
        """Turn each row of `visits`, whose clips stand for speakers, into `count` rows."""
        count, speakers = self.count, visits.draws.clips
        numbers = visits.draws.numbers[:, None] * count + np.arange(count)
        picks = _distinct(
            self._sizes[speakers], keyed_uint64s(numbers, seed, epoch, Purpose.UTTERANCE_CHOICE)
        )
        order = np.argsort(
            keyed_uint64s(numbers, seed, epoch, Purpose.UTTERANCE_ORDER), kind="stable"
        )
        picks = np.take_along_axis(picks, order, axis=1)
        clips = self._clips[self._starts[speakers, None] + picks].ravel()
        line = Draws(numbers.ravel(), clips, self._seconds[clips])
        filler_from, edges = visits.filler_from * count, visits.edges * count
        return EpochPlan(visits.world_size, line, filler_from, edges, visits.places)


def _distinct(sizes: Ints, words: UInt64s) -> Ints:
    """For each row of `words`, as many different numbers below its size (Floyd's sampling)."""
    picks = (words >> np.uint64(1)).astype(np.int64)
    count = picks.shape[1]
    for column in range(count):
        top = sizes - count + column
        pick = picks[:, column] % (top + 1)
        taken = (picks[:, :column] == pick[:, None]).any(axis=1)
        picks[:, column] = np.where(taken, top, pick)
    return picks

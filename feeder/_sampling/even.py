"""Batches in which the groups (languages or speakers) take turns, a clip each.

The line goes round and round the groups, so any stretch of it is even. The order of the round is
drawn anew wherever a round and a batch end together.
"""

import numpy as np

from feeder._core.arrays import Ints
from feeder._sampling.batching import OrderedDraws, cut_greedily, deal, full_batches, spread
from feeder._sampling.plan import EpochPlan, SamplerContext
from feeder._sampling.rng import Purpose, keyed_uint64s
from feeder._sampling.selection import Draws, occurrences


def plan_evenly(context: SamplerContext) -> EpochPlan:
    draws = context.unseen(_in_shuffled_passes(context, context.draws()))
    caps = context.caps(draws.bounds)
    ends = cut_greedily(caps)
    if context.settings.drop_last:
        ends = full_batches(ends, caps, context.multiple)
    if len(draws):
        caps = caps[: ends[-1]]
        draws = _in_rounds(context, draws, spread(ends, caps, context.multiple), len(caps))
    return deal(context, [OrderedDraws(draws, caps, ends)], shuffles_steps=False)


def _in_shuffled_passes(context: SamplerContext, draws: Draws) -> Draws:
    """No clip comes again before the others of its group have come, under any layout."""
    rng = keyed_uint64s(
        draws.numbers, context.seed, context.epoch, Purpose.EVEN_PASSES
    ) >> np.uint64(32)
    keys = occurrences(draws.clips) << 32 | rng.astype(np.int64)
    return draws[np.argsort(keys, kind="stable")]


def _in_rounds(context: SamplerContext, draws: Draws, ends: Ints, kept: int) -> Draws:
    groups = context.selection.keys[draws.clips]
    left = np.bincount(groups)
    width = np.count_nonzero(left)
    rounds = occurrences(groups)
    orders = np.searchsorted(ends[ends % width == 0] // width, rounds, side="right")
    rng = keyed_uint64s(
        orders * len(left) + groups,
        context.seed,
        context.epoch,
        Purpose.EVEN_ROUND.format(number=context.number),
    )
    # After a change of layout some groups are a clip behind. They go first, so none falls further.
    line = np.lexsort((rng, 2 * rounds + (left[groups] < left.max())))[:kept]

    # Inside a batch, each round has an order of its own.
    slots = np.arange(kept)
    starts = np.concatenate([[0], ends])[np.searchsorted(ends, slots, side="right")]
    keys = (slots - (slots - starts) % width) << 32
    keys |= (context.words(kept, Purpose.EVEN_ROWS) >> np.uint64(32)).astype(np.int64)
    return draws[line[np.argsort(keys, kind="stable")]]

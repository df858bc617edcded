"""The "even" sampler: every batch has nearly the same number of clips from each group.

The groups are languages or speakers. Draws are taken round-robin, one from each group in a *round*,
so any run of consecutive draws is balanced. The order of the groups is shuffled again wherever a
round and a batch end together.
"""

import numpy as np

from feeder._core.arrays import Ints
from feeder._sampling.batching import (
    BatchedDraws,
    assign_to_ranks,
    cut_greedily,
    full_batches,
    rebalance,
)
from feeder._sampling.context import SamplerContext
from feeder._sampling.plan import EpochPlan
from feeder._sampling.rng import RngPurpose, keyed_uint64s, top_bits
from feeder._sampling.selection import Draws, occurrences


def plan_even(context: SamplerContext) -> EpochPlan:
    draws = context.without_served(_in_shuffled_passes(context, context.draws()))
    max_rows = context.max_rows(draws.max_seconds)
    ends = cut_greedily(max_rows)
    if context.settings.drop_last:
        ends = full_batches(ends, max_rows, context.batch_multiple)
    if len(draws):
        max_rows = max_rows[: ends[-1]]
        final_ends = rebalance(ends, max_rows, context.batch_multiple)
        draws = _round_robin(context, draws, final_ends, len(max_rows))
    return assign_to_ranks(context, [BatchedDraws(draws, max_rows, ends)], shuffle_steps=False)


def _in_shuffled_passes(context: SamplerContext, draws: Draws) -> Draws:
    """Shuffle so that no clip repeats before the rest of its group has come, under any layout."""
    random = keyed_uint64s(draws.numbers, context.seed, context.epoch, RngPurpose.EVEN_PASSES)
    keys = occurrences(draws.clips) << 32 | top_bits(random, 32)
    return draws[np.argsort(keys, kind="stable")]


def _round_robin(context: SamplerContext, draws: Draws, ends: Ints, count: int) -> Draws:
    """Return `count` of the draws in round-robin order, for batches that end at `ends`."""
    groups = context.selector.keys[draws.clips]
    remaining = np.bincount(groups)
    round_size = np.count_nonzero(remaining)
    rounds = occurrences(groups)
    shuffles = np.searchsorted(ends[ends % round_size == 0] // round_size, rounds, side="right")
    purpose = RngPurpose.EVEN_ROUND.format(number=context.layout_index)
    random = keyed_uint64s(shuffles * len(remaining) + groups, context.seed, context.epoch, purpose)
    # After a change of layout, some groups are one clip behind. They go first, so that none of
    # them falls further behind.
    order = np.lexsort((random, 2 * rounds + (remaining[groups] < remaining.max())))[:count]

    # Inside a batch, the rows of each round are shuffled again.
    positions = np.arange(count)
    batch_starts = np.concatenate([[0], ends])[np.searchsorted(ends, positions, side="right")]
    round_starts = positions - (positions - batch_starts) % round_size
    keys = round_starts << 32 | context.random_keys(count, RngPurpose.EVEN_ROWS)
    return draws[order[np.argsort(keys, kind="stable")]]

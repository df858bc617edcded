"""The "even" sampler: every batch has nearly the same number of clips from each group.

The groups are languages or speakers. Draws are taken round-robin, one from each group in a *round*,
so any run of consecutive draws is balanced. The order of the groups is shuffled again wherever a
round and a batch end together.
"""

import numpy as np

from feeder._core.arrays import Int32s, Ints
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
from feeder._sampling.selection import Draws
from feeder._sampling.sorting import occurrences, stable_order


def plan_even(context: SamplerContext) -> EpochPlan:
    draws = context.without_served(_in_shuffled_passes(context, context.draws()))
    max_rows = context.max_rows(draws.max_lengths)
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
    return draws[stable_order(keys)]


def _round_robin(context: SamplerContext, draws: Draws, ends: Ints, count: int) -> Draws:
    """Return `count` of the draws in round-robin order, for batches that end at `ends`."""
    groups = context.selector.keys[draws.clips].astype(np.int32)
    round_size = int(np.count_nonzero(np.bincount(groups)))
    order = _order_in_rounds(context, groups, ends[ends % round_size == 0] // round_size)[:count]

    # Inside a batch, the rows of each round are shuffled again.
    batch_starts = np.concatenate([[0], ends])
    keys = np.arange(count)
    keys -= (keys - batch_starts[np.searchsorted(ends, keys, side="right")]) % round_size
    keys <<= 32
    keys |= context.random_keys(count, RngPurpose.EVEN_ROWS)
    return draws[order[stable_order(keys)]]


def _order_in_rounds(context: SamplerContext, groups: Int32s, shuffled_at: Ints) -> Int32s:
    """Order draws of these `groups` in rounds. The groups are shuffled at the given rounds."""
    remaining, rounds = np.bincount(groups), occurrences(groups).astype(np.int32)
    keys = np.searchsorted(shuffled_at, rounds, side="right") * len(remaining) + groups
    purpose = RngPurpose.EVEN_ROUND.format(number=context.layout_index)
    random = keyed_uint64s(keys, context.seed, context.epoch, purpose)
    del keys
    order = stable_order(random).astype(np.int32)
    # After a change of layout, some groups are one clip behind. They go first, so that none of
    # them falls further behind.
    return order[stable_order((2 * rounds + (remaining < remaining.max())[groups])[order])]

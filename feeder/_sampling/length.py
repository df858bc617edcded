"""The default sampler, "length": it batches clips of similar length, to keep padding low.

Draws are sorted from long to short and divided into narrow *length classes*. They are shuffled only
inside their class. Batch sizes follow from the longest draw of each class, so the shuffle does not
change the number of steps.
"""

import numpy as np

from feeder._core.arrays import Ints
from feeder._sampling.batching import (
    BATCHES_PER_CLASS,
    CLASS_WIDTH,
    BatchedDraws,
    cut_greedily,
    plan_buckets,
)
from feeder._sampling.context import SamplerContext
from feeder._sampling.plan import EpochPlan
from feeder._sampling.rng import RngPurpose
from feeder._sampling.selection import Draws, Seconds, occurrences
from feeder._sampling.simple import plan_random
from feeder._sampling.summed import batch_by_sum, batch_in_corpus_order


def plan_by_length(context: SamplerContext) -> EpochPlan:
    if context.settings.shuffle:
        return plan_buckets(context, _batch_by_length, shuffle_steps=True)
    if context.sums_lengths:
        return plan_buckets(context, batch_in_corpus_order, shuffle_steps=False)
    return plan_random(context)  # without `shuffle`, it keeps the corpus order


def _batch_by_length(context: SamplerContext, draws: Draws, clip_count: int) -> BatchedDraws:
    make_batches = batch_by_sum if context.sums_lengths else _batch_in_classes
    whole_epoch = make_batches(context, draws, clip_count)
    if not len(context.served):
        return whole_epoch
    # The rest of an epoch must not take more steps than a whole one, which `len(loader)` reports.
    rest = context.without_served(draws)
    return make_batches(context, rest, clip_count, max_batches=len(whole_epoch.ends))


def _batch_in_classes(
    context: SamplerContext, draws: Draws, clip_count: int, max_batches: float = np.inf
) -> BatchedDraws:
    draws = draws[np.argsort(-draws.max_seconds, kind="stable")]
    own_max_rows = context.max_rows(draws.max_seconds)
    repeats = max(1, len(draws) // clip_count)
    class_starts = _class_starts(draws.max_seconds, own_max_rows, repeats)
    max_rows = own_max_rows[class_starts]
    ends = cut_greedily(max_rows)
    needs_filler = len(draws) < len(ends) + -len(ends) % context.batch_multiple
    if needs_filler or len(ends) > max_batches:
        # Classes of draws with equal `max_rows` waste no room, so they give the fewest batches.
        class_starts = np.searchsorted(own_max_rows, own_max_rows)
        max_rows, ends = own_max_rows, cut_greedily(own_max_rows)

    keys = context.random_keys(len(draws), RngPurpose.LENGTH_CLASS_ORDER)
    # If a clip has n draws, the k-th goes into the k-th of n parts of its class. This keeps
    # copies of one clip out of the same batch.
    if (copies := np.bincount(draws.clips)).max(initial=0) > 1:
        keys = ((occurrences(draws.clips) << 32) + keys) // copies[draws.clips]
    order = np.argsort(class_starts << 32 | keys, kind="stable")
    return BatchedDraws(draws[order], max_rows, ends)


def _class_starts(descending: Seconds, max_rows: Ints, repeats: int) -> Ints:
    """For each draw, return the position of the first, and so the longest, draw of its class."""
    ascending = -descending
    class_starts = np.empty(len(descending), dtype=np.int64)
    start = 0
    while start < len(descending):
        narrow_end = int(np.searchsorted(ascending, ascending[start] / CLASS_WIDTH, side="right"))
        end = max(narrow_end, start + BATCHES_PER_CLASS * int(max_rows[start]) * repeats)
        class_starts[start:end] = start
        start = end
    return class_starts

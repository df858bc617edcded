"""The default sampler, "length": it batches clips of similar length, to keep padding low.

Draws are sorted from long to short and divided into narrow *length classes*. They are shuffled only
inside their class. Batch sizes follow from the longest draw of each class, so the shuffle does not
change the number of steps.
"""

import numpy as np

from feeder._core.arrays import Int32s, Ints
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
from feeder._sampling.selection import Draws, Lengths
from feeder._sampling.simple import plan_random
from feeder._sampling.sorting import longest_first, occurrences, stable_order
from feeder._sampling.summed import batch_by_sum, batch_in_corpus_order


def plan_by_length(context: SamplerContext) -> EpochPlan:
    if context.settings.shuffle:
        return plan_buckets(context, _batch_by_length, shuffle_steps=True)
    if context.sums_lengths:
        return plan_buckets(context, batch_in_corpus_order, shuffle_steps=False)
    return plan_random(context)  # without `shuffle`, it keeps the corpus order


def _batch_by_length(context: SamplerContext, draws: Draws, clip_count: int) -> BatchedDraws:
    make_batches = batch_by_sum if context.sums_lengths else _batch_in_classes
    if not len(context.served):
        return make_batches(context, draws, clip_count)
    # The rest of an epoch must not take more steps than a whole one, which `len(loader)` reports.
    max_batches = len(make_batches(context, draws, clip_count).ends)
    return make_batches(context, context.without_served(draws), clip_count, max_batches)


def _batch_in_classes(
    context: SamplerContext, draws: Draws, clip_count: int, max_batches: float = np.inf
) -> BatchedDraws:
    order = longest_first(draws.max_lengths).astype(np.int32)
    repeats = max(1, len(draws) // clip_count)
    sizes, rows, ends = _classes(context, draws.max_lengths[order], repeats, max_batches)
    order = order[stable_order(_shuffle_keys(context, draws.clips[order], sizes))]
    return BatchedDraws(draws[order], rows.repeat(sizes), ends)


def _classes(
    context: SamplerContext, descending: Lengths, repeats: int, max_batches: float
) -> tuple[Ints, Ints, Ints]:
    """Return the number of draws and the `max_rows` of each class, and the ends of the batches."""
    ascending, edges = -descending, [0]
    while (start := edges[-1]) < len(descending):
        narrow_end = int(np.searchsorted(ascending, ascending[start] / CLASS_WIDTH, side="right"))
        max_rows = context.max_rows(descending[start : start + 1]).item()
        end = max(narrow_end, start + BATCHES_PER_CLASS * max_rows * repeats)
        edges.append(min(end, len(descending)))
    sizes, rows = np.diff(edges), context.max_rows(descending[edges[:-1]])
    ends = cut_greedily(rows.repeat(sizes))
    needs_filler = len(descending) < len(ends) + -len(ends) % context.batch_multiple
    if needs_filler or len(ends) > max_batches:
        # Classes of draws with equal `max_rows` waste no room, so they give the fewest batches.
        rows, sizes = np.unique(context.max_rows(descending), return_counts=True)
        ends = cut_greedily(rows.repeat(sizes))
    return sizes, rows, ends


def _shuffle_keys(context: SamplerContext, clips: Int32s, sizes: Ints) -> Ints:
    """Return sort keys that shuffle the draws of `clips` inside classes of these sizes."""
    keys = context.random_keys(len(clips), RngPurpose.LENGTH_CLASS_ORDER)
    # If a clip has n draws, the k-th goes into the k-th of n parts of its class. This keeps
    # copies of one clip out of the same batch.
    if np.bincount(clips).max(initial=0) > 1:
        keys += occurrences(clips) << 32
        keys //= np.bincount(clips)[clips]
    keys |= (np.arange(len(sizes)) << 32).repeat(sizes)
    return keys

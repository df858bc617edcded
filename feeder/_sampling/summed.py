"""Makes batches whose lengths add up to at most the budget, for `count_padding = false`.

The draws are sorted from long to short and cut greedily, which no shuffle changes. Neighbouring
batches with equally many rows then form a *class*. In a class of k batches, the k longest draws are
shuffled among the batches' first rows, the next k among their second rows, and so on. So no batch
gets longer than the class's first batch was.

Consecutive draws within their `max_rows` hold each row of their class at most once, or shorter
draws of later classes in its place. So they fit the budget too, and `batching.py` may move the
ends of batches.
"""

import numpy as np

from feeder._core.arrays import Ints
from feeder._sampling.batching import (
    BATCHES_PER_CLASS,
    CLASS_WIDTH,
    BatchedDraws,
    cut_greedily,
    split_batches,
)
from feeder._sampling.context import SamplerContext
from feeder._sampling.rng import RngPurpose
from feeder._sampling.selection import Draws, Lengths
from feeder._sampling.sorting import longest_first

# A sum that equals the budget must fit, however it was rounded. This is less than one sample.
_ROUNDING = 1e-6


def batch_by_sum(
    context: SamplerContext, draws: Draws, clip_count: int, max_batches: float = np.inf
) -> BatchedDraws:
    """Batch draws of similar length. It makes at most `max_batches`, if sorted draws allow that."""
    by_length = longest_first(draws.max_lengths).astype(np.int32)
    descending = draws.max_lengths[by_length]
    sorted_rows = context.ranks_per_batch * _rows_from(context, descending)
    sorted_ends = cut_greedily(sorted_rows)
    if not len(draws):
        return BatchedDraws(draws, sorted_rows, sorted_ends)

    sizes, rows = _classes(context, descending, max(1, len(draws) // clip_count))
    del descending
    max_rows = (context.ranks_per_batch * rows).repeat(sizes)
    # A whole epoch takes no fewer batches than in sorted order, so that any rest of it fits in.
    ends = split_batches(cut_greedily(max_rows), len(sorted_ends))
    needs_filler = len(draws) < len(ends) + -len(ends) % context.batch_multiple
    if len(ends) > len(sorted_ends) and (needs_filler or len(ends) > max_batches):
        return BatchedDraws(draws[by_length], sorted_rows, sorted_ends)
    order = by_length[_shuffle_classes(context, sizes, np.minimum(sizes, rows))]
    return BatchedDraws(draws[order], max_rows, ends)


def batch_in_corpus_order(context: SamplerContext, draws: Draws, clip_count: int) -> BatchedDraws:
    """Batch the draws of a stream that is not shuffled."""
    draws = context.without_served(draws).in_corpus_order()
    rows = _rows_from(context, draws.max_lengths)
    if context.ranks_per_batch > 1:  # A rank's part of the step may begin at any draw.
        rows *= context.ranks_per_batch
        return BatchedDraws(draws, rows, cut_greedily(rows))
    edges = [0]
    while edges[-1] < len(draws):
        edges.append(edges[-1] + rows.item(edges[-1]))
    starts, ends = np.array(edges[:-1], np.int64), np.minimum(edges, len(draws))[1:]
    return BatchedDraws(draws, rows[starts].repeat(ends - starts), ends, has_fixed_ends=True)


def _rows_from(context: SamplerContext, lengths: Lengths) -> Ints:
    """For each draw, return the size of the largest batch that can begin with it.

    Copies of the last draw are counted after the end, so a last batch with room left is not full.
    """
    assert context.layout.budget
    costs = context.costs(lengths)
    totals = costs.cumsum()
    limits = totals - costs + context.layout.budget + _ROUNDING
    last_cost = costs[-1:].clip(min=_ROUNDING)
    del costs
    rows: Ints = totals.searchsorted(limits, "right")
    rows -= np.arange(len(rows), dtype=np.int32)
    at_end = limits > totals[-1:]
    rows[at_end] += ((limits[at_end] - totals[-1:]) // last_cost).clip(max=2**31).astype(np.int64)
    return rows.clip(1, context.settings.max_batch_size, out=rows)


def _classes(context: SamplerContext, descending: Lengths, repeats: int) -> tuple[Ints, Ints]:
    """Return the number of draws in each class, and the rows of its batches when they are full."""
    sizes, max_rows = _cut_groups(context, descending, repeats)
    edges = np.concatenate([[0], sizes.cumsum()])
    ascending = -descending[edges[:-1]]
    # Only full batches of one size can be mixed.
    kinds = np.where(sizes < max_rows, 0, max_rows)
    run_ends = np.flatnonzero(np.diff(kinds, append=-1)) + 1
    firsts = [0]
    while (first := firsts[-1]) < len(sizes):
        narrow_end = int(ascending.searchsorted(ascending[first] / CLASS_WIDTH, "right"))
        run_end = int(run_ends[run_ends.searchsorted(first, "right")])
        firsts.append(min(max(narrow_end, first + BATCHES_PER_CLASS), run_end))
    return np.diff(edges[firsts]), max_rows[firsts[:-1]]


def _cut_groups(context: SamplerContext, descending: Lengths, repeats: int) -> tuple[Ints, Ints]:
    """Cut the draws into groups of `repeats` full batches, and the last ones into smaller groups.

    Copies of a clip are neighbours, so they will go to different batches of their group. Return
    the number of draws in each group, and the rows of its batches when they are full.
    """
    sizes, max_rows = [], []
    while repeats:
        rows = _rows_from(context, descending[::repeats][: len(descending) // repeats])
        ends = cut_greedily(rows)
        counts = np.diff(ends, prepend=0)
        rows = np.minimum.reduceat(rows, ends - counts)
        keep = (counts == rows) | (repeats == 1)
        keep[:-1] = True
        sizes.append(counts[keep] * repeats)
        max_rows.append(np.where(ends < ends[-1:], counts, rows)[keep])
        descending, repeats = descending[sizes[-1].sum() :], repeats // 2
    return np.concatenate(sizes), np.concatenate(max_rows)


def _shuffle_classes(context: SamplerContext, sizes: Ints, rows: Ints) -> Ints:
    """Return the order of the sorted draws, for classes of `sizes` draws in batches of `rows`."""
    keys = context.random_keys(int(sizes.sum()), RngPurpose.LENGTH_CLASS_ORDER)
    order = np.arange(len(keys))
    for end, size, count in zip(sizes.cumsum(), sizes, rows, strict=True):
        part = slice(end - size, end)
        # [rows, batches]: each line has the draws that may take one row of the class's batches.
        choices = np.argsort(keys[part].reshape(count, -1), axis=1, kind="stable")
        order[part] = np.take_along_axis(order[part].reshape(count, -1), choices, axis=1).T.ravel()
    return order

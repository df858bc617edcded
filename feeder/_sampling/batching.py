"""Cuts ordered draws into batches and assigns the batches to ranks, for several samplers.

Two arrays appear throughout. `max_rows[i]` is the size of the largest batch that may hold draw
`i`. `ends` lists the positions where batches end, in ascending order.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feeder._core.arrays import Ints
from feeder._sampling.context import SamplerContext
from feeder._sampling.plan import EpochPlan
from feeder._sampling.rng import RngPurpose
from feeder._sampling.selection import Draws
from feeder._sampling.sorting import longest_first

# The longest draw of a length class is at most this many times as long as the shortest.
CLASS_WIDTH = 1.03
# A class is widened until it fills this many batches, or a small corpus's batches would never mix.
BATCHES_PER_CLASS = 2


class BatchedDraws(NamedTuple):
    """Sampled clips that are in order and cut into batches, but not assigned to ranks yet."""

    draws: Draws
    max_rows: Ints
    ends: Ints
    # Whether draws fit only in the batch that they are in, which may still be split.
    has_fixed_ends: bool = False


def plan_buckets(
    context: SamplerContext,
    make_batches: Callable[[SamplerContext, Draws, int], BatchedDraws],
    *,
    shuffle_steps: bool,
) -> EpochPlan:
    """Plan an epoch by batching each bucket on its own. Without `buckets`, there is one bucket.

    `make_batches` gets a bucket's draws for the whole epoch and its number of clips, and batches
    the draws that are not served yet. The steps of several buckets are always shuffled together.
    """
    settings = context.settings
    buckets = [
        make_batches(context, draws, clip_count)
        for draws, clip_count in context.selector.by_bucket(context.draws())
    ]
    if settings.drop_last:
        multiple = context.layout.world_size if settings.buckets else context.batch_multiple
        buckets = [_drop_last(context, bucket, multiple) for bucket in buckets]
    return assign_to_ranks(context, buckets, shuffle_steps=shuffle_steps or len(buckets) > 1)


def assign_to_ranks(
    context: SamplerContext, buckets: list[BatchedDraws], *, shuffle_steps: bool
) -> EpochPlan:
    """Group the batches into steps, with one batch for each rank.

    A step takes neighbouring batches of one bucket, so that ranks wait little for each other.
    """
    world_size, settings = context.layout.world_size, context.settings
    steps = np.array([-(-len(bucket.ends) // world_size) for bucket in buckets])
    total_steps = int(steps.sum())
    if settings.drop_last and total_steps >= settings.step_multiple:
        total_steps -= total_steps % settings.step_multiple
    elif missing := -total_steps % settings.step_multiple:
        # The bucket with the most spare draws gets the extra steps, so filler is least likely.
        spare = np.array([len(bucket.draws) or -np.inf for bucket in buckets]) - steps * world_size
        steps[spare.argmax()] += missing
        total_steps += missing

    parts, filler, sizes = [], [], []
    for bucket, count in zip(buckets, (steps * world_size).tolist(), strict=True):
        draws, max_rows, ends, has_fixed_ends = bucket
        if has_fixed_ends and count <= len(draws):
            ends = split_batches(ends, count)
        else:
            ends = rebalance(ends, max_rows, context.batch_multiple, count)
        parts.append(draws[np.arange(count) % len(draws)] if count > len(draws) else draws)
        filler.append(np.repeat([False, True], [len(draws), len(parts[-1]) - len(draws)]))
        sizes.append(np.diff(ends, prepend=0))
    rows, is_filler, batch_sizes = Draws.join(parts), np.concatenate(filler), np.concatenate(sizes)

    if shuffle_steps:
        step_order = context.permutation(steps.sum(), RngPurpose.STEP_ORDER)
    else:
        step_order = np.arange(steps.sum())
    if total_steps < len(step_order):  # `drop_last` removes the steps that would come last
        keep_step = np.isin(np.arange(len(step_order)), step_order[:total_steps])
        keep_batch = np.repeat(keep_step, world_size)
        keep_row = np.repeat(keep_batch, batch_sizes)
        rows, is_filler, batch_sizes = rows[keep_row], is_filler[keep_row], batch_sizes[keep_batch]
        step_order = np.argsort(np.argsort(step_order[:total_steps]))
    edges: Ints = np.concatenate([[0], np.cumsum(batch_sizes)])
    return EpochPlan.from_rows(world_size, rows, is_filler, edges, step_order)


def cut_greedily(max_rows: Ints) -> Ints:
    """Return the ends of the fewest batches that hold the draws in their order."""
    run_ends = np.append(np.flatnonzero(max_rows[1:] != max_rows[:-1]) + 1, len(max_rows))
    ends: list[int] = []
    position = 0
    while position < len(max_rows):
        # Within a run of equal `max_rows`, all batches have that size.
        size = int(max_rows[position])
        run_end = int(run_ends[run_ends.searchsorted(position, "right")])
        ends += range(position + size, run_end + 1, size) or [_furthest_end(max_rows, position)]
        position = ends[-1]
    return np.array(ends, dtype=np.int64)


def full_batches(ends: Ints, max_rows: Ints, multiple: int) -> Ints:
    """Keep only full batches, and round their number down to a multiple of `multiple`.

    If that would leave no batch, all of them stay.
    """
    if len(ends) < multiple:
        return ends
    last_start = ends[-2] if len(ends) > 1 else 0
    full = len(ends) - int(len(max_rows) - last_start < max_rows[last_start:].min())
    return ends if full < multiple else ends[: full - full % multiple]


def rebalance(ends: Ints, max_rows: Ints, multiple: int, count: int | None = None) -> Ints:
    """Cut the last batches again into even sizes, so that there are `count` batches in all.

    By default, `count` is the next multiple of `multiple`. With fewer draws than batches, every
    batch has one row and the ends run past the last draw.
    """
    draw_count = len(max_rows)
    count = count or len(ends) + -len(ends) % multiple
    if draw_count < count or not draw_count:
        return np.arange(1, count + 1)
    starts = np.concatenate([[0], ends])
    first = max(count - multiple, 0)  # the first batch to cut again
    while draw_count - starts[first] < count - first:
        first = max(first - multiple, 0)

    result = ends[:first].tolist()
    position = int(starts[first])
    # `capacity[n]` is the most draws that the last n batches can hold.
    capacity = [0, *cut_greedily(max_rows[position:][::-1]).tolist()]
    for batches_left in range(count - first, 0, -1):
        even_end = position - (position - draw_count) // batches_left
        earliest_end = draw_count - capacity[min(batches_left - 1, len(capacity) - 1)]
        position = min(_furthest_end(max_rows, position), max(even_end, earliest_end))
        result.append(position)
    return np.array(result, dtype=np.int64)


def split_batches(ends: Ints, count: int) -> Ints:
    """Halve the last batches until there are at least `count`. There must be that many draws."""
    while (missing := count - len(ends)) > 0:
        sizes = np.diff(ends, prepend=0)
        ends = np.union1d(ends, (ends - sizes // 2)[sizes > 1][-missing:])
    return ends


def _drop_last(context: SamplerContext, bucket: BatchedDraws, multiple: int) -> BatchedDraws:
    ends = full_batches(bucket.ends, bucket.max_rows, multiple)
    if len(ends) == len(bucket.ends):
        return bucket
    # Random draws are dropped, and later ones move up. Those still fit: length classes go from
    # long to short, and other orders either have one batch size or are not shuffled, in which case
    # they lose their last draws.
    keep = np.sort(context.permutation(len(bucket.draws), RngPurpose.DROP_LAST)[: ends[-1]])
    if context.sums_lengths and context.settings.shuffle:
        # Here each row has a limit of its own. So draws move up in the order of their lengths,
        # and each row gets a draw that is no longer than the one it had.
        by_length = longest_first(bucket.draws.max_lengths)
        rows = np.flatnonzero(by_length < ends[-1])
        keep[by_length[rows]] = by_length[np.maximum(keep, rows)]
    return bucket._replace(
        draws=bucket.draws[keep], max_rows=bucket.max_rows[: ends[-1]], ends=ends
    )


def _furthest_end(max_rows: Ints, start: int) -> int:
    """Return the end of the largest batch that can begin at `start`."""
    window = max_rows[start : start + max_rows[start]]
    if window.min() >= len(window):
        return start + len(window)
    fits = np.minimum.accumulate(window) > np.arange(len(window))
    return start + int(np.count_nonzero(fits))

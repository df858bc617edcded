"""The usual planner: a line of draws for each bucket, cut into batches and dealt to the ranks.

Neighbouring batches form a step, so ranks wait little for each other, and the steps are shuffled.
"""

from typing import NamedTuple

import numpy as np

from feeder._core.arrays import Ints
from feeder._sampling.plan import EpochPlan, SamplerContext
from feeder._sampling.rng import Purpose
from feeder._sampling.selection import Draws, Seconds, occurrences


class OrderedDraws(NamedTuple):
    draws: Draws  # in batch order
    caps: Ints  # the most rows beside each
    ends: Ints  # the cut


def plan_lines(context: SamplerContext) -> EpochPlan:
    settings, buckets = context.settings, context.selection.by_bucket(context.draws())
    lines = [line_up(context, draws, clips) for draws, clips in buckets]
    if settings.drop_last:
        multiple = context.layout.world_size if settings.buckets else context.multiple
        lines = [_drop_last(context, line, multiple) for line in lines]
    return deal(context, lines, shuffles_steps=settings.sampler != "random" or len(lines) > 1)


def deal(context: SamplerContext, lines: list[OrderedDraws], *, shuffles_steps: bool) -> EpochPlan:
    """Give every rank a batch of the same line at each step."""
    world_size, settings = context.layout.world_size, context.settings
    steps = np.array([-(-len(line.ends) // world_size) for line in lines])
    total = int(steps.sum())
    if settings.drop_last and total >= settings.step_multiple:
        total -= total % settings.step_multiple
    elif missing := -total % settings.step_multiple:
        # The line with most draws to spare makes up the count, so filler is least likely.
        spare = np.array([len(line.draws) or -np.inf for line in lines]) - steps * world_size
        steps[spare.argmax()] += missing
        total += missing

    parts, filler, sizes = [], [], []
    for line, count in zip(lines, (steps * world_size).tolist(), strict=True):
        ends = spread(line.ends, line.caps, context.multiple, count)
        slots = np.arange(max(count, len(line.draws)))
        parts.append(line.draws[slots % len(line.draws)] if count > len(line.draws) else line.draws)
        filler.append(slots >= len(line.draws))
        sizes.append(np.diff(ends, prepend=0))
    rows, is_filler, batch_sizes = Draws.join(parts), np.concatenate(filler), np.concatenate(sizes)

    places = (
        context.order(steps.sum(), Purpose.STEP_ORDER) if shuffles_steps else np.arange(steps.sum())
    )
    if total < len(places):
        kept = np.repeat(np.isin(np.arange(len(places)), places[:total]), world_size)
        stay = np.repeat(kept, batch_sizes)
        rows, is_filler, batch_sizes = rows[stay], is_filler[stay], batch_sizes[kept]
        places = np.argsort(np.argsort(places[:total]))
    edges: Ints = np.concatenate([[0], np.cumsum(batch_sizes)])
    return EpochPlan.of(world_size, rows, is_filler, edges, places)


def _drop_last(context: SamplerContext, line: OrderedDraws, multiple: int) -> OrderedDraws:
    ends = full_batches(line.ends, line.caps, multiple)
    if len(ends) == len(line.ends):
        return line
    # Any draws may go: in length classes those behind them are no longer, so they fit the places
    # that open, and other lines have one cap or lose their end.
    kept = np.sort(context.order(len(line.draws), Purpose.DROP_LAST)[: ends[-1]])
    return OrderedDraws(line.draws[kept], line.caps[: ends[-1]], ends)


# MERGED: The orders in which draws line up to be cut into batches.


CLASS_WIDTH = 1.03
# A class is widened until it fills this many batches, or a small corpus's batches would never mix.
BATCHES_PER_CLASS = 2


def line_up(context: SamplerContext, draws: Draws, clips: int) -> OrderedDraws:
    """Those of `draws`, which come from `clips` clips, that are not seen yet."""
    sampler, keys = context.settings.sampler, context.selection.keys
    if sampler == "length" and context.settings.shuffle:
        line = _in_length_classes(context, draws, clips)
        if not len(context.seen):
            return line
        # The rest of an epoch must not take more steps than a whole one: len(loader) says so.
        return _in_length_classes(
            context, context.unseen(draws), clips, most_batches=len(line.ends)
        )

    draws = context.unseen(draws)
    if sampler in ("sorted", "speaker"):
        draws = draws[np.lexsort((draws.clips, keys[draws.clips], occurrences(draws.clips)))]
    elif context.settings.shuffle:
        draws = draws[context.order(len(draws), Purpose.DRAW_ORDER)]
    else:
        draws = draws.in_corpus_order()
    caps = context.caps(draws.bounds)
    return OrderedDraws(draws, caps, cut_greedily(caps))


def _in_length_classes(
    context: SamplerContext, draws: Draws, clips: int, most_batches: float = np.inf
) -> OrderedDraws:
    """Shuffled inside narrow classes, and cut by the classes' ceilings, which no shuffle moves."""
    draws = draws[np.argsort(-draws.bounds, kind="stable")]
    exact = context.caps(draws.bounds)
    ceilings = _class_ceilings(draws.bounds, exact, copies=max(1, len(draws) // clips))
    caps, ends = exact[ceilings], cut_greedily(exact[ceilings])
    needs_filler = len(draws) < len(ends) + -len(ends) % context.multiple
    if needs_filler or len(ends) > most_batches:
        ceilings = np.searchsorted(exact, exact)  # as tight as classes can be
        caps, ends = exact, cut_greedily(exact)
    places = (context.words(len(draws), Purpose.LENGTH_CLASS_ORDER) >> np.uint64(32)).astype(
        np.int64
    )
    # The k-th of a clip's n draws goes into the k-th n-th of its class, away from the others.
    if (copies := np.bincount(draws.clips)).max(initial=0) > 1:
        places = ((occurrences(draws.clips) << 32) + places) // copies[draws.clips]
    keys = ceilings << 32 | places
    return OrderedDraws(draws[np.argsort(keys, kind="stable")], caps, ends)


def _class_ceilings(descending: Seconds, caps: Ints, copies: int) -> Ints:
    """For each draw, the position of the longest one in its class."""
    ascending = -descending
    ceilings = np.empty(len(descending), dtype=np.int64)
    start = 0
    while start < len(descending):
        narrow = int(np.searchsorted(ascending, ascending[start] / CLASS_WIDTH, side="right"))
        end = max(narrow, start + BATCHES_PER_CLASS * int(caps[start]) * copies)
        ceilings[start:end] = start
        start = end
    return ceilings


# MERGED: Cutting a line of draws into batches.
# MERGED:
# MERGED: `caps[i]` is the most rows that a batch holding draw `i` may have. A cut is the ascending array of
# MERGED: the positions where batches end.
# MERGED:


def cut_greedily(caps: Ints) -> Ints:
    """The fewest batches that keep the order."""
    run_ends = np.append(np.flatnonzero(caps[1:] != caps[:-1]) + 1, len(caps))
    ends: list[int] = []
    position = 0
    while position < len(caps):
        # Within a run of equal caps, batches are of one size.
        cap, run_end = int(caps[position]), int(run_ends[run_ends.searchsorted(position, "right")])
        ends += range(position + cap, run_end + 1, cap) or [_reach(caps, position)]
        position = ends[-1]
    return np.array(ends, dtype=np.int64)


def full_batches(ends: Ints, caps: Ints, multiple: int) -> Ints:
    """As many multiples of `multiple` full batches as there are; or every batch, if none."""
    if len(ends) < multiple:
        return ends
    last = ends[-2] if len(ends) > 1 else 0
    full = len(ends) - int(len(caps) - last < caps[last:].min())
    return ends if full < multiple else ends[: full - full % multiple]


def spread(ends: Ints, caps: Ints, multiple: int, count: int | None = None) -> Ints:
    """Recut the last batches evenly, to `count` in all: by default the next multiple of `multiple`.

    With fewer draws than batches every batch has one row, and the cut runs past the last draw.
    """
    draws = len(caps)
    count = count or len(ends) + -len(ends) % multiple
    if draws < count or not draws:
        return np.arange(1, count + 1)
    starts = np.concatenate([[0], ends])
    first = max(count - multiple, 0)
    while draws - starts[first] < count - first:
        first = max(first - multiple, 0)

    result = ends[:first].tolist()
    position = int(starts[first])
    # The most draws that the last 0, 1, 2, ... batches can hold.
    room = [0, *cut_greedily(caps[position:][::-1]).tolist()]
    for left in range(count - first, 0, -1):
        even = position - (position - draws) // left
        needed = draws - room[min(left - 1, len(room) - 1)]
        position = min(_reach(caps, position), max(even, needed))
        result.append(position)
    return np.array(result, dtype=np.int64)


def _reach(caps: Ints, start: int) -> int:
    """Where the largest batch that begins at `start` ends."""
    window = caps[start : start + caps[start]]
    if window.min() >= len(window):
        return start + len(window)
    fits = np.minimum.accumulate(window) > np.arange(len(window))
    return start + int(np.count_nonzero(fits))

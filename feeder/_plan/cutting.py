"""Cutting a line of draws into batches.

`caps[i]` is the most rows that a batch holding draw `i` may have. A cut is the ascending array of
the positions where batches end.
"""

import numpy as np

from feeder._plan.selection import Integers


def cut_greedily(caps: Integers) -> Integers:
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


def full_batches(ends: Integers, caps: Integers, multiple: int) -> Integers:
    """As many multiples of `multiple` full batches as there are; or every batch, if none."""
    if len(ends) < multiple:
        return ends
    last = ends[-2] if len(ends) > 1 else 0
    full = len(ends) - int(len(caps) - last < caps[last:].min())
    return ends if full < multiple else ends[: full - full % multiple]


def spread(ends: Integers, caps: Integers, multiple: int, count: int | None = None) -> Integers:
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


def _reach(caps: Integers, start: int) -> int:
    """Where the largest batch that begins at `start` ends."""
    window = caps[start : start + caps[start]]
    if window.min() >= len(window):
        return start + len(window)
    fits = np.minimum.accumulate(window) > np.arange(len(window))
    return start + int(np.count_nonzero(fits))

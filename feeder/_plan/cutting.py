"""Cutting a line of draws into batches.

`caps[i]` is the most rows that a batch holding draw `i` may have. A cut is the ascending array of
the positions where batches end.
"""

import numpy as np

from feeder._plan.selection import Integers


def cut_greedily(caps: Integers) -> Integers:
    """The fewest batches that keep the order."""
    ends = []
    position = 0
    while position < len(caps):
        position = _reach(caps, position)
        ends.append(position)
    return np.array(ends, dtype=np.int64)


def spread(ends: Integers, caps: Integers, multiple: int) -> Integers:
    """Recut the last batches evenly, so that the count becomes a multiple of `multiple`.

    With fewer draws than batches every batch has one row, and the cut runs past the last draw.
    """
    draws = len(caps)
    count = len(ends) + -len(ends) % multiple
    if draws < count:
        return np.arange(1, count + 1)
    spare = count - len(ends)
    starts = np.concatenate([[0], ends])
    first = count - multiple
    while draws - starts[first] < count - first:
        first -= multiple

    result = ends[:first].tolist()
    position = int(starts[first])
    for batch in range(first, count):
        even = position - (position - draws) // (count - batch)
        # Never trail the greedy cut by more than the spare batches can make up.
        needed = int(starts[max(batch + 1 - spare, 0)])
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

"""Sorts and counts arrays with a value for every clip, in little time and memory."""

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints


def stable_order(keys: NDArray[np.integer]) -> Ints:
    """Return `np.argsort(keys, kind="stable")`, several times as fast.

    NumPy sorts values much faster than it sorts indices, so each key is packed with its position.
    """
    if (keys[1:] >= keys[:-1]).all():
        return np.arange(len(keys))
    lowest, position_bits = keys.min(), (len(keys) - 1).bit_length()
    lost_bits = max((int(keys.max()) - int(lowest)).bit_length() + position_bits - 64, 0)
    packed = keys.astype(np.uint64)
    packed -= lowest.astype(np.uint64)
    packed >>= np.uint64(lost_bits)
    packed <<= np.uint64(position_bits)
    packed |= np.arange(len(keys), dtype=np.uint32)
    packed.sort()
    packed &= np.uint64(2**position_bits - 1)
    order = packed.view(np.int64)
    # Only the keys that differ in just the lost bits are out of order now, so this sort is quick.
    return order[np.argsort(keys[order], kind="stable")] if lost_bits else order


def longest_first(lengths: NDArray[np.float64]) -> Ints:
    """Return the stable order from long to short. No length may be negative."""
    # The bits of such floats are in the same order as their values.
    return stable_order(-lengths.astype(np.float64, copy=False).view(np.int64))


def occurrences(values: NDArray[np.integer]) -> Ints:
    """For each entry, count how often its value has come before: [7, 3, 7] gives [0, 0, 1].

    The values are numbers of clips or groups, which count from 0.
    """
    totals = np.bincount(values)
    if totals.max(initial=0) <= 1:
        return np.zeros(len(values), np.int64)
    before = np.arange(len(values))
    before -= (totals.cumsum() - totals).repeat(totals)
    del totals
    order = stable_order(values)
    counts = np.empty_like(before)
    counts[order] = before
    return counts


def without_gaps(numbers: NDArray[np.integer]) -> Ints:
    """Number the values that occur from 0, in their order: [7, 3, 7] gives [1, 0, 1]."""
    renumbered: Ints = (np.cumsum(np.bincount(numbers) > 0) - 1)[numbers]
    return renumbered

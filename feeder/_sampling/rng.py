"""Seeded random numbers that stay the same across versions of Feeder and NumPy.

They all come from the raw output of PCG64, which NumPy promises not to change.
"""

import functools
import zlib

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints, UInt64s
from feeder._sampling.sorting import stable_order

# The constants of SplitMix64.
_GAMMA, _LAST_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)


class RngPurpose:
    """Labels hashed into the seed, so that shuffling, cropping and so on are independent.

    Each value is hashed into a seed. Changing one would change the batches of saved runs.
    """

    # Samplers
    DRAW_OFFSET = "rotation"
    DRAW_ORDER = "line"
    LENGTH_CLASS_ORDER = "classes"
    STEP_ORDER = "steps"
    DROP_LAST = "drop"
    ENDLESS_PASS = "pass"
    EVEN_PASSES = "passes"
    EVEN_ROUND = "round {number}"
    EVEN_ROWS = "rows"
    UTTERANCE_CHOICE = "utterances"
    UTTERANCE_ORDER = "their order"
    PACKING = "packing"
    SUBSET = "subset by {by}"
    SUBSTITUTE = "stand-in"

    # Rows of a batch
    CROP_START = "crop"
    CROP_LENGTH = "crop length"
    TRANSFORM = "transform {position}"
    MASKS = "masks of {field}"
    BATCH_FUNCTION = "batch function"
    RELATED = "related {name}"
    RELATED_START = "start in related {name}"


def random_uint64s(count: int, seed: int, purpose: str, *key: int) -> UInt64s:
    """Return `count` random 64-bit integers. Each part of `key` must be under 2**32."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *key))
    return np.random.PCG64(sequence).random_raw(count)


def permutation(count: int, seed: int, purpose: str, *key: int) -> NDArray[np.intp]:
    return stable_order(random_uint64s(count, seed, purpose, *key))


def keyed_uint64s(numbers: NDArray[np.integer], seed: int, epoch: int, purpose: str) -> UInt64s:
    """Return a random 64-bit integer for each number, which does not depend on the others."""
    return splitmix64(numbers.astype(np.uint64) * _GAMMA + _splitmix_seed(seed, purpose, epoch))


def splitmix64(values: UInt64s) -> UInt64s:
    """Hash each value with SplitMix64's last step, a bijection. Store keys depend on it too."""
    for shift, factor in _ROUNDS:
        values = (values ^ (values >> shift)) * factor
    values ^= values >> _LAST_SHIFT
    return values


def top_bits(values: UInt64s, bits: int) -> Ints:
    """Return the highest `bits` bits of each value (at most 63), as int64."""
    return (values >> np.uint64(64 - bits)).view(np.int64)


@functools.lru_cache(1024)
def _splitmix_seed(seed: int, purpose: str, epoch: int) -> np.uint64:
    return np.uint64(random_uint64s(1, seed, purpose, epoch)[0])

"""Our own randomness, from PCG64's raw output: a stream that NumPy promises not to change."""

import functools
import zlib

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import UInt64s

_GAMMA, _LAST_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)


class Purpose:
    """The names that keep the random numbers of different uses apart.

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
    SUBSET = "subset by {by}"
    SUBSTITUTE = "stand-in"

    # Rows of a batch
    CROP_START = "crop"
    CROP_LENGTH = "crop length"
    TRANSFORM = "transform {position}"
    MASKS = "masks of {field}"
    BATCH_FUNCTION = "batch function"


def random_uint64s(count: int, seed: int, purpose: str, *key: int) -> UInt64s:
    """`count` random words. Each part of `key` must be under 2**32."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *key))
    return np.random.PCG64(sequence).random_raw(count)


def permutation(count: int, seed: int, purpose: str, *key: int) -> NDArray[np.intp]:
    return np.argsort(random_uint64s(count, seed, purpose, *key), kind="stable")


@functools.lru_cache(1024)
def _key_word(seed: int, purpose: str, epoch: int) -> np.uint64:
    return np.uint64(random_uint64s(1, seed, purpose, epoch)[0])


def keyed_uint64s(numbers: NDArray[np.int64], seed: int, epoch: int, purpose: str) -> UInt64s:
    """One random word for each number, whatever numbers stand beside it (SplitMix64)."""
    return splitmix64(numbers.astype(np.uint64) * _GAMMA + _key_word(seed, purpose, epoch))


def splitmix64(words: UInt64s) -> UInt64s:
    """SplitMix64's last step, a bijection. The store's keys depend on it too."""
    for shift, factor in _ROUNDS:
        words = (words ^ (words >> shift)) * factor
    words ^= words >> _LAST_SHIFT
    return words

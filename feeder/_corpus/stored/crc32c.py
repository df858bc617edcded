"""CRC-32C (Castagnoli), which Python lacks. Compiled, since a whole corpus passes through it."""

from collections.abc import Callable

import numpy as np

from feeder._dsp.arrays import Bytes, Ints
from feeder._once import once

_POLYNOMIAL = 0x82F63B78
_ALL_ONES = 0xFFFFFFFF
_STEP = 16  # bytes at a time, each with a table of its own, so that the look-ups overlap


def crc32c(data: bytes) -> int:
    update, tables = _load()
    state = np.array([_ALL_ONES], np.int64)
    update(state, np.frombuffer(data, np.uint8), tables)
    return int(state[0]) ^ _ALL_ONES


@once
def _load() -> tuple[Callable[..., None], Ints]:
    """Table k holds what each byte adds to the remainder when k more bytes follow it."""
    from feeder._dsp.kernel.compiler import compile_program  # imports Numba, which is slow

    remainders = np.arange(256, dtype=np.int64)
    tables = []
    for _ in range(_STEP):
        for _ in range(8):
            remainders = (remainders >> 1) ^ ((remainders & 1) * _POLYNOMIAL)
        tables.append(remainders)
    return compile_program(_update), np.concatenate(tables)


def _update(state: Ints, data: Bytes, tables: Ints) -> None:
    crc = state[0]
    whole = len(data) - len(data) % _STEP
    for start in range(0, whole, _STEP):
        following = 0
        # Unsigned indices spare Numba its test for negative ones.
        for place in range(4, _STEP):
            following ^= tables[256 * (_STEP - 1 - place) + data[np.uint64(start + place)]]
        for place in range(4):
            byte = (data[np.uint64(start + place)] ^ (crc >> 8 * place)) & 0xFF
            following ^= tables[256 * (_STEP - 1 - place) + byte]
        crc = following
    for at in range(whole, len(data)):
        crc = tables[(crc ^ data[at]) & 0xFF] ^ (crc >> 8)
    state[0] = crc

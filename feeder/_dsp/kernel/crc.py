"""Cyclic redundancy checks of up to 32 bits, for native code.

The remainder is held with the byte that meets the next byte of data lowest. One loop then serves
both bit orders, which differ only in their tables.
"""

import numpy as np

from feeder._core.arrays import Bytes, Ints
from feeder._jit.compiler import native

_STEP = 16  # bytes at a time, each with a table of its own, so that the look-ups overlap


def tables(polynomial: int, bits: int, *, lowest_first: bool) -> Ints:
    """Table k holds what each byte adds to the remainder when k more bytes follow it.

    `polynomial` lacks its highest term, and is in the data's bit order.
    """
    crc = np.arange(256, dtype=np.int64) << (0 if lowest_first else bits - 8)
    for _ in range(8):
        if lowest_first:
            crc = crc >> 1 ^ (crc & 1) * polynomial
        else:
            crc = crc << 1 ^ (crc >> bits - 1) * (polynomial | 1 << bits)
    each = [crc if lowest_first else crc.astype(f"u{bits // 8}").byteswap().astype(np.int64)]
    while len(each) < _STEP:
        each.append(each[0][each[-1] & 0xFF] ^ each[-1] >> 8)
    return np.concatenate(each)


@native
def update(crc: int, data: Bytes, tables: Ints) -> int:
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
    return crc


def update_in_place(state: Ints, data: Bytes, tables: Ints) -> None:
    """`update`, as a program for Python to call."""
    state[0] = update(state[0], data, tables)

"""CRC-32C (Castagnoli), which Python lacks. Compiled, since a whole corpus passes through it."""

from collections.abc import Callable

import numpy as np

from feeder._dsp.arrays import Ints
from feeder._once import once

_POLYNOMIAL = 0x82F63B78
_ALL_ONES = 0xFFFFFFFF


def crc32c(data: bytes) -> int:
    update, tables = _load()
    state = np.array([_ALL_ONES], np.int64)
    update(state, np.frombuffer(data, np.uint8), tables)
    return int(state[0]) ^ _ALL_ONES


@once
def _load() -> tuple[Callable[..., None], Ints]:
    from feeder._dsp.kernel import compiler, crc  # imports Numba, which is slow

    update = compiler.compile_program(crc.update_in_place)
    return update, crc.tables(_POLYNOMIAL, 32, lowest_first=True)

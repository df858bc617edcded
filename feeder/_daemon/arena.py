"""The queue's memory: one allocation, handed out in blocks.

With batches of every size coming and going, malloc would hold half as much again as the queue, and
fault the large ones in page by page.
"""

import bisect
import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._errors import SettingsError

ALIGNMENT = 64


class Arena:
    """For one thread. A block comes back by itself, from any thread, when its last view is gone."""

    def __init__(self, capacity: int) -> None:
        try:
            # Pages take memory only once they are written, and low addresses are used first.
            memory = np.empty(capacity + ALIGNMENT, np.uint8)
        except MemoryError:
            raise SettingsError(
                f"A queue of {capacity >> 20:,} MB does not fit this host. Lower `queue_mb`."
            ) from None
        self._memory = memory[-memory.ctypes.data % ALIGNMENT :].data
        self._gaps = [(0, capacity)]
        self._returned: deque[tuple[int, int]] = deque()

    def take(self, nbytes: int) -> NDArray[np.uint8] | None:
        """None where no gap is large enough."""
        while self._returned:
            self._add_gap(*self._returned.popleft())
        for place, (start, gap_end) in enumerate(self._gaps):
            if (end := start + _aligned(nbytes)) <= gap_end:
                self._gaps[place : place + 1] = [(end, gap_end)] if end < gap_end else []
                # Through a memoryview, so that views of the block keep it, not the arena, alive.
                block = np.frombuffer(self._memory[start:end], np.uint8)
                weakref.finalize(block, self._returned.append, (start, end)).atexit = False
                return block
        return None

    def _add_gap(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self._gaps, (start, end))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]


class Carver:
    """Cuts one batch's arrays from a block; or allocates them, where it has none or is used up."""

    def __init__(self, block: NDArray[np.uint8] | None) -> None:
        self._rest = block

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        if self._rest is None or len(self._rest) < nbytes:
            return np.empty(shape, dtype)
        piece, self._rest = self._rest[:nbytes], self._rest[_aligned(nbytes) :]
        return piece.view(dtype).reshape(shape)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT

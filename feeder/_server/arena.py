"""The queue's memory: one allocation, handed out in blocks.

With batches of every size coming and going, malloc would hold half as much again as the queue, and
fault the large ones in page by page.
"""

import bisect
import ctypes
import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Bytes
from feeder._core.errors import SettingsError
from feeder._server.shared_memory import SharedMemory
from feeder._wire.messages import MemorySpan

ALIGNMENT = 64


class Arena:
    """For one thread. A block comes back by itself, from any thread, when its last view is gone."""

    def __init__(self, capacity: int, shared: SharedMemory | None = None) -> None:
        self._shared = shared
        # Pages take memory only once they are used, and low addresses are used first.
        self._memory = shared.view if shared else _private_memory(capacity)
        self._address = _address(np.frombuffer(self._memory, np.uint8))
        self._gaps = [(0, capacity)]
        self._returned: deque[tuple[int, int]] = deque()

    def has_gap(self, nbytes: int) -> bool:
        self._collect()
        return any(start + _aligned(nbytes) <= end for start, end in self._gaps)

    def take(self, nbytes: int) -> Bytes | None:
        """None where no gap is large enough."""
        self._collect()
        for place, (start, gap_end) in enumerate(self._gaps):
            if (end := start + _aligned(nbytes)) <= gap_end:
                self._gaps[place : place + 1] = [(end, gap_end)] if end < gap_end else []
                # Through a memoryview, so that views of the block keep it, not the arena, alive.
                block = np.frombuffer(self._memory[start:end], np.uint8)
                weakref.finalize(block, self._returned.append, (start, end)).atexit = False
                return block
        return None

    def allocator(self, block: Bytes | None) -> "BlockAllocator":
        """For the thread that will write the block, since getting its pages may take long."""
        if block is None:
            return BlockAllocator(None)
        end = _address(block) - self._address + len(block)
        is_usable = not self._shared or self._shared.back(end)
        return BlockAllocator(block if is_usable else None, self._address)

    def _collect(self) -> None:
        while self._returned:
            self._add_gap(*self._returned.popleft())

    def _add_gap(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self._gaps, (start, end))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]


class BlockAllocator:
    """Cuts one batch's arrays from a block; or allocates them, where it has none or is used up."""

    def __init__(self, block: Bytes | None, arena_address: int = 0) -> None:
        self._block = block
        self._arena_address = arena_address
        self._used = 0

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        start = self._reserve(math.prod(shape) * dtype.itemsize)
        if start is None:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self._block, start)

    def take_in(self, frame: Bytes) -> tuple[Bytes, MemorySpan | None]:
        """The frame and its place in the arena. One from elsewhere moves in, if there is room."""
        block, size = self._block, len(frame)
        if block is None:
            return frame, None
        if not size:
            return frame, (0, 0)
        if frame.base is not block or not frame.flags.writeable:
            if (start := self._reserve(size)) is None:
                return frame, None
            outside, frame = frame, block[start : start + size]
            frame[...] = outside
        return frame, (_address(frame) - self._arena_address, size)

    def _reserve(self, nbytes: int) -> int | None:
        start = self._used
        if self._block is None or start + nbytes > len(self._block):
            return None
        self._used += _aligned(nbytes)
        return start


def _private_memory(capacity: int) -> memoryview:
    try:
        memory = np.empty(capacity + ALIGNMENT, np.uint8)
    except MemoryError:
        raise SettingsError(
            f"A queue of {capacity >> 20:,} MB does not fit this host. Lower `queue_mb`."
        ) from None
    return memory[-_address(memory) % ALIGNMENT :].data


def _address(array: Bytes) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # NumPy's own ways are slower


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT

"""The memory in which the daemon builds batches: one large allocation, divided into blocks.

Batches of every size come and go. With malloc, the process would hold one and a half times the size
of the queue, and each large batch would cause a page fault for every page.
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
    """A fixed pool of memory from which each batch gets one block.

    Only one thread may allocate. A block is freed automatically, from any thread, when its last
    NumPy view is gone.
    """

    def __init__(self, capacity: int, shared: SharedMemory | None = None) -> None:
        self._shared = shared
        # Pages take memory only once they are used, and low addresses are used first.
        self._memory = shared.view if shared else _private_memory(capacity)
        self._address = _address(np.frombuffer(self._memory, np.uint8))
        self._free_ranges = [(0, capacity)]  # the start and end of each free range, sorted
        self._freed: deque[tuple[int, int]] = deque()  # not yet merged into the free ranges

    def has_free_block(self, nbytes: int) -> bool:
        self._merge_freed()
        return any(start + _aligned(nbytes) <= end for start, end in self._free_ranges)

    def allocate(self, nbytes: int) -> Bytes | None:
        """Returns a block from the first free range that is large enough, or None."""
        self._merge_freed()
        for index, (start, free_end) in enumerate(self._free_ranges):
            if (end := start + _aligned(nbytes)) <= free_end:
                self._free_ranges[index : index + 1] = [(end, free_end)] if end < free_end else []
                # Through a memoryview, NumPy makes the block the base of its views, not the arena.
                block = np.frombuffer(self._memory[start:end], np.uint8)
                weakref.finalize(block, self._freed.append, (start, end)).atexit = False
                return block
        return None

    def allocator(self, block: Bytes | None) -> "BlockAllocator":
        """Call this on the thread that writes the block: committing its pages may be slow."""
        if block is None:
            return BlockAllocator(None)
        end = _address(block) - self._address + len(block)
        is_usable = not self._shared or self._shared.commit(end)
        return BlockAllocator(block if is_usable else None, self._address)

    def _merge_freed(self) -> None:
        while self._freed:
            self._add_free_range(*self._freed.popleft())

    def _add_free_range(self, start: int, end: int) -> None:
        first = last = bisect.bisect(self._free_ranges, (start, end))
        if first and self._free_ranges[first - 1][1] == start:
            first -= 1
            start = self._free_ranges[first][0]
        if last < len(self._free_ranges) and self._free_ranges[last][0] == end:
            end = self._free_ranges[last][1]
            last += 1
        self._free_ranges[first:last] = [(start, end)]


class BlockAllocator:
    """Allocates the arrays of one batch inside its block of the arena, like `np.empty`.

    It uses ordinary memory if it has no block, or if the block is full.
    """

    def __init__(self, block: Bytes | None, arena_address: int = 0) -> None:
        self._block = block
        self._arena_address = arena_address
        self._used = 0

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        start = self._reserve(math.prod(shape) * dtype.itemsize)
        if start is None:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self._block, start)

    def move_into_block(self, frame: Bytes) -> tuple[Bytes, MemorySpan | None]:
        """Copies a frame into the block, unless it is there already or does not fit.

        Returns the frame and its span in the arena, which is None if the frame stays outside.
        """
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

"""The memory in which the daemon builds batches: one large allocation, divided into blocks.

Batches of every size come and go. With malloc, the process would hold one and a half times the size
of the queue, and each large batch would cause a page fault for every page.
"""

import bisect
import math
import weakref
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Bytes
from feeder._core.errors import SettingsError
from feeder._server.shared_memory import MemoryFile
from feeder._wire.frames import little_endian
from feeder._wire.messages import MemorySpan

ALIGNMENT = 64


class Block(NamedTuple):
    """The part of the arena in which one batch is built."""

    memory: Bytes
    offset: int
    shared: MemoryFile | None

    @classmethod
    def at(cls, arena: memoryview, span: MemorySpan, shared: MemoryFile | None) -> "Block":
        offset, size = span
        # Through a memoryview, NumPy makes the block the base of its views, not the arena.
        return cls(np.frombuffer(arena[offset : offset + size], np.uint8), offset, shared)

    def allocator(self) -> "BlockAllocator":
        """Call this on the thread that writes the block: committing its pages may be slow."""
        is_usable = not self.shared or self.shared.commit(self.offset + len(self.memory))
        return BlockAllocator(self.memory if is_usable else None, self.offset)

    def view(self, span: MemorySpan) -> Bytes:
        start = span[0] - self.offset
        return self.memory[start : start + span[1]]


class Arena:
    """A fixed pool of memory from which each batch gets one block.

    Only one thread may allocate. A block is freed automatically, from any thread, when its last
    NumPy view is gone.
    """

    def __init__(self, capacity: int, shared: MemoryFile | None = None) -> None:
        self._shared = shared
        # Pages take memory only once they are used, and low addresses are used first.
        self._memory = shared.view if shared else _private_memory(capacity)
        self._free_ranges = [(0, capacity)]  # the start and end of each free range, sorted
        self._freed: deque[tuple[int, int]] = deque()  # not yet merged into the free ranges
        self._in_use: dict[int, weakref.ref[Bytes]] = {}  # by start; they report freed blocks

    def has_free_block(self, nbytes: int) -> bool:
        return self._first_fit(_aligned(nbytes)) is not None

    def allocate(self, nbytes: int) -> Block | None:
        """Returns a block from the first free range that is large enough, or None."""
        size = _aligned(nbytes)
        if (index := self._first_fit(size)) is None:
            return None
        start, free_end = self._free_ranges[index]
        end = start + size
        self._free_ranges[index : index + 1] = [(end, free_end)] if end < free_end else []
        block = Block.at(self._memory, (start, size), self._shared)
        self._in_use[start] = weakref.ref(block.memory, partial(self._on_freed, start, end))
        return block

    def _on_freed(self, start: int, end: int, _: object) -> None:
        del self._in_use[start]
        self._freed.append((start, end))

    def _first_fit(self, size: int) -> int | None:
        while self._freed:
            self._add_free_range(*self._freed.popleft())
        for index, (start, end) in enumerate(self._free_ranges):
            if start + size <= end:
                return index
        return None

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

    def __init__(self, block: Bytes | None, offset: int = 0) -> None:
        self._block = block
        self._offset = offset  # of the block in the arena
        self._used = 0
        # Each array and its start, by `id`, because NumPy is slow to tell an array's address.
        self._allocated: dict[int, tuple[NDArray[Any], int]] = {}

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        start = self._reserve(math.prod(shape) * dtype.itemsize)
        if start is None:
            return np.empty(shape, dtype)
        array: NDArray[Any] = np.ndarray(shape, dtype, self._block, start)
        self._allocated[id(array)] = array, start
        return array

    def place(self, array: NDArray[Any]) -> MemorySpan | None:
        """Returns the span in the arena that holds an array as a frame, or None if none is free.

        It copies the array into the block, unless it is there already in a frame's layout.
        """
        if (block := self._block) is None:
            return None
        dtype, start = little_endian(array.dtype), None
        is_view = array.base is block
        if is_view and array.dtype == dtype:
            if allocated := self._allocated.get(id(array)):
                start = allocated[1]
            elif array.flags.c_contiguous:
                start = array.ctypes.data - block.ctypes.data
        if start is None:
            if (start := self._reserve(array.nbytes)) is None:
                return None
            np.ndarray(array.shape, dtype, block, start)[...] = array
        return self._offset + start, array.nbytes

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
            f"A queue of {capacity >> 20:,} MB does not fit in this host's memory. Lower "
            "`queue_mb`."
        ) from None
    return memory[-memory.ctypes.data % ALIGNMENT :].data


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT

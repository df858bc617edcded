"""Memory for batches is reused: faulting it in anew would cost as much as receiving them."""

import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Just under the most that glibc adapts to.
_BLOCK_BYTES = 31 * 2**20
_SMALL_BYTES = 2**20  # below this, the C allocator does as well
_SPARES = 8  # for each field


def reuse_large_blocks() -> None:
    """Once glibc has freed a block, it keeps freed ones up to that size for reuse.

    This serves ZeroMQ's frames. The block is never touched, so it takes no memory, and other
    allocators ignore it.
    """
    np.empty(_BLOCK_BYTES, np.uint8)


class Buffers:
    """For one thread. A buffer comes back by itself, from any thread, with its last view."""

    def __init__(self) -> None:
        self._spares: defaultdict[int, deque[memoryview]] = defaultdict(
            lambda: deque(maxlen=_SPARES)
        )

    def own(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """A batch's arrays, each copied unless it is writable and aligned."""
        return [
            array if array.flags.behaved else self._copy(array, self._spares[field])
            for field, array in enumerate(arrays)
        ]

    def _copy(self, array: NDArray[Any], spares: deque[memoryview]) -> NDArray[Any]:
        if array.nbytes < _SMALL_BYTES:
            return array.copy()
        buffer = spares.pop() if spares else None
        if buffer is None or len(buffer) < array.nbytes:
            # With room for a larger batch, which takes no memory until one comes.
            buffer = np.empty(array.nbytes * 3 // 2, np.uint8).data
        # Through a memoryview, so that every view of the copy keeps `block` alive.
        block = np.frombuffer(buffer, np.uint8, array.nbytes)
        weakref.finalize(block, spares.append, buffer).atexit = False
        copy = block.view(array.dtype).reshape(array.shape)
        np.copyto(copy, array)
        return copy

"""Arrays -> what the trainer asked for: NumPy arrays, or tensors on a device."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._client.batch import as_tensor
from feeder._client.cuda import CudaCopier
from feeder._core.errors import SettingsError

# Called on the receiving thread; its result is called on the trainer's. Read-only arrays are the
# daemon's memory, and must have been copied when the first call returns.
Copier = Callable[[Sequence[NDArray[Any]]], Callable[[], list[Any]]]


def choose_device(device: Any, output: str) -> Any:
    """A torch device that exists, or None for NumPy."""
    if output == "numpy":
        if device is not None and str(device) not in ("cpu", "auto"):
            raise SettingsError(f'output="numpy" cannot go to {device}. Remove one of the two.')
        return None
    try:
        import torch
    except ImportError:
        raise SettingsError(
            f'output="{output}" needs PyTorch. Run `pip install torch`, or pass output="numpy".'
        ) from None
    available: dict[str, Callable[[], bool]] = {
        "cuda": torch.cuda.is_available,
        "mps": torch.backends.mps.is_available,
    }
    if isinstance(device, str) and device == "auto":
        device = next((kind for kind, is_there in available.items() if is_there()), "cpu")
    try:
        chosen = (
            torch.device("cuda", device) if type(device) is int else torch.device(device or "cpu")
        )
    except (RuntimeError, TypeError):
        raise SettingsError(
            f'device={device!r} is not a device. Use "cpu", "cuda", "cuda:1", "mps" or "auto".'
        ) from None
    if chosen.type in available and not available[chosen.type]():
        raise SettingsError(
            f'device="{chosen}" needs {chosen.type.upper()}, which PyTorch {torch.__version__} '
            'does not find here. Use device="auto", or install a build and a driver that have it.'
        )
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise SettingsError(f'There is no device "{chosen}". Choose an index below {count}.')
    return chosen


def make_copier(device: Any) -> Copier:
    if device is not None and device.type == "cuda":
        import torch

        return CudaCopier(torch, device)
    return PlainCopier(device)


class PlainCopier:
    def __init__(self, device: Any) -> None:
        self.stays_on_host = device is None or device.type == "cpu"
        self._device = device
        self._buffers = BufferPool()

    def __call__(self, arrays: Sequence[NDArray[Any]]) -> Callable[[], list[Any]]:
        return partial(_hand_over, self._buffers.own(arrays), self._device)


def _hand_over(arrays: list[NDArray[Any]], device: Any) -> list[Any]:
    if device is None:
        return arrays
    tensors = list(map(as_tensor, arrays))
    # MPS is not safe to use from two threads, so other devices are reached from the trainer's.
    return tensors if device.type == "cpu" else [tensor.to(device) for tensor in tensors]


# MERGED: Memory for batches is reused: faulting it in anew would cost as much as receiving them.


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


class BufferPool:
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

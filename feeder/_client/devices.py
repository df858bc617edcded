"""Copies received arrays to where the trainer wants them: NumPy arrays, or tensors on a device."""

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

_GLIBC_BLOCK_BYTES = 31 * 2**20  # just under the largest block size that glibc adapts to
_MIN_POOLED_BYTES = 2**20  # for smaller arrays, the C allocator is as fast as the pool
_MAX_SPARE_BUFFERS = 8  # for each field

# A copier works in two steps. The receiving thread calls it with a batch's arrays. The trainer's
# thread then calls the function that it returned, and gets the copies. Read-only arrays are the
# daemon's shared memory, so the first step must have finished reading them when it returns.
Copier = Callable[[Sequence[NDArray[Any]]], Callable[[], list[Any]]]


def choose_device(device: Any, output: str) -> Any:
    """Check the Loader's `device` argument. Return a torch device, or None for NumPy output."""
    if output == "numpy":
        if device is not None and str(device) not in ("cpu", "auto"):
            raise SettingsError(
                f'output="numpy" cannot be used with the device {device}. Remove `output` or '
                "`device`."
            )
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
        device = next((kind for kind, is_available in available.items() if is_available()), "cpu")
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
            'does not find here. Use device="auto", or install a PyTorch build and a driver that '
            "support it."
        )
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise SettingsError(f'There is no device "{chosen}". Choose an index below {count}.')
    return chosen


def make_copier(device: Any) -> Copier:
    if device is not None and device.type == "cuda":
        import torch

        return CudaCopier(torch, device)
    return NonCudaCopier(device)


class NonCudaCopier:
    """Turns a batch's arrays into NumPy arrays, or into tensors on any device except CUDA."""

    def __init__(self, device: Any) -> None:
        self.stays_on_host = device is None or device.type == "cpu"
        self._device = device
        self._buffers = BufferPool()

    def __call__(self, arrays: Sequence[NDArray[Any]]) -> Callable[[], list[Any]]:
        return partial(_to_device, self._buffers.ensure_writable(arrays), self._device)


def _to_device(arrays: list[NDArray[Any]], device: Any) -> list[Any]:
    if device is None:
        return arrays
    tensors = list(map(as_tensor, arrays))
    # MPS is not safe to use from two threads, so this copy is made on the trainer's thread.
    return tensors if device.type == "cpu" else [tensor.to(device) for tensor in tensors]


def reuse_large_blocks() -> None:
    """Make glibc reuse the memory of ZeroMQ's frames, which saves page faults.

    Once glibc has freed a block, it keeps freed blocks up to that size for reuse. This block is
    never touched, so it takes no memory, and other allocators ignore it.
    """
    np.empty(_GLIBC_BLOCK_BYTES, np.uint8)


class BufferPool:
    """Reuses host memory for batches, because page faults cost as much as receiving a batch.

    Only one thread may take buffers. A buffer returns to the pool by itself, from any thread, when
    its last view is dropped.
    """

    def __init__(self) -> None:
        self._spares: defaultdict[int, deque[memoryview]] = defaultdict(
            lambda: deque(maxlen=_MAX_SPARE_BUFFERS)
        )

    def ensure_writable(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Return a batch's arrays, with a copy in place of each that is read-only or unaligned."""
        return [
            array if array.flags.behaved else self._copy(array, self._spares[field])
            for field, array in enumerate(arrays)
        ]

    def _copy(self, array: NDArray[Any], spares: deque[memoryview]) -> NDArray[Any]:
        if array.nbytes < _MIN_POOLED_BYTES:
            return array.copy()
        buffer = spares.pop() if spares else None
        if buffer is None or len(buffer) < array.nbytes:
            # The extra room is for a larger batch, and takes no memory until it is written.
            buffer = np.empty(array.nbytes * 3 // 2, np.uint8).data
        # The buffer is a memoryview, not an array, so every view of the copy keeps `block` alive.
        block = np.frombuffer(buffer, np.uint8, array.nbytes)
        weakref.finalize(block, spares.append, buffer).atexit = False
        copy = block.view(array.dtype).reshape(array.shape)
        np.copyto(copy, array)
        return copy

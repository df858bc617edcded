"""Copies batches to an NVIDIA GPU in the background, while the trainer computes."""

import ctypes
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger("feeder")

_RELAXED_CAPTURE_MODE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
# Torch hands out the same 32 streams of each priority in turn, and captures graphs on those of the
# default priority. If ours were one of them, a capture could record our copies and not run them.
_STREAM_PRIORITY = -1


class CudaCopier:
    """Copies a batch to a GPU through pinned memory, on a side stream that overlaps compute."""

    def __init__(self, torch: Any, device: Any) -> None:
        """Call this on the trainer's thread, because each thread has its own current device."""
        self._torch = torch
        self._has_index = device.index is not None
        index = device.index if self._has_index else torch.cuda.current_device()
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device, priority=_STREAM_PRIORITY)

    @property
    def is_outdated(self) -> bool:
        """Whether this copier took the current GPU, and the trainer has chosen another since."""
        return not self._has_index and self._torch.cuda.current_device() != self._device.index

    def __call__(self, arrays: Sequence[NDArray[Any]]) -> Callable[[], list[Any]]:
        """Start the copies, on the receiving thread. The trainer's thread calls the result."""
        try:
            with _relaxed_capture_mode():
                return self._start(arrays)
        except RuntimeError as error:
            if not self._is_out_of_memory(error):
                raise
        # The trainer may be at the peak of a step, and will have freed that memory when it asks.
        log.debug(
            "There is not enough memory to prefetch a batch to %s, so it is copied when the "
            "trainer asks for it",
            self._device,
        )
        kept = [array if array.flags.writeable else array.copy() for array in arrays]
        return lambda: self._start(kept)()

    def _start(self, arrays: Sequence[NDArray[Any]]) -> Callable[[], list[Any]]:
        torch = self._torch
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # Torch does not reuse a pinned block until its copy ends, so it is safe to drop it now.
            tensors = [self._pin(array).to(self._device, non_blocking=True) for array in arrays]
            copied = self._stream.record_event()

        def finish() -> list[Any]:
            consumer = torch.cuda.current_stream(self._device)
            consumer.wait_event(copied)
            for tensor in tensors:
                # Otherwise a later copy could reuse this memory before queued kernels have read it.
                tensor.record_stream(consumer)
            return tensors

        return finish

    def _pin(self, array: NDArray[Any]) -> Any:
        dtype = getattr(self._torch, array.dtype.name)
        pinned = self._torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
        # Unlike Tensor.copy_, this wakes none of the trainer's compute threads.
        if array.dtype.name == "bfloat16":  # Torch cannot view this dtype as a NumPy array
            np.copyto(pinned.view(self._torch.int16).numpy(), array.view(np.int16))
        else:
            np.copyto(pinned.numpy(), array)
        return pinned

    def _is_out_of_memory(self, error: RuntimeError) -> bool:
        # A lack of pinned memory has no class of its own.
        return isinstance(error, self._torch.cuda.OutOfMemoryError) or "out of memory" in str(error)


@contextmanager
def _relaxed_capture_mode() -> Iterator[None]:
    """Let this thread allocate memory and query events while another captures a CUDA graph.

    By default, CUDA forbids both to all threads during a capture, and then fails the capture.
    That rule protects graphs that depend on such calls, and no graph depends on ours.
    """
    exchange, mode = _find_mode_exchange(), ctypes.c_int(_RELAXED_CAPTURE_MODE)
    if exchange is None or exchange(ctypes.pointer(mode)) != 0:
        yield
        return
    try:
        yield
    finally:
        exchange(ctypes.pointer(mode))  # the first call left the thread's earlier mode in `mode`


@cache
def _find_mode_exchange() -> Callable[[Any], int] | None:
    """Return the driver's function that swaps a thread's capture mode. Torch does not expose it."""
    try:
        # PyDLL keeps the GIL, which would take far longer to get back than this call takes.
        driver = ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return driver.cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError) as error:  # as with ROCm
        log.debug("Prefetching may disturb the capture of CUDA graphs: %s", error)
        return None

"""Host memory -> GPU, while the trainer's own stream goes on computing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class CudaCopier:
    def __init__(self, torch: Any, device: Any) -> None:
        """Make it on the trainer's thread: each thread has a current device of its own."""
        self._torch = torch
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device)

    def __call__(self, arrays: Sequence[NDArray[Any]]) -> Callable[[], list[Any]]:
        """Start the copies, on the receiving thread. The trainer's thread calls the result."""
        torch = self._torch
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # Torch reuses no pinned block before its copy ends, so they may be dropped at once.
            tensors = [self._pin(array).to(self._device, non_blocking=True) for array in arrays]
            copied = self._stream.record_event()

        def hand_over() -> list[Any]:
            consumer = torch.cuda.current_stream(self._device)
            consumer.wait_event(copied)
            for tensor in tensors:
                # Or a later copy could reuse this memory before queued kernels have read it.
                tensor.record_stream(consumer)
            return tensors

        return hand_over

    def _pin(self, array: NDArray[Any]) -> Any:
        dtype = getattr(self._torch, array.dtype.name)
        pinned = self._torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
        # Unlike Tensor.copy_, this wakes none of the trainer's compute threads.
        if array.dtype.name == "bfloat16":  # which Torch cannot show to NumPy
            np.copyto(pinned.view(self._torch.int16).numpy(), array.view(np.int16))
        else:
            np.copyto(pinned.numpy(), array)
        return pinned

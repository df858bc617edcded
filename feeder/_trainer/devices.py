"""Arrays -> what the trainer asked for: NumPy arrays, or tensors on a device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from feeder._errors import SettingsError
from feeder._trainer.cuda import CudaCopier
from feeder._trainer.memory import Buffers
from feeder._trainer.tensors import as_tensor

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
        self._buffers = Buffers()

    def __call__(self, arrays: Sequence[NDArray[Any]]) -> Callable[[], list[Any]]:
        return partial(_hand_over, self._buffers.own(arrays), self._device)


def _hand_over(arrays: list[NDArray[Any]], device: Any) -> list[Any]:
    if device is None:
        return arrays
    tensors = list(map(as_tensor, arrays))
    # MPS is not safe to use from two threads, so other devices are reached from the trainer's.
    return tensors if device.type == "cpu" else [tensor.to(device) for tensor in tensors]

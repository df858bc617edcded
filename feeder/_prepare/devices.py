"""The devices on which `feeder prepare` runs batched functions."""

import ctypes
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from feeder._features.batched_call import BatchedCall
from feeder._functions.function import UserFunction
from feeder._functions.process import ProcessPool


class Device:
    """A device with one function process, in which each model is loaded once for all streams."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._processes = ProcessPool()
        self._functions: dict[str, UserFunction] = {}

    def function(self, call: BatchedCall) -> UserFunction:
        if call.model_key not in self._functions:
            self._functions[call.model_key] = call.code.on_device(self.name, self._processes)
        return self._functions[call.model_key]


class DevicePool:
    """Lends each device to one worker thread at a time. The others read their clips meanwhile."""

    def __init__(self, names: Sequence[str], stopping: threading.Event) -> None:
        self._stopping = stopping
        self._idle: SimpleQueue[Device] = SimpleQueue()
        for name in names:
            self._idle.put(Device(name))

    @contextmanager
    def lend(self) -> Iterator[Device]:
        """Raises `CancelledError` if the run was stopped during the wait."""
        device = self._idle.get()
        try:
            if self._stopping.is_set():
                raise CancelledError
            yield device
        finally:
            self._idle.put(device)


def default_devices() -> list[str]:
    """Every visible NVIDIA GPU, or else the CPU. It asks the driver, so it needs no framework."""
    count = ctypes.c_int()
    with suppress(OSError):
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.pointer(count))
    return [f"cuda:{number}" for number in range(count.value)] or ["cpu"]

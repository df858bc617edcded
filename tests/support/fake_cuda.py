"""A fake of the CUDA calls that a copier makes. It shows their order, not that a race is absent."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from feeder._client import cuda, session

GLOBAL_MODE, RELAXED_MODE = 0, 2

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def install_fake_cuda(monkeypatch, device="cuda"):
    """Make every Loader copy its batches to this device of a fake torch, which is returned."""
    fake = FakeTorch()
    monkeypatch.setattr(cuda, "_find_mode_exchange", lambda: fake.exchange_capture_mode)
    monkeypatch.setattr(
        session, "make_copier", lambda _: cuda.CudaCopier(fake, torch.device(device))
    )
    return fake


class FakeTorch:
    """Records each CUDA call that a copier makes, with its thread and stream."""

    device = torch.device

    def __init__(self):
        self.calls = []
        self.stream_priorities = []
        self.current_device = 3  # of the main thread; any other starts on 0
        self.before_allocation = lambda kind: None  # called with "host" or "gpu"
        self._local = threading.local()
        self._side = SimpleNamespace(record_event=self._record_event)
        self.consumer = SimpleNamespace(wait_event=lambda event: self.record("wait", event))
        self.cuda = SimpleNamespace(
            OutOfMemoryError=torch.cuda.OutOfMemoryError,
            current_device=self._current_device,
            Stream=self._make_stream,
            device=lambda device: self._setting("device", device.index),
            stream=lambda stream: self._setting("on_side", stream is self._side),
            current_stream=lambda device: self.consumer,
        )

    def __getattr__(self, dtype):
        return dtype

    @property
    def capture_mode(self):
        return getattr(self._local, "capture_mode", GLOBAL_MODE)

    def exchange_capture_mode(self, mode):
        self._local.capture_mode, mode[0] = mode[0], self.capture_mode
        return 0

    def fail_with(self, error):
        """Make every allocation raise `error`, until this is called with None."""

        def allocate(kind):
            if error:
                raise error

        self.before_allocation = allocate

    def record(self, what, subject):
        context = getattr(self._local, "device", None), getattr(self._local, "on_side", None)
        self.calls.append((threading.current_thread().name, what, subject, *context))

    def empty(self, shape, dtype, device, pin_memory):
        assert pin_memory
        self.before_allocation("host")
        host = np.empty(shape, dtype)
        return SimpleNamespace(numpy=lambda: host, to=lambda *a, **k: self._copy(host, *a, **k))

    def _copy(self, host, device, non_blocking):
        assert (str(device), non_blocking) == (f"cuda:{self._local.device}", True)
        self.before_allocation("gpu")
        outer = self

        class OnDevice(np.ndarray):
            """An array that acts as a tensor on the GPU."""

            gpu = device.index

            def record_stream(self, stream):
                assert stream is outer.consumer
                outer.record("record_stream", id(self))

        tensor = host.copy().view(OnDevice)
        self.record("copy", id(tensor))
        return tensor

    def _current_device(self):
        return self.current_device if threading.current_thread() is threading.main_thread() else 0

    def _make_stream(self, device, priority=0):
        self.stream_priorities.append(priority)
        return self._side

    def _record_event(self):
        self.record("event", event := object())
        return event

    @contextlib.contextmanager
    def _setting(self, name, value):
        setattr(self._local, name, value)
        try:
            yield
        finally:
            delattr(self._local, name)

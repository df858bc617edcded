"""Copying batches to a GPU: the order of calls with a fake torch, and the results on a real GPU."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from feeder import Loader
from feeder._client import session
from feeder._client.devices import CudaCopier
from tests.support.batches import summary, unbroken

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


class FakeTorch:
    """Records each CUDA call that a copier makes, with its thread and stream."""

    device = torch.device

    def __init__(self):
        self.calls = []
        self._local = threading.local()
        side = SimpleNamespace(record_event=self._record_event)
        self.consumer = SimpleNamespace(wait_event=lambda event: self.record("wait", event))
        self.cuda = SimpleNamespace(
            current_device=lambda: 3,
            Stream=lambda device: side,
            device=lambda device: self._setting("device", device.index),
            stream=lambda stream: self._setting("on_side", stream is side),
            current_stream=lambda device: self.consumer,
        )

    def __getattr__(self, dtype):
        return dtype

    def record(self, what, subject):
        context = getattr(self._local, "device", None), getattr(self._local, "on_side", None)
        self.calls.append((threading.current_thread().name, what, subject, *context))

    def empty(self, shape, dtype, device, pin_memory):
        assert pin_memory
        host = np.empty(shape, dtype)
        return SimpleNamespace(numpy=lambda: host, to=lambda *a, **k: self._copy(host, *a, **k))

    def _copy(self, host, device, non_blocking):
        assert (str(device), non_blocking) == ("cuda:3", True)
        outer = self

        class OnDevice(np.ndarray):
            """An array that acts as a tensor on the GPU."""

            def record_stream(self, stream):
                assert stream is outer.consumer
                outer.record("record_stream", id(self))

        tensor = host.copy().view(OnDevice)
        self.record("copy", id(tensor))
        return tensor

    def _record_event(self):
        self.record("event", event := object())
        return event

    @contextlib.contextmanager
    def _setting(self, name, value):
        setattr(self._local, name, value)
        yield
        delattr(self._local, name)


def test_the_order_of_operations(daemon, monkeypatch):
    expected, fake = unbroken(daemon.address), FakeTorch()
    copier = CudaCopier(fake, torch.device("cuda"))
    monkeypatch.setattr(session, "make_copier", lambda device: copier)
    with Loader(daemon.address, prefetch=1) as loader:
        batch = next(iter(loader))
    assert summary(batch) == expected[0]

    tensors = [id(tensor) for tensor in (*batch.values(), batch.repeated)]
    event = fake.calls[len(tensors)][2]
    assert fake.calls[: len(tensors) + 1] == [
        *(("feeder-receiver", "copy", tensor, 3, True) for tensor in tensors),
        ("feeder-receiver", "event", event, 3, True),
    ]
    assert [call for call in fake.calls if call[0] == "MainThread"] == [
        ("MainThread", "wait", event, None, None),
        *(("MainThread", "record_stream", tensor, None, None) for tensor in tensors),
    ]


@needs_gpu
@pytest.mark.cuda
def test_values_stay_intact_while_the_trainer_lags(daemon):
    with Loader(daemon.address, "crops", device="cuda", prefetch=8) as loader:
        late_copies = []
        for _ in range(4):
            for batch in loader:
                # The GPU reads the batch long after Python has dropped it and gone on.
                torch.cuda._sleep(20_000_000)
                late_copies.append(batch["wav"].clone())
    with Loader(daemon.address, "crops") as loader:
        expected = [batch["wav"] for _ in range(4) for batch in loader]
    assert all(torch.equal(a.cpu(), b) for a, b in zip(late_copies, expected, strict=True))


@needs_gpu
@pytest.mark.cuda
def test_the_copy_overlaps_compute():
    copier, array = CudaCopier(torch, torch.device("cuda")), np.ones(2**24, np.float32)
    copier([array])  # first allocations may synchronise the device
    torch.cuda.synchronize()

    torch.cuda._sleep(10_000_000_000)
    computed = torch.cuda.current_stream().record_event()
    finish = copier([array])
    copier._stream.synchronize()
    assert not computed.query()
    assert finish()[0].sum().item() == 2**24

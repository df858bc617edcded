"""Copying batches to a GPU: the order of calls with a fake torch, and the results on a real GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from feeder import Loader
from feeder._client import cuda
from feeder._client.cuda import CudaCopier
from tests.support.batches import run, summary, unbroken
from tests.support.fake_cuda import GLOBAL_MODE, RELAXED_MODE, install_fake_cuda, needs_gpu

NO_GPU_MEMORY = torch.cuda.OutOfMemoryError("Tried to allocate 2 GiB")
NO_PINNED_MEMORY = RuntimeError("CUDA error: out of memory")


@pytest.fixture(scope="module")
def expected(daemon):
    """Two epochs, as a Loader without the fake gives them."""
    return unbroken(daemon.address, epochs=2)


@pytest.fixture
def fake(monkeypatch):
    return install_fake_cuda(monkeypatch)


def test_the_order_of_operations(daemon, expected, fake):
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


def test_prefetching_goes_on_while_a_graph_is_captured(daemon, expected, fake):
    def refuse_as_cuda_does(_):
        if fake.capture_mode != RELAXED_MODE:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    fake.before_allocation = refuse_as_cuda_does
    with Loader(daemon.address) as loader:
        assert run(loader, 2) == expected
    assert fake.stream_priorities == [-1]  # graphs are captured on streams of priority 0

    CudaCopier(fake, torch.device("cuda"))([np.ones(1)])
    assert fake.capture_mode == GLOBAL_MODE


@pytest.mark.parametrize("exchange", [None, lambda mode: 1], ids=["absent", "failing"])
def test_batches_come_without_the_driver_s_capture_modes(
    daemon, expected, fake, monkeypatch, exchange
):
    monkeypatch.setattr(cuda, "_find_mode_exchange", lambda: exchange)
    with Loader(daemon.address) as loader:
        assert run(loader, 2) == expected


@pytest.mark.parametrize(("place", "error"), [("gpu", NO_GPU_MEMORY), ("host", NO_PINNED_MEMORY)])
def test_a_passing_lack_of_memory_loses_no_batch(daemon, expected, fake, transport, place, error):
    attempts = []

    def fail_in_the_background(kind):
        if kind == place and threading.current_thread() is not threading.main_thread():
            attempts.append(kind)
            if len(attempts) % 8 == 0:  # in the middle of some batches
                raise error

    fake.before_allocation = fail_in_the_background
    with Loader(daemon.address) as loader:
        assert run(loader, 2) == expected
    assert {call[0] for call in fake.calls if call[1] == "copy"} == {
        "MainThread",
        "feeder-receiver",
    }


def test_a_retry_does_not_read_the_daemon_s_memory_again(fake):
    shared = np.arange(4)
    (view := shared.view()).flags.writeable = False
    fake.fail_with(NO_GPU_MEMORY)
    finish = CudaCopier(fake, torch.device("cuda"))([view])
    shared[:] = 0
    fake.fail_with(None)
    assert finish()[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("error", [NO_GPU_MEMORY, RuntimeError("CUDA error: unknown error")])
def test_a_lasting_error_reaches_the_trainer_and_keeps_the_position(daemon, expected, fake, error):
    seen = []
    with Loader(daemon.address, prefetch=1) as loader:
        batches = iter(loader)
        seen.append(summary(next(batches)))
        fake.fail_with(error)
        with pytest.raises(type(error), match=str(error)):
            seen.extend(map(summary, batches))
        fake.fail_with(None)
        loader.load_state_dict(loader.state_dict())
        assert seen + run(loader, 2) == expected


@pytest.mark.parametrize(("device", "gpu"), [("cuda", 1), ("cuda:2", 2)])
def test_the_gpu_is_chosen_at_the_first_batch_and_kept(daemon, monkeypatch, device, gpu):
    fake = install_fake_cuda(monkeypatch, device)
    with Loader(daemon.address) as loader:
        assert len(loader) > len(loader.info["speakers"])
        fake.current_device = 1
        next(iter(loader))
        fake.current_device = 0
        assert {batch["mel"].gpu for batch in loader} == {gpu}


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


@needs_gpu
@pytest.mark.cuda
def test_a_graph_is_captured_while_another_thread_copies():
    copier, array = CudaCopier(torch, torch.device("cuda")), np.ones(2**26, np.float32)
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
        counter += 1
        finish = thread.submit(copier, [array]).result()
    graph.replay()
    assert counter.item() == 1
    assert finish()[0].eq(1).all()


@needs_gpu
@pytest.mark.cuda
def test_a_copy_to_a_full_gpu_is_made_when_memory_is_free_again():
    copier, array = CudaCopier(torch, torch.device("cuda")), np.ones(2**27, np.float32)
    torch.cuda.empty_cache()
    filling = torch.empty(torch.cuda.mem_get_info()[0] - 2**28, dtype=torch.uint8, device="cuda")
    failures = torch.cuda.memory_stats()["num_ooms"]
    finish = copier([array])
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    del filling
    assert finish()[0].eq(1).all()

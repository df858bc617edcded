"""`feeder check-gpu`, with the CPU in place of a GPU, and with copiers that damage batches."""

import itertools
import re

import pytest
import torch

from feeder._cli import main
from feeder._client.devices import make_copier
from feeder._tools import transfer
from tests.support.fake_cuda import needs_gpu

SMALL = transfer.Workload(batches=10, batch_bytes=8000, step_seconds=0.001, matrix_size=16)


@pytest.fixture
def check_gpu(capsys):
    """Runs the command, and returns its exit code and what it printed."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["check-gpu", *arguments])
        return ended.value.code, re.sub(" +", " ", "".join(capsys.readouterr()))

    return run


@pytest.fixture
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(transfer, "find_gpu", lambda name: (torch.device("cpu"), "no GPU"))
    monkeypatch.setattr(transfer, "Workload", lambda: SMALL)


def test_it_says_so_when_there_is_no_gpu(check_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, printed = check_gpu()
    assert code == 1
    assert re.fullmatch(r"Error: Nothing was checked, as PyTorch \S+ finds no GPU .*\n", printed)


@pytest.mark.parametrize(
    ("device", "message"), [("cpu", "not a CUDA device"), ("cuda:1", "index below 1")]
)
def test_a_wrong_device_is_refused(check_gpu, monkeypatch, device, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    code, printed = check_gpu("--device", device)
    assert code == 1
    assert message in printed


def test_a_sound_copier_passes(check_gpu, on_the_cpu):
    code, printed = check_gpu()
    assert code == 0
    assert "Bytes checked 60,000\nWrong bytes 0\n" in printed
    assert "All 10 batches arrived intact" in printed


def test_each_wrong_byte_is_counted(check_gpu, on_the_cpu, monkeypatch):
    copier, numbers = make_copier(torch.device("cpu")), itertools.count()

    def damaging(arrays):
        (tensor,) = copier(arrays)()
        if next(numbers) in (0, 9):
            tensor[[0, 77, -1]] ^= 1
        return lambda: [tensor]

    monkeypatch.setattr(transfer, "make_copier", lambda device: damaging)
    code, printed = check_gpu()
    assert code == 1
    assert "Wrong bytes 6\n" in printed
    assert "FAILED: 2 of 10 batches" in printed


def test_memory_that_is_reused_during_a_step_is_found(monkeypatch):
    copier, taken, multiply = make_copier(torch.device("cpu")), [], torch.mm

    def remembering(arrays):
        finish = copier(arrays)
        return lambda: taken.extend(finish()) or taken[-1:]

    def overwriting(*matrices):
        if len(taken) == 3:
            taken[-1].zero_()
        return multiply(*matrices)

    monkeypatch.setattr(transfer, "make_copier", lambda device: remembering)
    monkeypatch.setattr(torch, "mm", overwriting)
    assert transfer.verify_transfer(torch.device("cpu"), SMALL).wrong_batches == 1


@pytest.mark.parametrize(("fed", "share"), [(9, "100%"), (11, "75%"), (14, "0%"), (20, "0%")])
def test_the_hidden_share_and_a_failed_capture(check_gpu, on_the_cpu, monkeypatch, fed, share):
    report = transfer.TransferReport(1, 1, 0, 0, 4, 10, fed, capture_error="not permitted")
    monkeypatch.setattr(transfer, "verify_transfer", lambda *_: report)
    code, printed = check_gpu()
    assert code == 1
    assert f"Copy time hidden by the step {share}\n" in printed
    assert ("Most of the copy did not overlap" in printed) == (share == "0%")
    assert "broke the capture of a CUDA graph: not permitted" in printed


@needs_gpu
@pytest.mark.cuda
def test_it_passes_on_a_gpu(check_gpu):
    code, printed = check_gpu()
    assert code == 0, printed

"""Tests the Loader's copy to a device: its bytes, how well it overlaps, and graph capture."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._client.devices import Copier, choose_device, make_copier
from feeder._core.errors import SettingsError

_PREFETCH = 4
_MAX_LAG_STEPS = 8  # each step that the GPU lags behind keeps a batch's memory in use


class Workload(NamedTuple):
    """The size of the test. A step is long enough to hide both the pinning and the copy."""

    batches: int = 64
    batch_bytes: int = 64 * 2**20
    step_seconds: float = 0.05
    matrix_size: int = 2048


class TransferReport(NamedTuple):
    """What the test found. The times are medians, in seconds."""

    batches: int
    checked_bytes: int
    wrong_batches: int
    wrong_bytes: int
    copy_seconds: float  # one copy from pinned memory, with nothing else running
    step_seconds: float  # one step without any copy
    fed_step_seconds: float  # one step that also takes a prefetched batch
    capture_error: str | None  # None if a CUDA graph was captured, or if the device has no graphs

    @property
    def hidden_share(self) -> float:
        """The share of the copy's time that does not make a step longer."""
        added = self.fed_step_seconds - self.step_seconds
        return min(max(1 - added / self.copy_seconds, 0.0), 1.0)


def find_gpu(name: str) -> tuple[Any, str]:
    """Return the CUDA device of this name, and a description. Raise an error if there is none."""
    if not find_spec("torch"):
        raise SettingsError("Nothing was checked, as PyTorch is missing. Run `pip install torch`.")
    import torch

    if not torch.cuda.is_available():
        raise SettingsError(
            f"Nothing was checked, as PyTorch {torch.__version__} finds no GPU here. Run this on a "
            "host with an NVIDIA GPU, its driver, and a CUDA build of PyTorch."
        )
    if not name.startswith("cuda"):
        raise SettingsError(f"--device {name} is not a CUDA device. Use `cuda` or `cuda:1`.")
    device = choose_device(name, "torch")
    if device.index is not None:
        torch.cuda.set_device(device)
    return device, f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}"


def verify_transfer(device: Any, workload: Workload) -> TransferReport:
    """Copy generated batches as a Loader does, while the device multiplies matrices."""
    import torch

    test = _TransferTest(torch, device, workload)
    return TransferReport(
        workload.batches,
        *test.count_wrong_bytes(),
        *test.time_steps(),
        test.capture_graph() if device.type == "cuda" else None,
    )


class _TransferTest:
    """The data, the load and the copier that all parts of the test share."""

    def __init__(self, torch: Any, device: Any, workload: Workload) -> None:
        self._torch, self._device, self._workload = torch, device, workload
        self._copier: Copier = make_copier(device)
        self._data = np.random.default_rng(0).integers(0, 256, workload.batch_bytes, np.uint8)
        self._matrix = torch.ones(workload.matrix_size, workload.matrix_size, device=device)
        self._products = 8
        self._compute()  # the first product loads libraries
        seconds = self._median_seconds(self._compute, 5) / self._products
        self._products = max(1, round(workload.step_seconds / seconds))

    def count_wrong_bytes(self) -> tuple[int, int, int]:
        """Return the number of bytes checked, of wrong batches, and of wrong bytes."""
        torch, count, most = self._torch, self._workload.batches, self._workload.batch_bytes
        sizes = [most - most * (number % 5) // 8 for number in range(count)]
        # Like the daemon's shared memory, this is overwritten as soon as the copier returns.
        shared = np.empty_like(self._data)

        def make(number: int) -> NDArray[Any]:
            size = sizes[number]
            np.bitwise_xor(self._data[:size], np.uint8(number % 256), out=shared[:size])
            return shared[:size]

        data, wrong = torch.from_numpy(self._data).to(self._device), []
        for number, batch in enumerate(self._prefetch(make, count)):
            expected = data[: sizes[number]] ^ (number % 256)
            # The first reading finds a copy that has not ended. The second comes long after Python
            # has dropped the batch, and finds memory that was reused too early.
            differs = batch != expected
            self._compute()
            wrong.append(torch.count_nonzero(differs | (batch != expected)))
            if (number + 1) % _MAX_LAG_STEPS == 0:
                self._synchronize()
        counts = [int(each) for each in wrong]
        return sum(sizes), sum(map(bool, counts)), sum(counts)

    def time_steps(self) -> tuple[float, float, float]:
        """Return the seconds of a copy alone, of a step alone, and of a step with a batch."""
        count = max(1, self._workload.batches // 2)
        host = self._torch.from_numpy(self._data)
        host = host.pin_memory() if self._device.type == "cuda" else host
        copy = self._median_seconds(lambda: host.to(self._device, copy=True), count)

        before = self._median_seconds(self._compute, count)
        batches = self._prefetch(lambda _: self._data, count + _PREFETCH)

        def fed_step() -> None:
            next(batches)
            self._compute()

        fed = self._median_seconds(fed_step, count)
        deque(batches, maxlen=0)  # the last steps start no copy, so they are not timed
        # A GPU slows down as it warms up, so the step alone is timed on both sides.
        return copy, (before + self._median_seconds(self._compute, count)) / 2, fed

    def capture_graph(self) -> str | None:
        """Copy a batch on another thread during the capture of a CUDA graph. Return any error."""
        torch = self._torch
        graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device=self._device)
        # No cached block is this large, so the copier has to allocate on the host and on the GPU.
        array = np.tile(self._data, 3)
        try:
            with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
                counter += 1
                finish = thread.submit(self._copier, [array]).result()
            graph.replay()
            is_right = counter.item() == 1 and np.array_equal(finish()[0].cpu().numpy(), array)
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        return None if is_right else "the graph or the batch gave wrong values"

    def _prefetch(self, make: Callable[[int], NDArray[Any]], count: int) -> Iterator[Any]:
        """Yield `count` batches, whose copies another thread starts ahead of time."""

        def start(number: int) -> Callable[[], list[Any]]:
            array = make(number).view()
            array.flags.writeable = False
            return self._copier([array])

        started: deque[Future[Callable[[], list[Any]]]] = deque()
        with ThreadPoolExecutor(1) as thread:
            for number in range(count + _PREFETCH):
                if number < count:
                    started.append(thread.submit(start, number))
                if number >= _PREFETCH:
                    yield started.popleft().result()()[0]

    def _compute(self) -> None:
        for _ in range(self._products):
            self._torch.mm(self._matrix, self._matrix)

    def _median_seconds(self, work: Callable[[], object], count: int) -> float:
        seconds = []
        self._synchronize()
        for _ in range(count):
            began = time.perf_counter()
            work()
            self._synchronize()
            seconds.append(time.perf_counter() - began)
        return statistics.median(seconds)

    def _synchronize(self) -> None:
        """Wait for the trainer's stream, as reading a loss does. Copies on others go on."""
        if self._device.type == "cuda":
            self._torch.cuda.current_stream(self._device).synchronize()

"""Times one daemon by acting as trainers whose steps take no time."""

import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from feeder._client.connection import Connection
from feeder._client.devices import Copier, make_copier, reuse_large_blocks
from feeder._client.dispatcher import PendingRequest, Response
from feeder._core.errors import SettingsError
from feeder._stream.stream import Stream
from feeder._tools.bench.daemon import BenchmarkDaemon
from feeder._tools.lengths import stream_seconds, stream_tokens
from feeder._wire.frames import Frame, decode_arrays
from feeder._wire.messages import (
    BatchReply,
    BatchRequest,
    DaemonStatus,
    StatusReply,
    StatusRequest,
)

MEGABYTE = 2**20

_TIMEOUT_SECONDS = 300
# One receiving thread cannot copy all that a large host builds, and no real job asks it to.
_WORKERS_PER_RECEIVER = 4
# After the trial, up to this many batches are requested one at a time, to measure their latency.
_LATENCY_BATCHES = 15
_LATENCY_TIME_SHARE = 0.2  # those batches get at most this share of the trial's time


class TrialResult(Struct, frozen=True, kw_only=True):
    """The speed of a daemon in one benchmark run, with a given worker count and transport.

    The field names are keys of `feeder bench --json`.
    """

    workers: int
    transport: Literal["memory", "socket"]
    encrypted: bool
    seconds: float
    batches: int
    batches_per_second: float
    audio_seconds_per_second: float
    mb_per_second: float
    worker_load: float
    stage_seconds: dict[str, float]  # per batch
    first_reads: float  # the share of the trial's clips that this command had not read before
    disk_mb: float | None  # read from outside the page cache; None if the system does not tell
    unreadable_clips: int
    tokens_per_second: float | None = None  # without padding


class ReadCounts(NamedTuple):
    """The audio seconds, clips and first-time clips that a benchmark trial has read."""

    audio_seconds: float
    clips: int
    new_clips: int  # the clips that no earlier batch had


class BatchSequence:
    """Gives `feeder bench` the next unused batch number, so that trials read different clips.

    A trial therefore reads other clips than the trial before it, as long as unread clips remain.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._epoch = epoch = stream.epoch()
        began = time.perf_counter()
        self._plan = plan = stream.plan(epoch)
        self.plan_seconds = time.perf_counter() - began
        self.steps = plan.steps
        if not self.steps:
            raise SettingsError(
                f"The stream `{stream.config.name}` has no batches. Run `feeder check` to see why."
            )
        self.largest_bytes = max(
            stream.job(epoch, plan, step, rank).nbytes
            for step, rank in plan.largest(stream.lengths)
        )
        self.taken = self.tokens_read = 0
        self.tokens = stream_tokens(stream)
        self._seconds = stream_seconds(stream)
        self._was_read = np.zeros(len(stream.seconds), dtype=bool)

    def take(self) -> int:
        """Returns the number of the next batch."""
        self.taken += 1
        return self.taken - 1

    def request(self, number: int) -> BatchRequest:
        epoch, step = divmod(number, self.steps)
        return BatchRequest(self._stream.epoch(epoch), step, 0)

    def mark_read(self, numbers: Iterable[int]) -> ReadCounts:
        """Records that these batches were read. It plans epochs, so do not call it while timing."""
        seconds, rows, new_clips = 0.0, 0, 0
        for request in map(self.request, numbers):
            if request.epoch != self._epoch:
                self._epoch, self._plan = request.epoch, self._stream.plan(request.epoch)
            clips = self._plan.rows(request.step, request.rank).clips
            seconds += float(self._seconds[clips].sum())
            self.tokens_read += int(self.tokens.values[clips].sum()) if self.tokens else 0
            rows += len(clips)
            new_clips += len(np.unique(clips[~self._was_read[clips]]))
            self._was_read[clips] = True
        return ReadCounts(seconds, rows, new_clips)


def run_trial(
    daemon: BenchmarkDaemon, workers: int, batches: BatchSequence, seconds: float
) -> TrialResult:
    reuse_large_blocks()
    with ExitStack() as stack:
        connect = partial(
            Connection, [daemon.address], daemon.keys, _TIMEOUT_SECONDS, daemon.check_alive
        )
        count = -(-workers // _WORKERS_PER_RECEIVER)
        client = _TrialClient(
            [stack.enter_context(closing(connect())) for _ in range(count)], batches
        )
        prefetch = 2 * workers + 2

        # The untimed warm-up finishes compiling, plans the epoch and touches the queue's pages.
        warm_up = [batches.take() for _ in range(prefetch)]
        client.receive(warm_up, prefetch)
        batches.mark_read(warm_up)

        before, disk_before, first = client.status(), daemon.disk_bytes(), batches.taken
        began = time.perf_counter()
        numbers = _take_for(seconds, iter(batches.take, None), at_least=prefetch)
        responses = client.receive(numbers, prefetch)
        elapsed = time.perf_counter() - began
        after, disk_after = client.status(), daemon.disk_bytes()

        # A prefetched batch also waits behind others, so latency is timed with single requests.
        timed = range(first, batches.taken)
        again = _take_for(seconds * _LATENCY_TIME_SHARE, timed[-_LATENCY_BATCHES:], at_least=1)
        latencies = [response.seconds for response in client.receive(again, prefetch=1)]

    tokens_before = batches.tokens_read
    counts = batches.mark_read(timed)
    tokens = batches.tokens_read - tokens_before
    work = {name: spent - before.stage_seconds[name] for name, spent in after.stage_seconds.items()}
    batch_planning = statistics.median(each["planning"] for each in latencies)
    stages = {
        "planning": batches.plan_seconds / batches.steps + batch_planning,
        **{name: spent / len(timed) for name, spent in work.items()},
        "handover": statistics.median(each["network"] + each["copy"] for each in latencies),
    }
    disk_mb = None
    if disk_before is not None and disk_after is not None:
        disk_mb = (disk_after - disk_before) / MEGABYTE
    return TrialResult(
        workers=after.workers,
        transport="memory" if after.batches_lent > before.batches_lent else "socket",
        encrypted=daemon.keys is not None,
        seconds=elapsed,
        batches=len(timed),
        batches_per_second=len(timed) / elapsed,
        audio_seconds_per_second=counts.audio_seconds / elapsed,
        mb_per_second=sum(response.value for response in responses) / MEGABYTE / elapsed,
        worker_load=sum(work.values()) / (workers * elapsed),
        stage_seconds=stages,
        first_reads=counts.new_clips / counts.clips,
        disk_mb=disk_mb,
        unreadable_clips=len(after.bad_clips),
        tokens_per_second=tokens / elapsed if batches.tokens else None,
    )


def _take_for(seconds: float, numbers: Iterable[int], at_least: int) -> Iterator[int]:
    """Yields numbers until the time is up. It never takes a number that it does not yield."""
    deadline = time.perf_counter() + seconds
    for count, number in enumerate(numbers, 1):
        yield number
        if count >= at_least and time.perf_counter() >= deadline:
            return


class _TrialClient:
    """Requests batches from a benchmarked daemon over several connections, and copies them."""

    def __init__(self, connections: list[Connection], batches: BatchSequence) -> None:
        self._receivers = [(connection, make_copier(None)) for connection in connections]
        self._batches = batches

    def status(self) -> DaemonStatus:
        connection, _ = self._receivers[0]
        reply: StatusReply = connection.wait(connection.submit(StatusRequest(), StatusReply)).value
        return reply.status

    def receive(self, numbers: Iterable[int], prefetch: int) -> list[Response]:
        """Keeps `prefetch` requests in flight. A response's value is its batch's size in bytes."""
        in_flight: deque[tuple[Connection, PendingRequest]] = deque()
        responses = []
        for number in numbers:
            connection, copier = self._receivers[number % len(self._receivers)]
            request = self._batches.request(number)
            pending = connection.submit(request, BatchReply, unpack=partial(_copy_batch, copier))
            in_flight.append((connection, pending))
            if len(in_flight) == prefetch:
                responses.append(Connection.wait(*in_flight.popleft()))
        return responses + [connection.wait(pending) for connection, pending in in_flight]


def _copy_batch(copier: Copier, reply: BatchReply, frames: list[Frame]) -> int:
    """Copies a batch as a trainer would, and returns its size in bytes."""
    return sum(array.nbytes for array in copier(decode_arrays(reply, frames))())

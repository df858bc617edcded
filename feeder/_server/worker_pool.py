"""Builds batches on worker threads, in the order that the scheduler chooses."""

import asyncio
import contextlib
import logging
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from feeder._core.arrays import Bytes
from feeder._core.errors import SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._server.arena import ALIGNMENT, Arena, BlockAllocator
from feeder._server.scheduler import BuildAction, QueueEntry, ScheduledRequest, Scheduler
from feeder._server.shared_memory import SharedMemory
from feeder._stream.stream import BatchJob, BuiltBatch
from feeder._wire.frames import encode_batch
from feeder._wire.limits import MAX_BATCH_BYTES
from feeder._wire.messages import BatchReply, MemorySpan

log = logging.getLogger("feeder")

_MEGABYTE = 2**20
_PADDING_BYTES = 16 * ALIGNMENT  # added to a batch's size, so that its arrays can be aligned
_FAST_BUILD_SECONDS = 0.004


class EncodedBatch(NamedTuple):
    """A batch that is ready to send: its reply header, and its arrays as frames of bytes."""

    header: BatchReply  # without `id`, `seconds` and `lease`, which differ between requests
    frames: list[Bytes]
    spans: list[MemorySpan | None]  # where each frame is in the arena; None if it is outside
    is_shareable: bool


# Receives the batch or the error of its build, and the seconds that the request took, by cause.
BatchCallback = Callable[[EncodedBatch | BaseException, dict[str, float]], None]


@dataclass
class _SubmittedJob:
    """A batch job that was submitted to the pool, with the callback for its result."""

    stream_name: str
    job: BatchJob
    on_done: BatchCallback
    submitted_at: float


@dataclass
class _BuildTask:
    """What a worker thread needs to build one batch: the job, and the memory to build it in."""

    entry: QueueEntry
    stream_name: str
    job: BatchJob
    block: Bytes | None  # None if the arena had no room


@dataclass
class _BuildResult:
    """What a worker thread returns: the batch or the error, and the time spent in each stage."""

    batch: EncodedBatch | BaseException
    stage_seconds: dict[str, float]


class WorkerPool:
    """Builds the requested batches on threads, and passes each one to its request's callback.

    Call it only from the event loop. It uses callbacks because they cost each batch fewer
    iterations of the loop than asyncio tasks do.
    """

    def __init__(
        self, workers: int, capacity: int, cache_sent: bool, shared: SharedMemory | None
    ) -> None:
        self.workers = workers
        self._arena = Arena(capacity, shared)
        self.scheduler = Scheduler(capacity, workers, cache_sent, self._arena.has_free_block)
        self.stage_seconds = Stopwatch().seconds
        self.batches_built: Counter[str] = Counter()  # by stream
        self._loop = asyncio.get_running_loop()
        self._tasks: queue.SimpleQueue[_BuildTask | None] = queue.SimpleQueue()
        self._submitted: dict[ScheduledRequest, _SubmittedJob] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._last_build_seconds: dict[str, float] = {}  # by stream
        self._warned_streams: set[str] = set()
        self._is_dispatching = self._is_closed = False
        self._thread_count = 0

    def submit(
        self,
        client: bytes,
        request_id: int,
        stream_name: str,
        key: Hashable,
        job: BatchJob,
        should_cache: bool,
        on_done: BatchCallback,
    ) -> ScheduledRequest:
        """Queues a request, whose batch stays reserved until `release`. Call `dispatch` next."""
        self._check_size(stream_name, job.nbytes)
        is_fast = self._last_build_seconds.get(stream_name, math.inf) < _FAST_BUILD_SECONDS
        nbytes = job.nbytes + _PADDING_BYTES
        request = self.scheduler.submit(client, request_id, key, nbytes, should_cache, is_fast)
        self._submitted[request] = _SubmittedJob(stream_name, job, on_done, time.monotonic())
        return request

    def release(self, request: ScheduledRequest) -> None:
        """Removes a request that is finished or cancelled. Call `dispatch` next."""
        del self._submitted[request]
        self.scheduler.release(request)

    def dispatch(self) -> None:
        """Starts all builds and delivers all batches that the scheduler now allows."""
        if self._is_dispatching or self._is_closed:  # a callback may call this again
            return
        self._is_dispatching = True
        try:
            while self._run_next_action():
                pass
        finally:
            self._is_dispatching = False
        if self._timer:
            self._timer.cancel()
        deadline = self.scheduler.deadline
        self._timer = None if deadline is None else self._loop.call_at(deadline, self.dispatch)

    def close(self) -> None:
        self._is_closed = True
        for _ in range(self._thread_count):
            self._tasks.put(None)

    def _run_next_action(self) -> bool:
        if (action := self.scheduler.next_action(self._loop.time())) is None:
            return False
        submitted = self._submitted[action.request]
        if isinstance(action, BuildAction):
            self._start_build(action.entry, submitted)
        else:
            elapsed = time.monotonic() - submitted.submitted_at
            seconds = _seconds_by_cause(elapsed, action.result, action.request)
            submitted.on_done(action.result.batch, seconds)
        return True

    def _start_build(self, entry: QueueEntry, submitted: _SubmittedJob) -> None:
        block = self._arena.allocate(entry.nbytes)
        while block is None and self.scheduler.evict_oldest():
            block = self._arena.allocate(entry.nbytes)
        self._tasks.put(_BuildTask(entry, submitted.stream_name, submitted.job, block))
        if self._thread_count < self.workers - self.scheduler.idle_workers:
            name = f"feeder-worker_{self._thread_count}"
            threading.Thread(target=self._worker_loop, name=name).start()
            self._thread_count += 1

    def _worker_loop(self) -> None:
        while task := self._tasks.get():
            # The event loop empties this list, so that this thread keeps no view of the block.
            done = [(task.entry, task.stream_name, _build(task.job, self._arena, task.block))]
            del task
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._finish_build, done)

    def _finish_build(self, done: list[tuple[QueueEntry, str, _BuildResult]]) -> None:
        entry, stream_name, result = done.pop()
        for stage, seconds in result.stage_seconds.items():
            self.stage_seconds[stage] += seconds
        self.batches_built[stream_name] += 1
        shareable = isinstance(result.batch, EncodedBatch) and result.batch.is_shareable
        self._last_build_seconds[stream_name] = sum(result.stage_seconds.values())
        self.scheduler.finish(entry, result, shareable)
        del entry, result  # if nobody waits for the batch, this frees its block for the next build
        self.dispatch()

    def _check_size(self, stream_name: str, nbytes: int) -> None:
        if nbytes > MAX_BATCH_BYTES:
            raise SettingsError(
                f"A batch of the stream `{stream_name}` would take {nbytes / _MEGABYTE:,.0f} MB, "
                f"past the limit of {MAX_BATCH_BYTES // _MEGABYTE:,}. Make the batches smaller."
            )
        if nbytes > self.scheduler.capacity and stream_name not in self._warned_streams:
            self._warned_streams.add(stream_name)
            log.warning(
                "A batch of the stream `%s` takes %.1f MB, more than queue_mb = %.1f. Such batches "
                "are built one at a time; raise queue_mb to use every worker.",
                *(stream_name, nbytes / _MEGABYTE, self.scheduler.capacity / _MEGABYTE),
            )


def encode_in_block(batch: BuiltBatch, allocator: BlockAllocator) -> EncodedBatch:
    """Encodes a batch once for all its clients, with its frames in the block where they fit."""
    header, frames = encode_batch(batch.ids, batch.values, batch.repeated, batch.order, allocator)
    frames, spans = map(list, zip(*map(allocator.move_into_block, frames), strict=True))
    return EncodedBatch(header, frames, spans, not batch.has_substitutes)


def _build(job: BatchJob, arena: Arena, block: Bytes | None) -> _BuildResult:
    allocator = arena.allocator(block)
    stopwatch = Stopwatch()
    try:
        batch = encode_in_block(job.build(stopwatch, allocator), allocator)
        return _BuildResult(batch, stopwatch.seconds)
    except BaseException as error:  # a user's function may call sys.exit
        return _BuildResult(error, stopwatch.seconds)


def _seconds_by_cause(
    total: float, result: _BuildResult, request: ScheduledRequest
) -> dict[str, float]:
    """Splits a request's time in the pool among the build stages and whatever blocked it.

    Time spent waiting for a busy worker counts toward the stages, since those keep workers busy.
    """
    building = max(sum(result.stage_seconds.values()), 1e-9)
    blocked = {request.blocked_by: max(total - building, 0)} if request.blocked_by else {}
    scale = (total - sum(blocked.values())) / building
    return {stage: seconds * scale for stage, seconds in result.stage_seconds.items()} | blocked

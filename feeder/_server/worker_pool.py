"""Has the workers build batches, in the order that the scheduler chooses."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from feeder._core.errors import SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._core.waits import CHECK_SECONDS, LongWait
from feeder._server.arena import ALIGNMENT, Arena
from feeder._server.process_pool import ProcessPool, StepAddress
from feeder._server.scheduler import BuildAction, QueueEntry, ScheduledRequest, Scheduler
from feeder._server.shared_memory import SharedMemory
from feeder._server.worker_threads import BuildResult, EncodedBatch, WorkerThreads
from feeder._stream.catalog import StreamCatalog
from feeder._stream.stream import BatchJob
from feeder._wire.limits import MAX_BATCH_BYTES

log = logging.getLogger("feeder")

_MEGABYTE = 2**20
_PADDING_BYTES = 16 * ALIGNMENT  # added to a batch's size, so that its arrays can be aligned
_FAST_BUILD_SECONDS = 0.004
_HANG_REPORT_SECONDS = 8 * CHECK_SECONDS  # a hang that is not reported again has ended


# Receives the batch or the error of its build, and the seconds that the request took, by cause.
BatchCallback = Callable[[EncodedBatch | BaseException, dict[str, float]], None]
_BuildKey = tuple[QueueEntry, str]  # the second is the name of the stream


@dataclass(slots=True)
class _SubmittedJob:
    """A batch job that was submitted to the pool, with the callback for its result."""

    stream_name: str
    address: StepAddress | None
    job: BatchJob
    on_done: BatchCallback
    submitted_at: float


class WorkerPool:
    """Has threads or processes build the requested batches, and passes each to its callback.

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
        self._threads = WorkerThreads(workers, self._finish_builds, self._on_hang)
        self._spare = WorkerThreads(1, self._finish_builds, self._on_hang)
        self._processes: ProcessPool[_BuildKey] | None = None
        self._submitted: dict[ScheduledRequest, _SubmittedJob] = {}
        self._hangs: dict[QueueEntry, tuple[LongWait, float]] = {}  # with the time of the report
        self._timer: asyncio.TimerHandle | None = None
        self._last_build_seconds: dict[str, float] = {}  # by stream
        self._warned_streams: set[str] = set()
        self._is_dispatching = self._is_closed = False

    async def start_processes(
        self, count: int, catalog: StreamCatalog, memory: SharedMemory
    ) -> None:
        """From now on, the steps of epochs are built in `count` other processes."""
        self._processes = ProcessPool(
            count, catalog, memory, self._threads, self._finish_builds, self._on_hang
        )
        await self._processes.start()

    def submit(
        self,
        client: bytes,
        request_id: int,
        stream_name: str,
        address: StepAddress | None,
        job: BatchJob,
        should_cache: bool,
        on_done: BatchCallback,
    ) -> ScheduledRequest:
        """Queues a request, whose batch stays reserved until `release`. Call `dispatch` next.

        Requests with the same `address` share one build. A fetch or infer request has none.
        """
        self._check_size(stream_name, job.nbytes)
        is_fast = self._last_build_seconds.get(stream_name, math.inf) < _FAST_BUILD_SECONDS
        nbytes = job.nbytes + _PADDING_BYTES
        key = address or object()
        request = self.scheduler.submit(
            client, request_id, key, nbytes, should_cache, is_fast, stream_name
        )
        self._submitted[request] = _SubmittedJob(
            stream_name, address, job, on_done, time.monotonic()
        )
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
            self._timer = None
        if (deadline := self.scheduler.deadline) is not None:
            self._timer = self._loop.call_later(deadline - time.monotonic(), self.dispatch)

    @property
    def is_building(self) -> bool:
        return bool(self.scheduler.building or self._hangs)

    def hangs(self) -> dict[QueueEntry, LongWait]:
        """Returns the builds that hang on a file now, in any process."""
        oldest = time.monotonic() - _HANG_REPORT_SECONDS
        return {entry: wait for entry, (wait, at) in self._hangs.items() if at > oldest}

    def close(self) -> None:
        self._is_closed = True
        self._threads.close()
        self._spare.close()

    def _run_next_action(self) -> bool:
        if (action := self.scheduler.next_action(time.monotonic())) is None:
            return False
        submitted = self._submitted[action.request]
        if isinstance(action, BuildAction):
            self._start_build(action, submitted)
        else:
            elapsed = time.monotonic() - submitted.submitted_at
            seconds = _seconds_by_cause(elapsed, action.result, action.request)
            submitted.on_done(action.result.batch, seconds)
        return True

    def _start_build(self, action: BuildAction, submitted: _SubmittedJob) -> None:
        entry = action.entry
        block = self._arena.allocate(entry.nbytes)
        while block is None and self.scheduler.evict_oldest():
            block = self._arena.allocate(entry.nbytes)
        key = entry, submitted.stream_name
        if action.on_spare:
            self._spare.submit(key, submitted.job, block)
        elif self._processes and block and submitted.address:
            self._processes.submit(key, submitted.job, block, submitted.address)
        else:
            self._threads.submit(key, submitted.job, block)

    def _on_hang(self, key: _BuildKey, wait: LongWait) -> None:
        self._hangs[key[0]] = wait, time.monotonic()
        self.scheduler.set_aside(key[0])
        self.dispatch()

    def _finish_builds(self, builds: list[tuple[_BuildKey, BuildResult]]) -> None:
        for (entry, stream_name), result in builds:
            for stage, seconds in result.stage_seconds.items():
                self.stage_seconds[stage] += seconds
            self.batches_built[stream_name] += 1
            shareable = isinstance(result.batch, EncodedBatch) and result.batch.is_shareable
            self._last_build_seconds[stream_name] = sum(result.stage_seconds.values())
            self._hangs.pop(entry, None)
            self.scheduler.finish(entry, result, shareable)
        # If nobody waits for a batch, this frees its block for the next build.
        del entry, result, builds[:]
        self.dispatch()

    def _check_size(self, stream_name: str, nbytes: int) -> None:
        if nbytes > MAX_BATCH_BYTES:
            raise SettingsError(
                f"A batch of the stream `{stream_name}` would take {nbytes / _MEGABYTE:,.0f} MB, "
                f"more than the limit of {MAX_BATCH_BYTES // _MEGABYTE:,} MB. Make the batches "
                "smaller."
            )
        if nbytes > self.scheduler.capacity and stream_name not in self._warned_streams:
            self._warned_streams.add(stream_name)
            log.warning(
                "A batch of the stream `%s` takes %.1f MB, more than queue_mb = %.1f. Such batches "
                "are built one at a time; raise queue_mb to use every worker.",
                *(stream_name, nbytes / _MEGABYTE, self.scheduler.capacity / _MEGABYTE),
            )


def _seconds_by_cause(
    total: float, result: BuildResult, request: ScheduledRequest
) -> dict[str, float]:
    """Splits a request's time in the pool among the build stages and whatever blocked it.

    Time spent waiting for a busy worker counts toward the stages, since those keep workers busy.
    """
    building = max(sum(result.stage_seconds.values()), 1e-9)
    blocked = max(total - building, 0) if request.blocked_by else 0
    scale = (total - blocked) / building
    by_cause = {stage: seconds * scale for stage, seconds in result.stage_seconds.items()}
    if request.blocked_by:
        by_cause[request.blocked_by] = blocked
    return by_cause

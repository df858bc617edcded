"""The worker threads, run by the scheduler from the event loop."""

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
from feeder._server.scheduler import Build, Claim, QueueEntry, Scheduler
from feeder._server.shared_memory import SharedMemory
from feeder._stream.stream import BatchJob, BuiltBatch
from feeder._wire.frames import encode_batch
from feeder._wire.limits import MAX_BATCH_BYTES
from feeder._wire.messages import BatchReply, MemorySpan

log = logging.getLogger("feeder")

_MEGABYTE = 2**20
_SLACK_BYTES = 16 * ALIGNMENT  # for aligning a batch's arrays
_QUICK_SECONDS = 0.004


class EncodedBatch(NamedTuple):
    header: BatchReply  # without `id`, `seconds` and `loan`
    frames: list[Bytes]
    places: list[MemorySpan | None]  # of each frame in the arena
    is_shareable: bool


# Is given the batch, and the seconds that it took by cause.
Receiver = Callable[[EncodedBatch | BaseException, dict[str, float]], None]


@dataclass
class _Outcome:
    batch: EncodedBatch | BaseException
    stages: dict[str, float]


@dataclass
class _Order:
    stream: str
    job: BatchJob
    receive: Receiver
    asked_at: float


@dataclass
class _Task:
    entry: QueueEntry
    stream: str
    job: BatchJob
    block: Bytes | None


class WorkerPool:
    """It works by callbacks, which cost each batch fewer turns of the loop than tasks do."""

    def __init__(
        self, workers: int, capacity: int, keep_sent: bool, shared: SharedMemory | None
    ) -> None:
        self.workers = workers
        self._arena = Arena(capacity, shared)
        self.scheduler = Scheduler(capacity, workers, keep_sent, self._arena.has_gap)
        self.stage_seconds = Stopwatch().seconds
        self.batches_built: Counter[str] = Counter()
        self._loop = asyncio.get_running_loop()
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._orders: dict[Claim, _Order] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._last_seconds: dict[str, float] = {}  # of each stream's latest build
        self._oversized: set[str] = set()
        self._is_advancing = self._is_closed = False
        self._threads = 0

    def order(
        self,
        client: bytes,
        id: int,
        stream: str,
        key: Hashable,
        job: BatchJob,
        keep: bool,
        to: Receiver,
    ) -> Claim:
        """The batch's room is held until `release`. Follow either with `advance`."""
        self._check_size(stream, job.nbytes)
        is_quick = self._last_seconds.get(stream, math.inf) < _QUICK_SECONDS
        claim = self.scheduler.ask(client, id, key, job.nbytes + _SLACK_BYTES, keep, is_quick)
        self._orders[claim] = _Order(stream, job, to, time.monotonic())
        return claim

    def release(self, claim: Claim) -> None:
        del self._orders[claim]
        self.scheduler.release(claim)

    def advance(self) -> None:
        """Start and hand out what can be."""
        if self._is_advancing or self._is_closed:  # a receiver may have called
            return
        self._is_advancing = True
        try:
            while self._do_next():
                pass
        finally:
            self._is_advancing = False
        if self._timer:
            self._timer.cancel()
        deadline = self.scheduler.deadline
        self._timer = None if deadline is None else self._loop.call_at(deadline, self.advance)

    def close(self) -> None:
        self._is_closed = True
        for _ in range(self._threads):
            self._tasks.put(None)

    def _do_next(self) -> bool:
        if (action := self.scheduler.next(self._loop.time())) is None:
            return False
        order = self._orders[action.claim]
        if isinstance(action, Build):
            self._start(action.entry, order)
        else:
            seconds = _by_cause(time.monotonic() - order.asked_at, action.result, action.claim)
            order.receive(action.result.batch, seconds)
        return True

    def _start(self, entry: QueueEntry, order: _Order) -> None:
        block = self._arena.take(entry.nbytes)
        while block is None and self.scheduler.drop_oldest():
            block = self._arena.take(entry.nbytes)
        self._tasks.put(_Task(entry, order.stream, order.job, block))
        if self._threads < self.workers - self.scheduler.idle_workers:
            threading.Thread(target=self._work, name=f"feeder-worker_{self._threads}").start()
            self._threads += 1

    def _work(self) -> None:
        while task := self._tasks.get():
            # In a list that the loop empties, so that no view of the block lingers on this thread.
            done = [(task.entry, task.stream, _run(task.job, self._arena, task.block))]
            del task
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._finish, done)

    def _finish(self, done: list[tuple[QueueEntry, str, _Outcome]]) -> None:
        entry, stream, outcome = done.pop()
        for stage, seconds in outcome.stages.items():
            self.stage_seconds[stage] += seconds
        self.batches_built[stream] += 1
        shareable = isinstance(outcome.batch, EncodedBatch) and outcome.batch.is_shareable
        self._last_seconds[stream] = sum(outcome.stages.values())
        self.scheduler.finish(entry, outcome, shareable)
        del entry, outcome  # a batch that nobody waits for frees its block for the next
        self.advance()

    def _check_size(self, stream: str, nbytes: int) -> None:
        if nbytes > MAX_BATCH_BYTES:
            raise SettingsError(
                f"A batch of the stream `{stream}` would take {nbytes / _MEGABYTE:,.0f} MB, past "
                f"the limit of {MAX_BATCH_BYTES // _MEGABYTE:,}. Make the batches smaller."
            )
        if nbytes > self.scheduler.capacity and stream not in self._oversized:
            self._oversized.add(stream)
            log.warning(
                "A batch of the stream `%s` takes %.1f MB, more than queue_mb = %.1f. Such batches "
                "are built one at a time; raise queue_mb to use every worker.",
                *(stream, nbytes / _MEGABYTE, self.scheduler.capacity / _MEGABYTE),
            )


def _run(job: BatchJob, arena: Arena, block: Bytes | None) -> _Outcome:
    allocator = arena.allocator(block)
    stopwatch = Stopwatch()
    try:
        return _Outcome(pack(job.build(stopwatch, allocator), allocator), stopwatch.seconds)
    except BaseException as error:  # a user's function may call sys.exit
        return _Outcome(error, stopwatch.seconds)


def _by_cause(total: float, outcome: _Outcome, claim: Claim) -> dict[str, float]:
    """Time in line for a busy worker counts toward the stages that keep workers busy."""
    building = max(sum(outcome.stages.values()), 1e-9)
    held = {claim.held_by: max(total - building, 0)} if claim.held_by else {}
    scale = (total - sum(held.values())) / building
    return {stage: seconds * scale for stage, seconds in outcome.stages.items()} | held


# MERGED: A built batch, packed once on its worker for all who will be sent it.


def pack(batch: BuiltBatch, allocator: BlockAllocator) -> EncodedBatch:
    header, frames = encode_batch(batch.ids, batch.values, batch.repeated, batch.order, allocator)
    frames, places = map(list, zip(*map(allocator.take_in, frames), strict=True))
    return EncodedBatch(header, frames, places, not batch.has_substitutes)

"""The worker threads, run by the scheduler from the event loop."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from feeder._daemon.arena import ALIGNMENT, Arena
from feeder._daemon.parcel import Parcel, pack
from feeder._daemon.scheduler import Build, Claim, Scheduler
from feeder._daemon.shared_memory import SharedMemory
from feeder._errors import SettingsError
from feeder._stopwatch import Stopwatch
from feeder._stream.stream import Job
from feeder._wire.arrays import Bytes
from feeder._wire.limits import MAX_BATCH_BYTES

log = logging.getLogger("feeder")

_MEGABYTE = 2**20
_SLACK_BYTES = 16 * ALIGNMENT  # for aligning a batch's arrays


@dataclass(frozen=True)
class _Outcome:
    batch: Parcel | BaseException
    stages: dict[str, float]


@dataclass
class _Order:
    stream: str
    job: Job
    outcome: asyncio.Future[_Outcome]
    asked_at: float = field(default_factory=time.monotonic)


class Workshop:
    def __init__(
        self, workers: int, capacity: int, keep_sent: bool, shared: SharedMemory | None
    ) -> None:
        self.workers = workers
        self._arena = Arena(capacity, shared)
        self.scheduler = Scheduler(capacity, workers, keep_sent, self._arena.has_gap)
        self.stage_seconds = Stopwatch().seconds
        self.batches_built: Counter[str] = Counter()
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(workers, "feeder-worker")
        self._orders: dict[Claim, _Order] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._oversized: set[str] = set()

    @asynccontextmanager
    async def order(
        self, client: bytes, id: int, stream: str, key: Hashable, job: Job
    ) -> AsyncIterator[tuple[Parcel, dict[str, float]]]:
        """The batch, and the seconds that it took by cause. Its room is held inside the block."""
        self._check_size(stream, job.nbytes)
        claim = self.scheduler.ask(client, id, key, job.nbytes + _SLACK_BYTES)
        order = self._orders[claim] = _Order(stream, job, self._loop.create_future())
        try:
            self._advance()
            outcome = await order.outcome
            if isinstance(outcome.batch, BaseException):
                raise outcome.batch
            yield outcome.batch, _by_cause(time.monotonic() - order.asked_at, outcome, claim)
        finally:
            del self._orders[claim]
            self.scheduler.release(claim)
            # Later, so that a departing trainer's other orders are withdrawn before any is begun.
            self._loop.call_soon(self._advance)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _advance(self) -> None:
        while action := self.scheduler.next(self._loop.time()):
            order = self._orders[action.claim]
            if isinstance(action, Build):
                self._start(action, order)
            elif not order.outcome.done():
                order.outcome.set_result(action.result)
        if self._timer:
            self._timer.cancel()
        deadline = self.scheduler.deadline
        self._timer = None if deadline is None else self._loop.call_at(deadline, self._advance)

    def _start(self, build: Build, order: _Order) -> None:
        def finish(outcome: _Outcome) -> None:
            for stage, seconds in outcome.stages.items():
                self.stage_seconds[stage] += seconds
            self.batches_built[order.stream] += 1
            shareable = isinstance(outcome.batch, Parcel) and outcome.batch.is_shareable
            self.scheduler.finish(build.entry, outcome, shareable)
            self._advance()

        def hand_back(future: Future[_Outcome]) -> None:
            if not future.cancelled() and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(finish, future.result())

        block = self._arena.take(build.entry.nbytes)
        while block is None and self.scheduler.drop_oldest():
            block = self._arena.take(build.entry.nbytes)
        self._threads.submit(_run, order.job, self._arena, block).add_done_callback(hand_back)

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


def _run(job: Job, arena: Arena, block: Bytes | None) -> _Outcome:
    carver = arena.carver(block)
    stopwatch = Stopwatch()
    try:
        return _Outcome(pack(job.build(stopwatch, carver), carver), stopwatch.seconds)
    except Exception as error:
        return _Outcome(error, stopwatch.seconds)


def _by_cause(total: float, outcome: _Outcome, claim: Claim) -> dict[str, float]:
    """Time in line for a busy worker counts toward the stages that keep workers busy."""
    building = max(sum(outcome.stages.values()), 1e-9)
    held = {claim.held_by: max(total - building, 0)} if claim.held_by else {}
    scale = (total - sum(held.values())) / building
    return {stage: seconds * scale for stage, seconds in outcome.stages.items()} | held

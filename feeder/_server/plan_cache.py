"""Caches what is needed before a batch is built: stream versions, epoch plans and batch jobs."""

import asyncio
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

from feeder._core import waits
from feeder._sampling.plan import EpochPlan
from feeder._server.background import BackgroundThreads
from feeder._stream.catalog import StreamCatalog
from feeder._stream.refresh import refresh
from feeder._stream.stream import BatchJob, Stream
from feeder._wire.address import EpochAddress, StreamVersion
from feeder._wire.messages import RefreshRequest

T = TypeVar("T")
_JobKey = tuple[Stream, EpochAddress, int, int]  # the last two are the step and the rank

# The names of the indexers begin with this, and so do those of the threads that they start.
_INDEX_THREADS = "feeder-index"
_MAX_OLD_STREAM_VERSIONS = 8
# The cache holds hundreds of small plans, for many training jobs, or a few large ones.
_PLAN_CACHE_BYTES = 64 * 2**20
_MIN_PLANS, _MAX_PLANS = 8, 256

# How many steps and rows `BatchJobLookahead` plans in one call.
_FIRST_LOOKAHEAD_STEPS, _MAX_LOOKAHEAD_STEPS = 4, 32
_MAX_LOOKAHEAD_ROWS = 512
# A job that nobody asks for is dropped once this many newer ones have been planned.
_MAX_LOOKAHEAD_JOBS = 1024


class PlanCache:
    """Computes stream versions and epoch plans on background threads, and caches recent ones."""

    def __init__(self, catalog: StreamCatalog) -> None:
        self.catalog = catalog
        # Indexing can take minutes, and must delay neither planning nor the other stream versions.
        # Work that opens files has a thread for each stream, as it may hang. None is for the rest.
        names = [*catalog.config.streams, None]
        self._indexers = {name: BackgroundThreads(1, "feeder-indexer") for name in names}
        self._ad_hoc = {name: BackgroundThreads(1, "feeder-ad-hoc-planner") for name in names}
        self._planners = BackgroundThreads(2, "feeder-planner")
        self._threads = [*self._indexers.values(), *self._ad_hoc.values(), self._planners]
        self._catalog_lock = threading.Lock()
        self._old_streams: _AsyncLruCache[Stream] = _AsyncLruCache()
        self._plans: _AsyncLruCache[EpochPlan] = _AsyncLruCache()
        self._latest_before_refresh = dict(catalog.latest)
        # Replaced whenever a stream version may have been dropped, which its jobs would keep alive.
        self.lookahead = BatchJobLookahead()

    def get_if_ready(self, epoch: EpochAddress) -> tuple[Stream, EpochPlan] | None:
        """Returns an epoch's stream and plan, or None if either has to be computed first."""
        stream = self._find_stream(epoch.stream_version)
        plan = self._plans.find(epoch)
        return None if stream is None or plan is None else (stream, plan)

    async def get_stream(self, version: StreamVersion) -> Stream:
        if stream := self._find_stream(version):
            return stream
        what = f"the loading of an earlier snapshot of the stream `{version.stream}`"
        restore = partial(self._index, version.stream, what, partial(self.catalog.restore, version))
        stream = await self._old_streams.get(version, restore)
        self._old_streams.trim(_MAX_OLD_STREAM_VERSIONS)
        self.lookahead = BatchJobLookahead()
        return stream

    async def get_plan(self, stream: Stream, epoch: EpochAddress) -> EpochPlan:
        is_new = self._plans.find(epoch) is None
        compute = partial(self.run_on_planner, epoch, partial(stream.plan, epoch))
        plan = await self._plans.get(epoch, compute)
        if is_new and plan.nbytes * _MIN_PLANS > _PLAN_CACHE_BYTES:
            self._plans.drop(lambda other: _is_long_over(other, epoch))
        self._plans.trim(min(max(_PLAN_CACHE_BYTES // plan.nbytes, _MIN_PLANS), _MAX_PLANS))
        return plan

    async def refresh(self, request: RefreshRequest) -> Stream:
        """Scans the corpora again, and returns the stream version that the trainer moves to."""
        name = request.stream_version.stream
        what = f"a scan of the corpora for rank {request.rank} of the stream `{name}`"
        return await self._scan(name, what, partial(refresh, self.catalog, request))

    async def rescan(self) -> None:
        await self._scan(None, "a scan of the corpora", self.catalog.rescan)

    async def run_on_planner(self, epoch: EpochAddress, work: Callable[[], T]) -> T:
        what = f"the plan of epoch {epoch.number} of the stream `{epoch.stream_version.stream}`"
        return await self._planners.run(what, work)

    async def run_ad_hoc(self, stream: Stream, work: Callable[[], T]) -> T:
        """Runs work whose size a client chooses on its own thread, so it delays no epoch plan."""
        name = stream.config.name
        return await self._ad_hoc[name].run(f"a fetch or infer of the stream `{name}`", work)

    def running(self) -> list[str]:
        """Describes the work that holds the background threads."""
        return [each for threads in self._threads for each in threads.running()]

    def close(self) -> None:
        for threads in self._threads:
            threads.close()

    async def _scan(self, name: str | None, description: str, work: Callable[[], T]) -> T:
        # Runs that stay on the version that was the latest go on without waiting for the indexer.
        self._latest_before_refresh = dict(self.catalog.latest)
        self.lookahead = BatchJobLookahead()
        return await self._index(name, description, work)

    async def _index(self, name: str | None, description: str, work: Callable[[], T]) -> T:
        """Uses the catalog for one stream at a time, but does not wait for one that hangs."""

        def run_in_turn() -> T:
            while not self._catalog_lock.acquire(timeout=waits.CHECK_SECONDS):
                if _waits_of_threads(_INDEX_THREADS):
                    return work()
            try:
                return work()
            finally:
                self._catalog_lock.release()

        return await self._indexers.get(name, self._indexers[None]).run(description, run_in_turn)

    def _find_stream(self, version: StreamVersion) -> Stream | None:
        for streams in (self.catalog.latest, self._latest_before_refresh):
            stream = streams.get(version.stream)
            if stream and stream.stream_version == version:
                return stream
        return self._old_streams.find(version)


def background_waits() -> list[waits.LongWait]:
    """Returns the files on which scans, and the planning of `fetch` and `infer`, hang."""
    return _waits_of_threads(_INDEX_THREADS, "feeder-ad-hoc")


def _waits_of_threads(*names: str) -> list[waits.LongWait]:
    return waits.long_waits({t.ident for t in threading.enumerate() if t.name.startswith(names)})


def _is_long_over(other: Hashable, epoch: EpochAddress) -> bool:
    """Whether a run that reaches `epoch` has left `other`. Some ranks may be one epoch behind."""
    assert isinstance(other, EpochAddress)
    is_same_run = (other.stream_version, other.seed) == (epoch.stream_version, epoch.seed)
    return is_same_run and other.number < epoch.number - 1


class BatchJobLookahead:
    """Plans a rank's next few batches along with the requested one, and caches the jobs.

    It looks further ahead while the rank asks for consecutive steps. It is not thread-safe.
    """

    def __init__(self) -> None:
        # The job of each planned step. For the step after those, the number of steps to plan next.
        self._ahead: dict[_JobKey, BatchJob | int] = {}
        self._keys: deque[_JobKey] = deque()  # oldest first

    def job(
        self, stream: Stream, epoch: EpochAddress, plan: EpochPlan, step: int, rank: int
    ) -> BatchJob:
        job_or_count = self._ahead.pop((stream, epoch, step, rank), _FIRST_LOOKAHEAD_STEPS)
        if isinstance(job_or_count, BatchJob):
            return job_or_count
        count = job_or_count
        batches, rows = len(plan.edges) - 1, max(len(plan.draws), 1)
        max_steps = min(_MAX_LOOKAHEAD_ROWS * batches // rows, _MAX_LOOKAHEAD_STEPS)
        job, *later_jobs = stream.jobs(epoch, plan, step, rank, max(min(count, max_steps), 1))
        next_count = [min(4 * count, max_steps)] if step + len(later_jobs) + 1 < plan.steps else []
        entries: list[BatchJob | int] = [*later_jobs, *next_count]
        for later_step, entry in enumerate(entries, step + 1):
            self._keys.append(key := (stream, epoch, later_step, rank))
            self._ahead[key] = entry
        while len(self._keys) > _MAX_LOOKAHEAD_JOBS:
            self._ahead.pop(self._keys.popleft(), None)
        return job


class _AsyncLruCache(Generic[T]):
    """A least-recently-used cache that computes its missing values in tasks.

    Callers that ask for a key at the same time share one computation. A failure is not cached.
    """

    def __init__(self) -> None:
        self._results: OrderedDict[Hashable, T] = OrderedDict()
        # Each running computation, with a marker for every caller that waits for it.
        self._running: dict[Hashable, tuple[asyncio.Future[T], set[object]]] = {}

    def find(self, key: Hashable) -> T | None:
        if (result := self._results.get(key)) is not None:
            self._results.move_to_end(key)
        return result

    async def get(self, key: Hashable, compute: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._results:
            self._results[key] = await self._compute_once(key, compute)
        self._results.move_to_end(key)
        return self._results[key]

    def drop(self, is_unwanted: Callable[[Hashable], bool]) -> None:
        for key in list(filter(is_unwanted, self._results)):
            del self._results[key]

    def trim(self, max_size: int) -> None:
        while len(self._results) > max_size:
            self._results.popitem(last=False)

    async def _compute_once(
        self, key: Hashable, compute: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        if key not in self._running:
            self._running[key] = asyncio.create_task(compute()), set()
        future, waiters = self._running[key]
        waiters.add(waiter := object())
        try:
            return await asyncio.shield(future)
        finally:
            waiters.remove(waiter)
            if not waiters:
                future.cancel()
                del self._running[key]

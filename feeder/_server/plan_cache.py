"""Editions and plans, made off the event loop, once each, and kept while they are recent."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Generic, TypeVar

from feeder._sampling.plan import EpochPlan
from feeder._stream.catalog import StreamCatalog
from feeder._stream.refresh import refresh
from feeder._stream.stream import BatchJob, Stream
from feeder._wire.address import EpochAddress, StreamVersion
from feeder._wire.messages import RefreshRequest

T = TypeVar("T")

_OLD_STREAM_VERSIONS = 8
# Small plans are kept by the hundred, for many jobs; large ones by the handful.
_PLAN_BYTES, _FEWEST_PLANS, _MOST_PLANS = 64 * 2**20, 8, 256


class PlanCache:
    def __init__(self, catalog: StreamCatalog) -> None:
        self.catalog = catalog
        # Indexing can take minutes, and must hold up neither planning nor the other editions.
        self._indexer = ThreadPoolExecutor(1, "feeder-indexer")
        self._planners = ThreadPoolExecutor(2, "feeder-planner")
        self._guests = ThreadPoolExecutor(1, "feeder-sizer")
        self._stream_versions: _Recent[Stream] = _Recent(self._indexer)
        self._plans: _Recent[EpochPlan] = _Recent(self._planners)
        self._served = dict(catalog.latest)
        # Begun anew whenever an edition may have left, which its jobs would keep in memory.
        self.lookahead = JobLookahead()

    def at_hand(self, epoch: EpochAddress) -> tuple[Stream, EpochPlan] | None:
        """The epoch's stream and plan, unless one has to be waited for."""
        stream = self._current(epoch.stream_version) or self._stream_versions.find(
            epoch.stream_version
        )
        plan = self._plans.find(epoch)
        return None if stream is None or plan is None else (stream, plan)

    async def stream(self, stream_version: StreamVersion) -> Stream:
        if stream := self._current(stream_version) or self._stream_versions.find(stream_version):
            return stream
        stream = await self._stream_versions.get(
            stream_version, partial(self.catalog.restore, stream_version)
        )
        self._stream_versions.trim(_OLD_STREAM_VERSIONS)
        self.lookahead = JobLookahead()
        return stream

    async def refresh(self, request: RefreshRequest) -> Stream:
        # Runs that stay on what was the latest edition go on without waiting for the indexer.
        self._served = dict(self.catalog.latest)
        self.lookahead = JobLookahead()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._indexer, refresh, self.catalog, request)

    async def plan(self, stream: Stream, epoch: EpochAddress) -> EpochPlan:
        plan = await self._plans.get(epoch, partial(stream.plan, epoch))
        self._plans.trim(min(max(_PLAN_BYTES // plan.nbytes, _FEWEST_PLANS), _MOST_PLANS))
        return plan

    async def on_planner(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._planners, work)

    async def aside(self, work: Callable[[], T]) -> T:
        """For work whose size a client chooses, which must not hold up the trainers' plans."""
        return await asyncio.get_running_loop().run_in_executor(self._guests, work)

    def close(self) -> None:
        for threads in (self._indexer, self._planners, self._guests):
            threads.shutdown(wait=False, cancel_futures=True)

    def _current(self, stream_version: StreamVersion) -> Stream | None:
        for streams in (self.catalog.latest, self._served):
            if (
                stream := streams.get(stream_version.stream)
            ) and stream.stream_version == stream_version:
                return stream
        return None


class _Recent(Generic[T]):
    """Results by key. Those who ask at once share one computation; a failure is not kept."""

    def __init__(self, threads: Executor) -> None:
        self._threads = threads
        self._results: OrderedDict[Hashable, T] = OrderedDict()
        self._running: dict[Hashable, tuple[asyncio.Future[T], set[object]]] = {}

    def find(self, key: Hashable) -> T | None:
        if (result := self._results.get(key)) is not None:
            self._results.move_to_end(key)
        return result

    async def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._results:
            self._results[key] = await self._share(key, make)
        self._results.move_to_end(key)
        return self._results[key]

    def trim(self, count: int) -> None:
        while len(self._results) > count:
            self._results.popitem(last=False)

    async def _share(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._running:
            self._running[key] = asyncio.wrap_future(self._threads.submit(make)), set()
        future, askers = self._running[key]
        askers.add(me := object())
        try:
            return await asyncio.shield(future)
        finally:
            askers.remove(me)
            if not askers:
                future.cancel()
                del self._running[key]


# MERGED: Sizing a rank's next steps along with the one that it asks for, which costs next to nothing.


_FIRST_STEPS, _MOST_STEPS, _MOST_ROWS = 4, 32, 512  # to size at once
_MOST_KEPT = 1024  # what is not asked for goes once so many newer ones have come

_Key = tuple[Stream, EpochAddress, int, int]


class JobLookahead:
    """For one thread. It looks further ahead for as long as a rank goes on step by step."""

    def __init__(self) -> None:
        # Each step's job; and for the step after the last, how many to size from there on.
        self._ahead: dict[_Key, BatchJob | int] = {}
        self._keys: deque[_Key] = deque()

    def job(
        self, stream: Stream, epoch: EpochAddress, plan: EpochPlan, step: int, rank: int
    ) -> BatchJob:
        found = self._ahead.pop((stream, epoch, step, rank), _FIRST_STEPS)
        if isinstance(found, BatchJob):
            return found
        most = min(_MOST_ROWS * (len(plan.edges) - 1) // max(len(plan.draws), 1), _MOST_STEPS)
        job, *later = stream.jobs(epoch, plan, step, rank, max(min(found, most), 1))
        further = [min(4 * found, most)] if step + len(later) + 1 < plan.steps else []
        entries: list[BatchJob | int] = [*later, *further]
        for number, entry in enumerate(entries, step + 1):
            self._keys.append(key := (stream, epoch, number, rank))
            self._ahead[key] = entry
        while len(self._keys) > _MOST_KEPT:
            self._ahead.pop(self._keys.popleft(), None)
        return job

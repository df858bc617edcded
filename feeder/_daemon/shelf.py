"""Editions and plans, made off the event loop, once each, and kept while they are recent."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Generic, TypeVar

from feeder._plan import Plan
from feeder._stream.agreement import refresh
from feeder._stream.catalog import Catalog
from feeder._stream.forecast import Forecast
from feeder._stream.stream import Stream
from feeder._wire.address import Edition, Epoch
from feeder._wire.messages import Refresh

T = TypeVar("T")

_OLD_EDITIONS = 8
# Small plans are kept by the hundred, for many jobs; large ones by the handful.
_PLAN_BYTES, _FEWEST_PLANS, _MOST_PLANS = 64 * 2**20, 8, 256


class Shelf:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        # Indexing can take minutes, and must hold up neither planning nor the other editions.
        self._indexer = ThreadPoolExecutor(1, "feeder-indexer")
        self._planners = ThreadPoolExecutor(2, "feeder-planner")
        self._guests = ThreadPoolExecutor(1, "feeder-sizer")
        self._editions: _Recent[Stream] = _Recent(self._indexer)
        self._plans: _Recent[Plan] = _Recent(self._planners)
        self._served = dict(catalog.latest)
        # Begun anew whenever an edition may have left, which its jobs would keep in memory.
        self.forecast = Forecast()

    def at_hand(self, epoch: Epoch) -> tuple[Stream, Plan] | None:
        """The epoch's stream and plan, unless one has to be waited for."""
        stream = self._current(epoch.edition) or self._editions.find(epoch.edition)
        plan = self._plans.find(epoch)
        return None if stream is None or plan is None else (stream, plan)

    async def stream(self, edition: Edition) -> Stream:
        if stream := self._current(edition) or self._editions.find(edition):
            return stream
        stream = await self._editions.get(edition, partial(self.catalog.restore, edition))
        self._editions.trim(_OLD_EDITIONS)
        self.forecast = Forecast()
        return stream

    async def refresh(self, request: Refresh) -> Stream:
        # Runs that stay on what was the latest edition go on without waiting for the indexer.
        self._served = dict(self.catalog.latest)
        self.forecast = Forecast()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._indexer, refresh, self.catalog, request)

    async def plan(self, stream: Stream, epoch: Epoch) -> Plan:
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

    def _current(self, edition: Edition) -> Stream | None:
        for streams in (self.catalog.latest, self._served):
            if (stream := streams.get(edition.stream)) and stream.edition == edition:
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

"""Carrying out tasks on threads of this process."""

import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from feeder._batch.items import Item, Items
from feeder._batch.tracks.kept import Kept
from feeder._errors import DataError, FeederError
from feeder._stopwatch import Stopwatch
from feeder._stream.preparing.needs import Order, Task
from feeder._stream.stream import Stream


class Outcome(NamedTuple):
    """What came of an order. With neither `nbytes` nor `failure`, another run had made it."""

    order: Order
    nbytes: int | None = None
    failure: str | None = None
    seconds: float = 0  # less those spent on reading and decoding
    reading_seconds: float = 0


class Crew(Protocol):
    """Workers, wherever they run."""

    workers: int
    most_clips: int  # for one task

    def run(self, tasks: Iterable[Task]) -> Iterator[list[Outcome]]: ...

    def close(self) -> None:
        """Stop, and flush what is done."""


class Threads:
    most_clips = 16

    def __init__(self, streams: Sequence[Stream], workers: int) -> None:
        self.workers = workers
        self._streams = {stream.config.name: stream for stream in streams}
        self._kept = [kept for stream in streams for kept in stream.builder.kept]
        self._collections = list(dict.fromkeys(kept.collection for kept in self._kept))
        self._pool = ThreadPoolExecutor(workers, "feeder-prepare")
        self._stopping = threading.Event()
        for track in {track for kept in self._kept for track in kept.walk()}:
            track.warm()

    def run(self, tasks: Iterable[Task]) -> Iterator[list[Outcome]]:
        waiting = iter(tasks)
        running: set[Future[list[Outcome]]] = set()
        while running := running | {
            self.submit(task) for task in islice(waiting, 2 * self.workers - len(running))
        }:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)

    def submit(self, task: Task) -> Future[list[Outcome]]:
        return self._pool.submit(self._do, task)

    def close(self) -> None:
        self._stopping.set()
        try:
            self.flush()  # first too, as a model may be slow to return and the user impatient
        finally:
            self._pool.shutdown(cancel_futures=True)
            self.flush()

    def flush(self) -> None:
        """One collection's full disk must not cost the others their entries."""
        refusals = []
        for collection in self._collections:
            try:
                collection.flush()
            except DataError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]

    def _do(self, task: Task) -> list[Outcome]:
        for collection in self._collections:
            collection.refresh()
        outcomes = []
        for orders in task:
            shared: dict[Hashable, Any] = {}
            for order in orders:
                if not self._stopping.is_set():
                    outcomes.append(self._make(order, shared))
        return outcomes

    def _make(self, order: Order, shared: dict[Hashable, Any]) -> Outcome:
        stream = self._streams[order.stream]
        kept = stream.builder.kept[order.kept]
        if kept.holds(order.clip):
            return Outcome(order)
        watch = Stopwatch()
        item = Item(Items(stream.table, np.array([order.clip])), 0, order.clip, watch)
        item.made = shared
        try:
            nbytes = kept.whole(item).nbytes
        except Exception as error:
            if not _is_about_the_clip(error):
                raise _with_place(error, kept, item) from error
            kept.collection.put_failure(kept.clip_keys[order.clip], str(error))
            return Outcome(order, failure=str(error))
        watch.lap("features")
        reading = watch.seconds["disk"] + watch.seconds["decoding"]
        return Outcome(order, nbytes, None, watch.seconds["features"], reading)


def _is_about_the_clip(error: Exception) -> bool:
    """Models refuse an input with ValueError, which comes wrapped from a user's function."""
    is_refusal = type(error) is FeederError and isinstance(error.__cause__, ValueError)
    return is_refusal or isinstance(error, DataError)


def _with_place(error: Exception, kept: Kept, item: Item) -> FeederError:
    cause = str(error) if isinstance(error, FeederError) else repr(error)
    return FeederError(
        f"Preparing `{kept.name}` stopped at the clip {item.table.id(item.clip)!r}: {cause}"
    )

"""Carrying out tasks on threads of this process."""

import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from feeder._core.errors import DataError, FeederError
from feeder._core.stopwatch import Stopwatch
from feeder._features.examples import Example, Examples
from feeder._features.stored import StoredFeature
from feeder._prepare.tasks import EntryToMake, Task
from feeder._stream.stream import Stream


class EntryResult(NamedTuple):
    """What came of an order. With neither `nbytes` nor `failure`, another run had made it."""

    order: EntryToMake
    nbytes: int | None = None
    failure: str | None = None
    seconds: float = 0  # less those spent on reading and decoding
    reading_seconds: float = 0


class PrepareWorkers(Protocol):
    """Workers, wherever they run."""

    workers: int
    most_clips: int  # for one task

    def run(self, tasks: Iterable[Task]) -> Iterator[list[EntryResult]]: ...

    def close(self) -> None:
        """Stop, and flush what is done."""


class ThreadWorkers:
    most_clips = 16

    def __init__(self, streams: Sequence[Stream], workers: int) -> None:
        self.workers = workers
        self._streams = {stream.config.name: stream for stream in streams}
        self._stored = [stored for stream in streams for stored in stream.builder.stored]
        self._collections = list(dict.fromkeys(stored.collection for stored in self._stored))
        self._pool = ThreadPoolExecutor(workers, "feeder-prepare")
        self._stopping = threading.Event()
        for feature in {feature for stored in self._stored for feature in stored.walk()}:
            feature.warm_up()

    def run(self, tasks: Iterable[Task]) -> Iterator[list[EntryResult]]:
        waiting = iter(tasks)
        running: set[Future[list[EntryResult]]] = set()
        while running := running | {
            self.submit(task) for task in islice(waiting, 2 * self.workers - len(running))
        }:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)

    def submit(self, task: Task) -> Future[list[EntryResult]]:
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

    def _do(self, task: Task) -> list[EntryResult]:
        for collection in self._collections:
            collection.refresh()
        outcomes = []
        for orders in task:
            shared: dict[Hashable, Any] = {}
            for order in orders:
                if not self._stopping.is_set():
                    outcomes.append(self._make(order, shared))
        return outcomes

    def _make(self, order: EntryToMake, shared: dict[Hashable, Any]) -> EntryResult:
        stream = self._streams[order.stream]
        stored = stream.builder.stored[order.stored]
        if stored.contains(order.clip):
            return EntryResult(order)
        watch = Stopwatch()
        example = Example(Examples(stream.table, np.array([order.clip])), 0, order.clip, watch)
        example.cache = shared
        try:
            nbytes = stored.get(example).nbytes
        except Exception as error:
            if not _is_about_the_clip(error):
                raise _with_place(error, stored, example) from error
            stored.collection.put_failure(stored.clip_keys[order.clip], str(error))
            return EntryResult(order, failure=str(error))
        watch.lap("features")
        reading = watch.seconds["disk"] + watch.seconds["decoding"]
        return EntryResult(order, nbytes, None, watch.seconds["features"], reading)


def _is_about_the_clip(error: Exception) -> bool:
    """Models refuse an input with ValueError, which comes wrapped from a user's function."""
    is_refusal = type(error) is FeederError and isinstance(error.__cause__, ValueError)
    return is_refusal or isinstance(error, DataError)


def _with_place(error: Exception, stored: StoredFeature, example: Example) -> FeederError:
    cause = str(error) if isinstance(error, FeederError) else repr(error)
    return FeederError(
        f"Preparing `{stored.name}` stopped at the clip {example.table.id(example.clip)!r}: {cause}"
    )

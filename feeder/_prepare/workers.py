"""The workers that compute entries for the feature store."""

import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from feeder._core.errors import DataError, FeederError
from feeder._core.stopwatch import Stopwatch
from feeder._features.examples import Chunk, Example, Examples
from feeder._features.stored import StoredFeature
from feeder._prepare.tasks import EntryToMake, Task
from feeder._stream.stream import Stream

_ChunkCaches = tuple[dict[Hashable, Any], dict[int, dict[Hashable, Any]]]


class EntryResult(NamedTuple):
    """A worker's report on one entry for the feature store: its size, or why it failed.

    If it has neither `nbytes` nor `failure`, another run had already made the entry.
    """

    entry: EntryToMake
    nbytes: int | None = None
    failure: str | None = None
    seconds: float = 0  # the time spent on computing, without reading and decoding
    reading_seconds: float = 0


class PrepareWorkers(Protocol):
    """The interface of a worker pool for `feeder prepare`: local threads, or Ray actors."""

    workers: int
    max_task_clips: int  # the most clips that one task should have

    def run(self, tasks: Iterable[Task]) -> Iterator[list[EntryResult]]:
        """Run the tasks, and yield the results of each as it ends."""

    def close(self) -> None:
        """Stop the workers, and flush the entries that they have made."""


class ThreadWorkers:
    """Computes entries for the feature store on a thread pool in this process."""

    max_task_clips = 16

    def __init__(self, streams: Sequence[Stream], workers: int) -> None:
        self.workers = workers
        self._streams = {stream.config.name: stream for stream in streams}
        stored = [feature for stream in streams for feature in stream.builder.stored]
        self._collections = list(dict.fromkeys(feature.collection for feature in stored))
        self._pool = ThreadPoolExecutor(workers, "feeder-prepare")
        self._stopping = threading.Event()
        for feature in {feature for top in stored for feature in top.walk()}:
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
        return self._pool.submit(self._run_task, task)

    def close(self) -> None:
        self._stopping.set()
        try:
            # Flush before waiting too: a model may be slow, and the user may kill the process.
            self.flush()
        finally:
            self._pool.shutdown(cancel_futures=True)
            self.flush()

    def flush(self) -> None:
        """Flush every collection. If one fails, the others are still written before it raises."""
        errors = []
        for collection in self._collections:
            try:
                collection.flush()
            except DataError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _run_task(self, task: Task) -> list[EntryResult]:
        for collection in self._collections:
            collection.refresh()
        results = []
        for clip_entries in task:
            # The entries of one clip share what they compute.
            caches: _ChunkCaches = {}, {}
            for entry in clip_entries:
                if not self._stopping.is_set():
                    results.append(self._make_entry(entry, caches))
        return results

    def _make_entry(self, entry: EntryToMake, caches: _ChunkCaches) -> EntryResult:
        stream = self._streams[entry.stream]
        feature = stream.builder.stored[entry.feature_index]
        if feature.contains(entry.clip):
            return EntryResult(entry)
        stopwatch = Stopwatch()
        chunk = Chunk(Examples(stream.table, np.array([entry.clip])), slice(0, 1), stopwatch)
        chunk.cache, chunk.example_caches = caches
        example = Example(chunk, 0)
        try:
            nbytes = feature.get(example).nbytes
        except Exception as error:
            if not _is_clip_error(error):
                raise _fatal_error(error, feature, example) from error
            feature.collection.put_failure(feature.clip_keys[entry.clip], str(error))
            return EntryResult(entry, failure=str(error))
        stopwatch.lap("features")
        reading = stopwatch.seconds["disk"] + stopwatch.seconds["decoding"]
        return EntryResult(entry, nbytes, None, stopwatch.seconds["features"], reading)


def _is_clip_error(error: Exception) -> bool:
    """Return whether only this clip is at fault, so that the run can go on.

    Models reject an input with `ValueError`. From a user's function, that arrives as the cause of
    a `FeederError`.
    """
    is_rejected = type(error) is FeederError and isinstance(error.__cause__, ValueError)
    return is_rejected or isinstance(error, DataError)


def _fatal_error(error: Exception, feature: StoredFeature, example: Example) -> FeederError:
    cause = str(error) if isinstance(error, FeederError) else repr(error)
    id = example.table.id(example.clip)
    return FeederError(f"Preparing `{feature.name}` stopped at the clip {id!r}: {cause}")

"""The workers that compute entries for the feature store."""

import logging
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._features.examples import Chunk, Example, Examples
from feeder._features.stored import StoredFeature
from feeder._prepare.batches import BatchRunner, restart_stopwatch
from feeder._prepare.devices import DevicePool, default_devices
from feeder._prepare.failures import fatal_error, is_clip_error
from feeder._prepare.tasks import EntryToMake, Task, batched_call
from feeder._stream.stream import Stream

log = logging.getLogger("feeder")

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

    def __init__(
        self, streams: Sequence[Stream], workers: int, devices: Sequence[str] = ()
    ) -> None:
        """`devices` are for batched functions. The default is all GPUs, or else the CPU."""
        self._streams = {stream.config.name: stream for stream in streams}
        stored = [feature for stream in streams for feature in stream.builder.stored]
        self._stopping = threading.Event()
        if any(map(batched_call, stored)):
            devices = devices or default_devices()
            log.info("Batched functions run on %s", ", ".join(devices))
            workers = max(workers, len(devices))
        self._devices = DevicePool(devices, self._stopping)
        self.workers = workers
        self._collections = list(dict.fromkeys(feature.collection for feature in stored))
        self._pool = ThreadPoolExecutor(workers, "feeder-prepare")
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
        self.flush()  # not only in `close`, where Ctrl-C would not end a wait for the lock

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
        is_batched = any(batched_call(self._feature(entry)) for clip in task for entry in clip)
        # Otherwise one clip at a time is in memory.
        groups = [task] if is_batched else [[clip] for clip in task]
        return [result for group in groups for result in self._run_clips(group)]

    def _run_clips(self, clips: Task) -> Iterator[EntryResult]:
        """Make one feature for all the clips, and then the next, which may be computed from it."""
        by_feature: dict[tuple[int, int], dict[EntryToMake, Example]] = defaultdict(dict)
        names = list(self._streams)
        for entries in clips:
            caches: _ChunkCaches = {}, {}  # the entries of one clip share what they compute
            for entry in entries:
                examples = Examples(self._streams[entry.stream].table, np.array([entry.clip]))
                chunk = Chunk(examples, slice(0, 1), Stopwatch())
                chunk.cache, chunk.example_caches = caches
                position = names.index(entry.stream), entry.feature_index
                by_feature[position][entry] = Example(chunk, 0)
        for position in sorted(by_feature):
            if not self._stopping.is_set():
                yield from self._make_entries(by_feature[position])

    def _make_entries(self, examples: dict[EntryToMake, Example]) -> Iterator[EntryResult]:
        """All the entries are of one feature."""
        feature = self._feature(next(iter(examples)))
        missing = []
        for entry in examples:
            if feature.contains(entry.clip):
                yield EntryResult(entry)
            else:
                missing.append(entry)
        call = batched_call(feature)
        if not (call and missing):
            yield from (_make_entry(entry, feature, examples[entry]) for entry in missing)
            return
        table, clips = examples[missing[0]].table, np.array([entry.clip for entry in missing])
        for rows in call.cut_into_batches(table, clips):
            batch = {missing[row]: examples[missing[row]] for row in rows}
            # The call for another `output` may have given the results already.
            uncalled = [example for example in batch.values() if call not in example.cache]
            try:
                BatchRunner(feature, call, self._devices).run(uncalled)
            finally:  # so that an error which stops the run loses nothing
                done = (entry for entry in batch if call in batch[entry].cache)
                results = [_make_entry(entry, feature, batch[entry]) for entry in done]
            yield from results

    def _feature(self, entry: EntryToMake) -> StoredFeature:
        return self._streams[entry.stream].builder.stored[entry.feature_index]


def _make_entry(entry: EntryToMake, feature: StoredFeature, example: Example) -> EntryResult:
    restart_stopwatch(example)
    try:
        nbytes = feature.get(example).nbytes
    except Exception as error:
        if not is_clip_error(error):
            raise fatal_error(error, feature, example) from error
        feature.collection.put_failure(feature.clip_keys[entry.clip], str(error))
        return EntryResult(entry, failure=str(error))
    stopwatch = example.stopwatch
    stopwatch.lap("features")
    reading = stopwatch.seconds["disk"] + stopwatch.seconds["decoding"]
    return EntryResult(entry, nbytes, None, stopwatch.seconds["features"], reading)

"""Reads the clips of a batch in parallel while the disk is slow."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from feeder._core.stopwatch import Stopwatch
from feeder._core.waits import FileWait, long_waits
from feeder._features.examples import Chunk, Example

# The seconds for each clip that turn it on and off. Handing reads to other threads costs
# more than a fast disk does.
_SLOW, _FAST = 0.002, 0.001
_READS_IN_FLIGHT = 64


class ReadAhead:
    """Reads a batch's clips on a thread pool. It turns itself on when reads are slow."""

    def __init__(self) -> None:
        self.is_on = False
        self._threads: set[int] = set()

    @cached_property
    def _readers(self) -> ThreadPoolExecutor:
        """Each stream has its own, as a disk that hangs takes them all. They start when needed."""
        return ThreadPoolExecutor(_READS_IN_FLIGHT, "feeder-reader")

    def record(self, disk_seconds: float, rows: int) -> None:
        """Record how long a batch that was read without it waited for the disk."""
        self.is_on = disk_seconds > _SLOW * rows

    def preloaded(
        self, chunks: Iterable[Chunk], preload: Callable[[Example], None]
    ) -> Iterator[Chunk]:
        """Yield each chunk once `preload` has run for its examples on another thread."""

        def run(chunk: Chunk) -> float:
            self._threads.add(threading.get_ident())
            own, chunk.stopwatch = chunk.stopwatch, Stopwatch()
            # The worker gets the same error when it reads for itself, and reports it.
            with contextlib.suppress(Exception):
                chunk.map(preload)
            own, chunk.stopwatch = chunk.stopwatch, own
            return own.seconds["disk"]

        reads = [(chunk, chunk.stopwatch, self._readers.submit(run, chunk)) for chunk in chunks]
        waits, for_readers = [], FileWait(self._hanging_file)
        for chunk, stopwatch, read in reads:
            stopwatch.lap("features")
            with for_readers:
                waits.append(read.result())
            stopwatch.lap("disk")
            yield chunk
        # A low quantile, because so many threads also wait for each other.
        self.is_on = sorted(waits)[len(waits) // 4] > _FAST

    def _hanging_file(self) -> str | None:
        return next((wait.path for wait in long_waits(self._threads)), None)

"""Keeping a batch's reads in flight together, for as long as the disk is slow to answer."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from feeder._core.stopwatch import Stopwatch
from feeder._features.examples import Example

# Seconds for one clip. Handing reads to other threads costs more than a fast disk does.
_SLOW, _FAST = 0.002, 0.001
_READS_IN_FLIGHT = 64

# Its threads start only when they are needed.
_readers = ThreadPoolExecutor(_READS_IN_FLIGHT, "feeder-reader")


class ReadAhead:
    def __init__(self) -> None:
        self.is_on = False

    def note(self, disk_seconds: float, rows: int) -> None:
        """What a batch that was read row by row spent on the disk."""
        self.is_on = disk_seconds > _SLOW * rows

    def loaded(self, rows: Iterable[Example], load: Callable[[Example], None]) -> Iterator[Example]:
        """Each item once `load` has run for it on another thread."""

        def run(example: Example) -> float:
            own, example.stopwatch = example.stopwatch, Stopwatch()
            # The worker meets the same fault when it reads for itself, and reports it.
            with contextlib.suppress(Exception):
                load(example)
            own, example.stopwatch = example.stopwatch, own
            return own.seconds["disk"]

        reads = [(example, _readers.submit(run, example)) for example in rows]
        waits = []
        for example, read in reads:
            example.stopwatch.lap("features")
            waits.append(read.result())
            example.stopwatch.lap("disk")
            yield example
        # Not the mean: so many threads also wait for each other.
        self.is_on = sorted(waits)[len(waits) // 4] > _FAST

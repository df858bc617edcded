"""Keeping a batch's reads in flight together, for as long as the disk is slow to answer."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from feeder._batch.items import Item
from feeder._stopwatch import Stopwatch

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

    def loaded(self, rows: Iterable[Item], load: Callable[[Item], None]) -> Iterator[Item]:
        """Each item once `load` has run for it on another thread."""

        def run(item: Item) -> float:
            own, item.stopwatch = item.stopwatch, Stopwatch()
            # The worker meets the same fault when it reads for itself, and reports it.
            with contextlib.suppress(Exception):
                load(item)
            own, item.stopwatch = item.stopwatch, own
            return own.seconds["disk"]

        reads = [(item, _readers.submit(run, item)) for item in rows]
        waits = []
        for item, read in reads:
            item.stopwatch.lap("features")
            waits.append(read.result())
            item.stopwatch.lap("disk")
            yield item
        # Not the mean: so many threads also wait for each other.
        self.is_on = sorted(waits)[len(waits) // 4] > _FAST

"""The batches that are on order, kept up by the receiving thread so that a trainer need not."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from feeder._client.connection import Connection
from feeder._client.dispatcher import PendingRequest, Response
from feeder._core.errors import FeederError
from feeder._wire.address import EpochAddress

_PLANNED_STEPS = 128  # beyond those on order
# Waking a thread can cost the trainer its core. So where steps are quicker than this, the receiving
# thread comes by itself to look what has been taken.
_QUICK_SECONDS = 0.1
_RETRY_SECONDS = 0.001


class BatchAddress(NamedTuple):
    epoch: EpochAddress
    step: int
    rank: int


# The addresses that follow one. It may ask the daemon, so only the trainer's thread calls it.
After = Callable[[BatchAddress], Iterator[BatchAddress]]


class Prefetcher:
    def __init__(
        self, connection: Connection, order: Callable[[BatchAddress], PendingRequest], depth: int
    ):
        self._connection = connection
        self._order = order
        self._depth = depth
        self._awaited: PendingRequest | None = None
        self._placed: deque[tuple[BatchAddress, PendingRequest]] = deque()
        self._planned: deque[BatchAddress] = deque()
        # A finalizer or a signal handler may close the Loader on a thread that holds it.
        self._lock = threading.RLock()
        self._taken_at = -math.inf
        self._pace = math.inf
        self._is_watched = False
        connection.chore = self._look

    def take(self, address: BatchAddress, after: After) -> Response:
        """Afterwards, just the `depth` batches that follow are on order."""
        if not self._placed:
            self._top_up()
        if not (self._planned and self._placed and self._placed[0][0] == address):
            self._plan([address, *itertools.islice(after(address), self._depth + _PLANNED_STEPS)])
        now = time.monotonic()
        self._pace, self._taken_at = now - self._taken_at, now
        self._awaited = call = self._placed[0][1]
        self._placed.popleft()
        # An answer that is still to come wakes the receiving thread anyway.
        must_wake = call.is_answered and not (self._is_watched and self._is_stocked())
        try:
            answer = self._connection.wait(call)
        except FeederError:
            self.withdraw()  # the others may have failed too, for a cause that passes
            raise
        finally:
            self._awaited = None
        if must_wake:
            self._connection.wake()
        return answer

    def withdraw(self) -> None:
        self._plan([])

    def forget_plan(self) -> None:
        """For when `after` may have changed."""
        with self._lock:
            self._planned.clear()

    def _plan(self, addresses: list[BatchAddress]) -> None:
        with self._lock:
            placed, first = dict(self._placed), addresses[: self._depth]
            self._placed, self._planned = deque(), deque()  # as Ctrl-C must find them
            for address in placed.keys() - first:
                self._connection.cancel(placed[address])
            self._placed = deque((each, placed.get(each) or self._order(each)) for each in first)
            self._planned = deque(addresses[self._depth :])

    def _is_stocked(self) -> bool:
        placed = self._placed
        return 2 * len(placed) >= self._depth and placed[0][1].is_answered

    def _look(self) -> float:
        """Returns when to look again: a little after the next batch should have been taken."""
        now, pace, taken_at = time.monotonic(), self._pace, self._taken_at
        self._is_watched = pace < _QUICK_SECONDS and now < taken_at + 2 * pace
        if not self._lock.acquire(blocking=False):  # its holder may be waiting for this thread
            return now + _RETRY_SECONDS
        try:
            self._top_up()
        finally:
            self._lock.release()
        return max(taken_at + 1.2 * pace, now + pace / 4) if self._is_watched else math.inf

    def _top_up(self) -> None:
        with self._lock:
            while self._planned and self._count() < self._depth:
                address = self._planned.popleft()
                self._placed.append((address, self._order(address)))

    def _count(self) -> int:
        placed, awaited = len(self._placed), self._awaited
        return placed + (awaited is not None and not awaited.is_answered)

"""Fetches the bytes of a rank's next batches from an object store, before they are requested."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from feeder._collate.planner import BatchPlan
from feeder._io.source import Prefetched

_MAX_STEPS = 32
# Workers start a rank's batches in nearly, but not exactly, the order of their steps.
_MAX_DISORDER = 64
# What was fetched for a rank is dropped once it has asked for nothing in this time.
_IDLE_SECONDS = 120


@dataclass(eq=False)
class _Cursor:
    """How far one rank of one training job has been fetched ahead."""

    next_step: int
    # It starts at 1 and doubles, so that a trainer that takes one batch wastes little.
    depth: int = 1
    plans: deque[BatchPlan] = field(default_factory=deque)  # from `next_step` on
    held: dict[int, set[Prefetched]] = field(default_factory=dict)
    nbytes: int = 0  # of all that is held
    used_at: float = 0

    def take(self, step: int) -> set[Prefetched]:
        self.nbytes -= _nbytes(fetched := self.held.pop(step))
        return fetched


class PlanPrefetcher:
    """Keeps the next steps of each rank on their way, in equal shares of `budget` bytes.

    All streams of a process share one, so that they share the budget.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._cursors: dict[_Cursor, Hashable] = {}
        self._lock = threading.Lock()

    def advance(
        self,
        key: Hashable,
        step: int,
        own: BatchPlan,
        plans_from: Callable[[int], list[BatchPlan]],
        fetch: Callable[[BatchPlan], set[Prefetched]],
    ) -> set[Prefetched]:
        """Fetch beyond a step whose build begins. Returns its bytes, which the build must keep.

        `key` stands for the epoch and the rank. `plans_from` plans some steps from the given one
        on, or none past the end of the epoch.
        """
        with self._lock:
            cursor = self._find_cursor(key, step)
            if step in cursor.held:
                fetched, cursor.depth = cursor.take(step), min(2 * cursor.depth, _MAX_STEPS)
            else:
                fetched = fetch(own)
            for skipped in [each for each in cursor.held if each < step - _MAX_DISORDER]:
                cursor.take(skipped)
            if cursor.next_step <= step:
                cursor.next_step = step + 1
                cursor.plans.clear()

            # The batch that has just been fetched is a good guess for the size of the next.
            most = self._limit(cursor) - _nbytes(fetched)
            while cursor.next_step <= step + cursor.depth and cursor.nbytes <= most:
                if not cursor.plans:
                    cursor.plans += plans_from(cursor.next_step)
                    if not cursor.plans:
                        break
                cursor.held[cursor.next_step] = ahead = fetch(cursor.plans.popleft())
                cursor.next_step += 1
                cursor.nbytes += _nbytes(ahead)
            if not cursor.held and not cursor.plans:
                del self._cursors[cursor]
            return fetched

    def _find_cursor(self, key: Hashable, step: int) -> _Cursor:
        """Jobs that are at different steps of one epoch have a cursor each."""
        near = (c for c, own in self._cursors.items() if own == key)
        found = next((c for c in near if 0 <= c.next_step - step <= c.depth + _MAX_DISORDER), None)
        cursor = found or _Cursor(step)
        cursor.used_at = time.monotonic()
        self._cursors[cursor] = key
        return cursor

    def _limit(self, cursor: _Cursor) -> float:
        oldest = time.monotonic() - _IDLE_SECONDS
        for idle in [each for each in self._cursors if each.used_at < oldest]:
            del self._cursors[idle]
        by_others = sum(each.nbytes for each in self._cursors) - cursor.nbytes
        return min(self._budget / len(self._cursors), self._budget - by_others)


def _nbytes(fetched: set[Prefetched]) -> int:
    return sum(each.nbytes for each in fetched)

"""Sizing a rank's next steps along with the one that it asks for, which costs next to nothing."""

from collections import deque

from feeder._plan import Plan
from feeder._stream.stream import Job, Stream
from feeder._wire.address import Epoch

_FIRST_STEPS, _MOST_STEPS, _MOST_ROWS = 4, 32, 512  # to size at once
_MOST_KEPT = 1024  # what is not asked for goes once so many newer ones have come

_Key = tuple[Stream, Epoch, int, int]


class Forecast:
    """For one thread. It looks further ahead for as long as a rank goes on step by step."""

    def __init__(self) -> None:
        # Each step's job; and for the step after the last, how many to size from there on.
        self._ahead: dict[_Key, Job | int] = {}
        self._keys: deque[_Key] = deque()

    def job(self, stream: Stream, epoch: Epoch, plan: Plan, step: int, rank: int) -> Job:
        found = self._ahead.pop((stream, epoch, step, rank), _FIRST_STEPS)
        if isinstance(found, Job):
            return found
        most = min(_MOST_ROWS * (len(plan.edges) - 1) // max(len(plan.line), 1), _MOST_STEPS)
        job, *later = stream.jobs(epoch, plan, step, rank, max(min(found, most), 1))
        further = [min(4 * found, most)] if step + len(later) + 1 < plan.steps else []
        entries: list[Job | int] = [*later, *further]
        for number, entry in enumerate(entries, step + 1):
            self._keys.append(key := (stream, epoch, number, rank))
            self._ahead[key] = entry
        while len(self._keys) > _MOST_KEPT:
            self._ahead.pop(self._keys.popleft(), None)
        return job

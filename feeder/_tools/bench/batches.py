"""One rank's batches, numbered on through the epochs, and what the trials have read of them."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from feeder._core.errors import SettingsError
from feeder._stream.stream import Stream
from feeder._wire.messages import BatchRequest


class Tally(NamedTuple):
    audio_seconds: float
    clips: int
    new_clips: int  # those that no earlier batch had


class Batches:
    """Each is handed out once, so that a trial reads other clips than the last while any remain."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._epoch = epoch = stream.epoch()
        began = time.perf_counter()
        self._plan = plan = stream.plan(epoch)
        self.plan_seconds = time.perf_counter() - began
        self.steps = plan.steps
        if not self.steps:
            raise SettingsError(
                f"The stream `{stream.config.name}` has no batches. `feeder check` says why."
            )
        self.largest_bytes = max(
            stream.job(epoch, plan, step, rank).nbytes
            for step, rank in plan.largest(stream.seconds)
        )
        self.taken = 0
        self._was_read = np.zeros(len(stream.seconds), dtype=bool)

    def take(self) -> int:
        self.taken += 1
        return self.taken - 1

    def request(self, number: int) -> BatchRequest:
        epoch, step = divmod(number, self.steps)
        return BatchRequest(self._stream.epoch(epoch), step, 0)

    def tally(self, numbers: Iterable[int]) -> Tally:
        """Notes that these were read. It plans their epochs, so call it when nothing is timed."""
        seconds, rows, new = 0.0, 0, 0
        for want in map(self.request, numbers):
            if want.epoch != self._epoch:
                self._epoch, self._plan = want.epoch, self._stream.plan(want.epoch)
            clips = self._plan.rows(want.step, want.rank).clips
            seconds += float(self._stream.seconds[clips].sum())
            rows += len(clips)
            new += len(np.unique(clips[~self._was_read[clips]]))
            self._was_read[clips] = True
        return Tally(seconds, rows, new)

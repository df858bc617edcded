"""Measures where the time to build a batch goes."""

from time import perf_counter
from typing import Literal

Stage = Literal["disk", "decoding", "features"]


class Stopwatch:
    """Adds up the wall time that one thread spends on the disk, on decoding and on features."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {"disk": 0.0, "decoding": 0.0, "features": 0.0}
        self._last = perf_counter()

    def lap(self, stage: Stage) -> None:
        """Adds the time since the previous lap to `stage`."""
        now = perf_counter()
        self.seconds[stage] += now - self._last
        self._last = now

"""How long the trainer has waited for data, and on what."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from feeder._wire.messages import Report
from feeder._wire.verdict import verdict

# The verdict is about the last hundred batches or so.
_FADE = 0.99


class _Tally:
    def __init__(self) -> None:
        self.batches = 0.0
        self.seconds = 0.0
        self.waited: defaultdict[str, float] = defaultdict(float)

    def add(self, worked: float, waited: float, causes: Mapping[str, float], fade: float) -> None:
        self.batches = self.batches * fade + 1
        self.seconds = self.seconds * fade + worked + waited
        total = sum(causes.values()) or 1.0
        for cause in {*causes, *self.waited}:
            self.waited[cause] = self.waited[cause] * fade + waited * causes.get(cause, 0) / total

    @property
    def share(self) -> float:
        return sum(self.waited.values()) / self.seconds if self.seconds else 0.0

    @property
    def cause(self) -> str | None:
        return max(self.waited, key=self.waited.__getitem__, default=None)


class Waiting:
    def __init__(self) -> None:
        self._startup: float | None = None
        self._handed_out = 0.0
        self._total = _Tally()
        self._recent = _Tally()

    def add(self, asked: float, handed_out: float, causes: Mapping[str, float]) -> None:
        """One batch: when the trainer asked for it and got it, and its journey by cause."""
        worked, waited = max(asked - self._handed_out, 0), handed_out - asked
        self._handed_out = handed_out
        if self._startup is None:
            self._startup = waited
        else:
            self._total.add(worked, waited, causes, fade=1)
            self._recent.add(worked, waited, causes, _FADE)

    def report(self, trainer: str) -> Report:
        recent = self._recent
        return Report(trainer, recent.batches / (recent.seconds or 1), recent.share, recent.cause)

    def stats(self) -> dict[str, Any]:
        return {
            "batches": round(self._total.batches) + (self._startup is not None),
            "startup_seconds": self._startup or 0.0,
            "waited_seconds": sum(self._total.waited.values()),
            "waited_share": self._total.share,
            "waited_on": dict(self._total.waited),
            "verdict": verdict(self._recent.share, self._recent.cause),
        }

"""How long the trainer has waited for data, and on what."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from feeder._wire.messages import TrainerStats, verdict

# The verdict is about the last hundred batches or so.
_FADE = 0.99
# A report may lag by this time, or by this share of the batches.
_FRESH_SECONDS, _FRESH_SHARE = 0.25, 0.1


class _Tally:
    def __init__(self) -> None:
        self.batches = 0.0
        self.seconds = 0.0
        self.waited: defaultdict[str, float] = defaultdict(float)

    def add(self, other: "_Tally", fade: float) -> None:
        self.batches = self.batches * fade + other.batches
        self.seconds = self.seconds * fade + other.seconds
        for cause in {*other.waited, *self.waited}:
            self.waited[cause] = self.waited[cause] * fade + other.waited[cause]

    @property
    def share(self) -> float:
        return sum(self.waited.copy().values()) / self.seconds if self.seconds else 0.0

    @property
    def cause(self) -> str | None:
        waited = self.waited.copy()
        return max(waited, key=waited.__getitem__, default=None)


class WaitStats:
    def __init__(self) -> None:
        self._startup: float | None = None
        self._handed_out = 0.0
        self._uncounted: list[tuple[float, float, Mapping[str, float]]] = []
        self._total = _Tally()
        self._recent = _Tally()

    def add(self, asked: float, handed_out: float, causes: Mapping[str, float]) -> None:
        """One batch: when the trainer asked for it and got it, and its journey by cause."""
        self._uncounted.append((asked, handed_out, causes))
        # Counting is several times cheaper in one go, where the trainer's step leaves caches cold.
        is_stale = handed_out > self._handed_out + _FRESH_SECONDS
        if is_stale or len(self._uncounted) > self._total.batches * _FRESH_SHARE:
            self._count()

    def report(self, trainer: str) -> TrainerStats:
        """Any thread may ask."""
        recent = self._recent
        return TrainerStats(
            trainer, recent.batches / (recent.seconds or 1), recent.share, recent.cause
        )

    def stats(self) -> dict[str, Any]:
        self._count()
        return {
            "batches": round(self._total.batches) + (self._startup is not None),
            "startup_seconds": self._startup or 0.0,
            "waited_seconds": sum(self._total.waited.values()),
            "waited_share": self._total.share,
            "waited_on": dict(self._total.waited),
            "verdict": verdict(self._recent.share, self._recent.cause),
        }

    def _count(self) -> None:
        uncounted, self._uncounted, new = self._uncounted, [], _Tally()
        for asked, handed_out, causes in uncounted:
            worked, waited = max(asked - self._handed_out, 0), handed_out - asked
            self._handed_out = handed_out
            if self._startup is None:
                self._startup = waited
                continue
            new.batches += 1
            new.seconds += worked + waited
            scale = waited / (sum(causes.values()) or 1.0)
            for cause, seconds in causes.items():
                new.waited[cause] += scale * seconds
        self._total.add(new, fade=1)
        self._recent.add(new, _FADE**new.batches)

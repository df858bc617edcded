"""Measures how long the trainer waits for data, and why."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from feeder._wire.messages import TrainerStats, verdict

# With this decay for each batch, the verdict describes about the last hundred batches.
_DECAY = 0.99
# A report may be out of date by this time, or by this share of the batches.
_MAX_LAG_SECONDS, _MAX_LAG_SHARE = 0.25, 0.1


class _WaitTotals:
    """Sums of the batches, the elapsed time and the waiting time, by cause."""

    def __init__(self) -> None:
        self.batches = 0.0
        self.seconds = 0.0
        self.waited: defaultdict[str, float] = defaultdict(float)

    def add(self, other: "_WaitTotals", decay: float) -> None:
        """Multiply these sums by `decay`, then add the other sums."""
        self.batches = self.batches * decay + other.batches
        self.seconds = self.seconds * decay + other.seconds
        for cause in {*other.waited, *self.waited}:
            self.waited[cause] = self.waited[cause] * decay + other.waited[cause]

    @property
    def waited_share(self) -> float:
        # The dict is copied here and below, because another thread may be changing it.
        return sum(self.waited.copy().values()) / self.seconds if self.seconds else 0.0

    @property
    def main_cause(self) -> str | None:
        waited = self.waited.copy()
        return max(waited, key=waited.__getitem__, default=None)


class WaitStats:
    """Records how long the trainer waits for each batch, for `Loader.stats` and the daemon."""

    def __init__(self) -> None:
        self._startup_seconds: float | None = None
        self._last_received_at = 0.0
        self._uncounted: list[tuple[float, float, Mapping[str, float]]] = []
        self._total = _WaitTotals()
        self._recent = _WaitTotals()
        # The batches a second, the share of time spent waiting, and its main cause.
        self._recent_summary: tuple[float, float, str | None] = 0.0, 0.0, None

    def add(self, asked_at: float, received_at: float, causes: Mapping[str, float]) -> None:
        """Record when the trainer asked for a batch and got it, and its seconds by cause."""
        self._uncounted.append((asked_at, received_at, causes))
        # A training step leaves the CPU's caches cold, so it is several times cheaper to sum many
        # batches at once.
        is_stale = received_at > self._last_received_at + _MAX_LAG_SECONDS
        if is_stale or len(self._uncounted) > self._total.batches * _MAX_LAG_SHARE:
            self._update_totals()

    def report(self, trainer: str) -> TrainerStats:
        """Summarize the recent batches for `feeder status`. Any thread may call this."""
        return TrainerStats(trainer, *self._recent_summary)

    def stats(self) -> dict[str, Any]:
        self._update_totals()
        return {
            "batches": round(self._total.batches) + (self._startup_seconds is not None),
            "startup_seconds": self._startup_seconds or 0.0,
            "waited_seconds": sum(self._total.waited.values()),
            "waited_share": self._total.waited_share,
            "waited_on": dict(self._total.waited),
            "verdict": verdict(self._recent.waited_share, self._recent.main_cause),
        }

    def _update_totals(self) -> None:
        uncounted, self._uncounted, new = self._uncounted, [], _WaitTotals()
        for asked_at, received_at, causes in uncounted:
            worked, waited = max(asked_at - self._last_received_at, 0), received_at - asked_at
            self._last_received_at = received_at
            if self._startup_seconds is None:
                self._startup_seconds = waited
                continue
            new.batches += 1
            new.seconds += worked + waited
            # The wait is split among the causes in proportion to their seconds.
            scale = waited / (sum(causes.values()) or 1.0)
            for cause, seconds in causes.items():
                new.waited[cause] += scale * seconds
        self._total.add(new, decay=1)
        recent = self._recent
        recent.add(new, _DECAY**new.batches)
        rate = recent.batches / (recent.seconds or 1)
        self._recent_summary = rate, recent.waited_share, recent.main_cause

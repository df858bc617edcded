"""What has been made of each feature, and how much is still to come."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from feeder._core.arrays import Ints
from feeder._core.errors import DataError
from feeder._prepare.tasks import RequiredEntries
from feeder._prepare.workers import EntryResult
from feeder._store.rows import ROW
from feeder._stream.stream import Stream

# Failures count by the task, since bad clips often lie together. A feature that has worked before
# gets more patience, but a disk that has gone must not cost a stream the rest of its clips.
_TASKS_IF_NEVER_WORKED, _TASKS_IF_WORKED = 8, 64
_FEWEST_CLIPS = 24


@dataclass
class FeatureProgress:
    """One collection's, over all the streams that use it."""

    name: str
    is_loss: bool
    clips: int = 0
    to_make: int = 0
    audio_to_make: float = 0  # in seconds, as are all such
    made: int = 0
    audio_made: float = 0
    nbytes: int = 0
    seconds: float = 0
    failures: list[tuple[str, str]] = field(default_factory=list)  # id and cause
    failed_tasks: int = 0  # since the last value was made
    skipped: int = 0

    @property
    def stored(self) -> int:
        """Made by an earlier run, or by one beside this."""
        return self.clips - self.to_make + self.skipped

    @property
    def expected_bytes(self) -> float:
        """Of all that this run makes, going by what it has made."""
        return self.made and self.nbytes * self.audio_to_make / self.audio_made

    @property
    def has_worked(self) -> bool:
        return bool(self.made or self.stored)

    @property
    def is_hopeless(self) -> bool:
        if self.has_worked:
            return self.failed_tasks >= _TASKS_IF_WORKED
        count = len(self.failures)
        is_plain = count >= _FEWEST_CLIPS and self.failed_tasks >= _TASKS_IF_NEVER_WORKED
        return is_plain or 0 < count == self.clips


class PrepareProgress:
    def __init__(self, needs: Sequence[RequiredEntries]) -> None:
        self._needs = {(need.stream.config.name, need.number): need for need in needs}
        self._by_key: dict[str, FeatureProgress] = {}
        self.reading_seconds = 0.0
        self.done = 0
        self.total = sum(len(need.to_make) for need in needs)
        for need in needs:
            stored, stream = need.stored, need.stream
            if stored.key not in self._by_key:
                is_taken = any(account.name == stored.name for account in self.features)
                name = f"{stored.name} ({stream.config.name})" if is_taken else stored.name
                self._by_key[stored.key] = FeatureProgress(
                    name, stored in stream.builder.losses.values()
                )
            account = self._by_key[stored.key]
            account.clips += len(need.clips)
            account.to_make += len(need.to_make)
            account.audio_to_make += _audio(need.stream, need.to_make)

    @property
    def features(self) -> list[FeatureProgress]:
        return [account for account in self._by_key.values() if not account.is_loss]

    def add(self, outcomes: Sequence[EntryResult]) -> None:
        """Take in one task's outcomes. Raises DataError for a feature that fails on every clip."""
        failed = set()
        for order, nbytes, failure, seconds, reading_seconds in outcomes:
            need = self._needs[order.stream, order.stored]
            account = self._by_key[need.stored.key]
            if failure is not None:
                account.failures.append((need.stream.table.id(order.clip), failure))
                # A run that tries only the known bad clips again is no bad sign.
                if not (account.has_worked and need.stored.lookup.failed[order.clip]):
                    failed.add(need.stored.key)
            elif nbytes is None:
                account.skipped += 1
            else:
                account.made += 1
                account.failed_tasks = 0
                account.nbytes += nbytes + ROW.itemsize
                account.audio_made += _audio(need.stream, np.array([order.clip]))
                account.seconds += seconds
                self.reading_seconds += reading_seconds
        self.done += len(outcomes)
        for key in failed:
            self._by_key[key].failed_tasks += 1
        for account in self.features:
            if account.is_hopeless:
                id, cause = account.failures[-1]
                raise DataError(
                    f"`{account.name}` fails for one clip after another, so the fault is hardly "
                    f"theirs. The last of {len(account.failures):,} was {id!r}: {cause}"
                )


def _audio(stream: Stream, clips: Ints) -> float:
    """A hair more than the truth, so that clips of unknown length weigh alike and not nothing."""
    return float(stream.table.seconds(clips).sum()) + 1e-6 * len(clips)

"""Counts the entries that `feeder prepare` has made, and stops a run that keeps failing."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from feeder._core.arrays import Ints
from feeder._core.errors import DataError
from feeder._prepare.tasks import RequiredEntries
from feeder._prepare.workers import EntryResult
from feeder._store.rows import ROW
from feeder._stream.stream import Stream

# A run stops after this many failed tasks in a row. It counts tasks and not clips, because bad
# clips are often neighbours. A feature that has worked before may fail more often, but not without
# limit: if a disk disappears, all remaining clips would be recorded as failed and be left out.
_MAX_FAILED_TASKS_IF_NEVER_WORKED = 8
_MAX_FAILED_TASKS_IF_WORKED = 64
# A feature that has never worked must also have failed for this many clips, or for all of them.
_MIN_FAILED_CLIPS = 24


@dataclass
class FeatureProgress:
    """The counts, sizes and failures of one stored feature during `feeder prepare`.

    Streams that use the same collection share one of these.
    """

    name: str
    is_loss: bool  # an aligner's losses are stored too, but are not reported as a feature
    clips: int = 0
    to_make: int = 0
    audio_to_make: float = 0  # in seconds
    made: int = 0
    audio_made: float = 0  # in seconds
    nbytes: int = 0
    seconds: float = 0  # the time spent on computing
    failures: list[tuple[str, str]] = field(default_factory=list)  # clip id and cause
    failed_tasks: int = 0  # since the last entry was made
    skipped: int = 0  # entries that another run has made meanwhile

    @property
    def stored(self) -> int:
        """The number of entries that an earlier or a concurrent run has made."""
        return self.clips - self.to_make + self.skipped

    @property
    def expected_bytes(self) -> float:
        """An estimate of the bytes that this run will add, from what it has made so far."""
        return self.made and self.nbytes * self.audio_to_make / self.audio_made

    @property
    def has_worked(self) -> bool:
        return bool(self.made or self.stored)

    @property
    def keeps_failing(self) -> bool:
        if self.has_worked:
            return self.failed_tasks >= _MAX_FAILED_TASKS_IF_WORKED
        count = len(self.failures)
        if count >= _MIN_FAILED_CLIPS and self.failed_tasks >= _MAX_FAILED_TASKS_IF_NEVER_WORKED:
            return True
        return 0 < count == self.clips


class PrepareProgress:
    """Adds up the results of the workers of `feeder prepare`, for each feature and in total."""

    def __init__(self, required: Sequence[RequiredEntries]) -> None:
        self._required = {
            (entries.stream.config.name, entries.feature_index): entries for entries in required
        }
        self._by_collection: dict[str, FeatureProgress] = {}
        self.reading_seconds = 0.0
        self.done = 0
        self.total = sum(len(entries.to_make) for entries in required)
        for entries in required:
            feature, stream = entries.feature, entries.stream
            if feature.key not in self._by_collection:
                is_name_taken = any(other.name == feature.name for other in self.features)
                name = f"{feature.name} ({stream.config.name})" if is_name_taken else feature.name
                is_loss = feature in stream.builder.losses.values()
                self._by_collection[feature.key] = FeatureProgress(name, is_loss)
            progress = self._by_collection[feature.key]
            progress.clips += len(entries.clips)
            progress.to_make += len(entries.to_make)
            progress.audio_to_make += _audio_seconds(stream, entries.to_make)

    @property
    def features(self) -> list[FeatureProgress]:
        return [progress for progress in self._by_collection.values() if not progress.is_loss]

    def add(self, results: Sequence[EntryResult]) -> None:
        """Count the results of one task. Raises `DataError` if a feature keeps failing."""
        failed_collections = set()
        for entry, nbytes, failure, seconds, reading_seconds in results:
            required = self._required[entry.stream, entry.feature_index]
            feature, stream = required.feature, required.stream
            progress = self._by_collection[feature.key]
            if failure is not None:
                progress.failures.append((stream.table.id(entry.clip), failure))
                # A clip that failed in an earlier run too does not mean that the feature is broken.
                if not (progress.has_worked and feature.lookup.failed[entry.clip]):
                    failed_collections.add(feature.key)
            elif nbytes is None:
                progress.skipped += 1
            else:
                progress.made += 1
                progress.failed_tasks = 0
                progress.nbytes += nbytes + ROW.itemsize
                progress.audio_made += _audio_seconds(stream, np.array([entry.clip]))
                progress.seconds += seconds
                self.reading_seconds += reading_seconds
        self.done += len(results)
        for key in failed_collections:
            self._by_collection[key].failed_tasks += 1
        for progress in self.features:
            if progress.keeps_failing:
                id, cause = progress.failures[-1]
                raise DataError(
                    f"`{progress.name}` fails for one clip after another, so the cause is "
                    "probably the field's function or settings, and not the clips. The last of "
                    f"{len(progress.failures):,} failed clips was {id!r}: {cause}"
                )


def _audio_seconds(stream: Stream, clips: Ints) -> float:
    """Sum the durations, plus 1 µs each so that clips of unknown length have equal weight."""
    return float(stream.table.seconds(clips).sum()) + 1e-6 * len(clips)

"""Runs `feeder prepare`: computes the stored features that some streams lack."""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from feeder._core.errors import DataError, FeederError
from feeder._io import locks
from feeder._prepare.progress import PrepareProgress
from feeder._prepare.tasks import batched_call, cut_into_tasks, find_required_entries
from feeder._prepare.workers import PrepareWorkers
from feeder._stream.catalog import ProgressDisplay, StreamCatalog
from feeder._stream.stream import Stream

log = logging.getLogger("feeder")

# A model takes seconds for each clip, and progress is shown only when a task ends.
_MAX_TASK_CLIPS_WITH_MODELS = 4
# The disk space that a feature needs is estimated once this many of its clips are made.
_CLIPS_FOR_ESTIMATE = 8


class PrepareJob:
    """One run of `feeder prepare`, which computes the missing entries of the feature store.

    `catalog` must be opened with `preparing=True`. `names` chooses streams, and defaults to all.
    With `verify`, damaged entries count as missing.
    """

    def __init__(
        self, catalog: StreamCatalog, names: Sequence[str] = (), verify: bool = False
    ) -> None:
        self.catalog = catalog
        chosen = (catalog.stream(name) for name in dict.fromkeys(names or catalog.config.streams))
        self.streams: list[Stream] = [stream for stream in chosen if stream.builder.stored]
        self._required = find_required_entries(self.streams, verify)
        self.totals = PrepareProgress(self._required)
        self.runs_models = any(
            entries.feature.is_model and len(entries.to_make) for entries in self._required
        )
        self.has_batched_functions = any(batched_call(each.feature) for each in self._required)

    def run(
        self, start_workers: Callable[["PrepareJob"], PrepareWorkers], display: ProgressDisplay
    ) -> None:
        """Make the missing entries. `start_workers` is called only if there are any."""
        totals = self.totals
        if not totals.total:
            return
        is_space_checked = False
        with _closing(start_workers(self)) as pool, display("Preparing") as progress:
            max_clips = _MAX_TASK_CLIPS_WITH_MODELS if self.runs_models else pool.max_task_clips
            for results in pool.run(cut_into_tasks(self._required, pool.workers, max_clips)):
                totals.add(results)
                if progress:
                    progress(totals.done, totals.total)
                if not is_space_checked and self._can_estimate_size():
                    self._check_disk_space()
                    is_space_checked = True
        self._check_all_stored()

    def _can_estimate_size(self) -> bool:
        """Return whether a few clips are made of every feature with a large share of the work."""
        features = self.totals.features
        most = max(feature.to_make for feature in features)
        large = (feature for feature in features if 10 * feature.to_make >= most)
        return all(feature.made >= min(_CLIPS_FOR_ESTIMATE, feature.to_make) for feature in large)

    def _check_disk_space(self) -> None:
        features, folder = self.totals.features, self.catalog.store.folder
        expected = sum(feature.expected_bytes for feature in features)
        free = _free_bytes(folder)
        log.info(
            "This will add about %s to %s, where %s is free",
            format_bytes(expected),
            folder,
            format_bytes(free),
        )
        if expected - sum(feature.nbytes for feature in features) > free:
            raise DataError(
                f"The features need about {format_bytes(expected)}, and {folder} has "
                f"{format_bytes(free)} free. Free some space (see `feeder store`), or set `store` "
                "under [server] to a larger disk."
            )

    def _check_all_stored(self) -> None:
        lost = 0
        for entries in self._required:
            entries.feature.reload()
            lost += int(entries.feature.missing[entries.to_make].sum())
        if lost:
            raise FeederError(
                f"{lost:,} entries were computed, but are not in {self.catalog.store.folder}. The "
                "feature store was probably pruned during this run. Run the command again to "
                "compute them."
            )


@contextmanager
def _closing(workers: PrepareWorkers) -> Iterator[PrepareWorkers]:
    """Close the workers at the end. After Ctrl-C, they do not wait long for the store's lock."""
    try:
        yield workers
    except KeyboardInterrupt:
        with locks.giving_up():
            try:
                workers.close()
            except DataError as error:
                log.warning("%s The last entries were not stored.", error)
        raise
    except BaseException:
        workers.close()
        raise
    workers.close()


def format_bytes(nbytes: float) -> str:
    """Format a number of bytes, such as "1.5 MB"."""
    for unit in ("kB", "MB", "GB", "TB"):  # noqa: B007
        nbytes /= 1000
        if nbytes < 999.95:
            break
    return f"{nbytes:,.1f} {unit}"


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free

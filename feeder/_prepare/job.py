"""One run of `feeder prepare`."""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from feeder._core.errors import DataError, FeederError
from feeder._prepare.progress import PrepareProgress
from feeder._prepare.tasks import cut_into_tasks, find_needs
from feeder._prepare.workers import PrepareWorkers
from feeder._stream.catalog import Display, StreamCatalog
from feeder._stream.stream import Stream

log = logging.getLogger("feeder")

# A model takes seconds for a clip, and progress is counted by the task.
_MOST_CLIPS_WITH_MODELS = 4
_SAMPLE_CLIPS = 8


class PrepareJob:
    """`catalog` must be `preparing`."""

    def __init__(
        self, catalog: StreamCatalog, names: Sequence[str] = (), verify: bool = False
    ) -> None:
        self.catalog = catalog
        chosen = (catalog.stream(name) for name in dict.fromkeys(names or catalog.config.streams))
        self.streams: list[Stream] = [stream for stream in chosen if stream.builder.stored]
        self._needs = find_needs(self.streams, verify)
        self.totals = PrepareProgress(self._needs)
        self.runs_models = any(need.stored.is_model and len(need.to_make) for need in self._needs)

    def run(self, hire: Callable[["PrepareJob"], PrepareWorkers], display: Display) -> None:
        totals = self.totals
        if not totals.total:
            return
        is_sized = False
        with closing(hire(self)) as pool, display("Preparing") as progress:
            most_clips = _MOST_CLIPS_WITH_MODELS if self.runs_models else pool.most_clips
            for outcomes in pool.run(cut_into_tasks(self._needs, pool.workers, most_clips)):
                totals.add(outcomes)
                if progress:
                    progress(totals.done, totals.total)
                if not is_sized and self._has_sample():
                    self._check_room()
                    is_sized = True
        self._check_stored()

    def _has_sample(self) -> bool:
        """Of every feature that has a good part of the work."""
        features = self.totals.features
        most = max(account.to_make for account in features)
        large = (account for account in features if 10 * account.to_make >= most)
        return all(account.made >= min(_SAMPLE_CLIPS, account.to_make) for account in large)

    def _check_room(self) -> None:
        features, folder = self.totals.features, self.catalog.store.folder
        expected = sum(account.expected_bytes for account in features)
        free = _free_bytes(folder)
        log.info(
            "This will add about %s to %s, where %s is free", size(expected), folder, size(free)
        )
        if expected - sum(account.nbytes for account in features) > free:
            raise DataError(
                f"The features need about {size(expected)}, and {folder} has {size(free)} free. "
                "Make room (see `feeder store`), or set `store` under [server] to a larger disk."
            )

    def _check_stored(self) -> None:
        lost = 0
        for need in self._needs:
            need.stored.reload()
            lost += int(need.stored.missing[need.to_make].sum())
        if lost:
            raise FeederError(
                f"{lost:,} entries were made, but are not in {self.catalog.store.folder}, which "
                "must have been pruned meanwhile. Run the command again to make those."
            )


def size(nbytes: float) -> str:
    for unit in ("kB", "MB", "GB", "TB"):  # noqa: B007
        nbytes /= 1000
        if nbytes < 999.95:
            break
    return f"{nbytes:,.1f} {unit}"


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free

"""Examines the audio files of a listing in parallel, each once."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._corpus import audio
from feeder._corpus.audio import Layout, Unreadable
from feeder._corpus.columns import Strings
from feeder._corpus.index import PACKED_LAYOUT, Index
from feeder._corpus.listing import Listing
from feeder._corpus.paths import Speller
from feeder._corpus.watch import Watch

Progress = Callable[[int, int], None]

_MAX_FILES_PER_TASK = 256
_MAX_WATCHED_FAULTS = 10_000


class Probes(NamedTuple):
    """What was found for each row of a listing."""

    paths: Strings
    """As spelt on disk."""
    files: NDArray[np.int64]
    """The first row that has the same audio."""
    layouts: NDArray[np.uint8]
    frames: NDArray[np.int64]
    sample_rates: NDArray[np.int64]
    channels: NDArray[np.int64]
    faults: dict[int, str]
    """Why a row's audio is unusable."""


def probe_files(
    listing: Listing, watch: Watch, earlier: Index | None, workers: int, progress: Progress | None
) -> Probes:
    """Probe every file, but for those that are unchanged since the `earlier` index."""
    files = _first_rows(listing.paths, listing.members)
    rows = np.flatnonzero(files == np.arange(len(files)))
    prober = _Prober(listing, watch, earlier)
    _in_parallel(prober.examine, rows, workers, progress)

    faulty = np.flatnonzero(np.isin(files, list(prober.faults))).tolist()
    faults = {row: prober.faults[files.item(row)] for row in faulty}
    layouts, signals, paths = prober.layouts[files], prober.signals[files], listing.paths
    if prober.respelt:
        paths = Strings.of(map(prober.respelt.get, files.tolist(), listing.paths))
        files = _first_rows(paths, listing.members)
    return Probes(paths, files, layouts, signals[:, 0], signals[:, 1], signals[:, 2], faults)


class _Prober:
    """Fills in rows; threads may do so at once, each for rows of its own."""

    def __init__(self, listing: Listing, watch: Watch, earlier: Index | None) -> None:
        self.layouts = np.zeros((len(listing), PACKED_LAYOUT.size), np.uint8)
        self.signals = np.zeros((len(listing), 3), np.int64)
        self.faults: dict[int, str] = {}
        self.respelt: dict[int, str] = {}
        self._listing = listing
        self._watch = watch
        self._speller = Speller()
        self._earlier = earlier
        self._earlier_rows = _rows_by_key(earlier) if earlier else {}

    def examine(self, rows: NDArray[np.intp]) -> int:
        for row, (offset, length) in zip(
            rows.tolist(), self._listing.members[rows].tolist(), strict=True
        ):
            path = self._listing.paths[row]
            found = self._probe(path, offset, length)
            if isinstance(found, str):
                found = self._try_again(row, path, offset, length)
            if isinstance(found, str):
                self.faults[row] = found
            else:
                PACKED_LAYOUT.pack_into(self.layouts.data, row * PACKED_LAYOUT.size, *found)
                self.signals[row] = found.frames, found.sample_rate, found.channels
        return len(rows)

    def _try_again(self, row: int, listed: str, offset: int, length: int) -> Layout | str:
        path = self._speller.find(listed)
        if path and path != listed:
            self.respelt[row] = path
            self._watch.add(path.rpartition(os.sep)[0])
        # Mending a file, or finishing its copy, leaves the time of its folder as it was.
        elif path and len(self.faults) < _MAX_WATCHED_FAULTS:
            self._watch.add(path)
        return self._probe(path or listed, offset, length)

    def _probe(self, path: str, offset: int, length: int) -> Layout | str:
        try:
            return self._recall(path, offset) or audio.probe(path, offset, length)
        except Unreadable as error:
            return str(error)
        except (FileNotFoundError, NotADirectoryError):
            return "audio file not found"
        except OSError as error:
            return f"cannot read the audio file ({error.strerror})"

    def _recall(self, path: str, offset: int) -> Layout | None:
        row = self._earlier_rows.get(_key(path, offset))
        if row is None or self._earlier is None:
            return None
        layout = self._earlier.layout(row)
        status = os.stat(path)  # noqa: PTH116
        same = (status.st_size, status.st_mtime_ns) == (layout.size, layout.modified)
        settled = max(status.st_mtime_ns, status.st_ctime_ns) < self._earlier.notes["settled"]
        return layout if same and settled else None


def _key(path: str, offset: int) -> str:
    return f"{path}\0{offset}" if offset else path


def _rows_by_key(index: Index) -> dict[str, int]:
    return {_key(index.path(row), index.layout(row).offset): row for row in range(len(index))}


def _first_rows(paths: Strings, members: NDArray[np.int64]) -> NDArray[np.int64]:
    first: dict[str, int] = {}
    keys = map(_key, paths, members[:, 0].tolist())
    return np.fromiter(map(first.setdefault, keys, range(len(paths))), np.int64, len(paths))


def _in_parallel(
    examine: Callable[[NDArray[np.intp]], int],
    rows: NDArray[np.intp],
    workers: int,
    progress: Progress | None,
) -> None:
    step = min(_MAX_FILES_PER_TASK, len(rows) // (8 * workers) + 1)
    tasks = (rows[start : start + step] for start in range(0, len(rows), step))
    pool = ThreadPoolExecutor(workers, thread_name_prefix="feeder-index")
    try:
        done = 0
        for count in pool.map(examine, tasks):
            done += count
            if progress:
                progress(done, len(rows))
    finally:
        pool.shutdown(cancel_futures=True)

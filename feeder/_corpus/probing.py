"""Examines the audio files of a listing in parallel, each once."""

import os
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._corpus import audio
from feeder._corpus.audio import Layout, Unreadable
from feeder._corpus.audio.layout import check_length
from feeder._corpus.columns import Strings
from feeder._corpus.durations import stated_signals
from feeder._corpus.index import PACKED_LAYOUT, Index
from feeder._corpus.listing import Listing
from feeder._corpus.parallel import Progress, in_parallel
from feeder._corpus.paths import Speller
from feeder._corpus.watch import MAX_WATCHED_FAULTS, Watch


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
    files = _first_rows(listing.paths, listing)
    rows = np.flatnonzero((files == np.arange(len(files))) & listing.has_file)
    prober = _Prober(listing, watch, earlier)
    for _ in in_parallel(prober.examine, rows.data, workers, progress):
        pass
    if not listing.has_file.all():
        prober.take_stated()

    faulty = np.flatnonzero(np.isin(files, list(prober.faults))).tolist()
    faults = {row: prober.faults[files.item(row)] for row in faulty}
    layouts, signals, paths = prober.layouts[files], prober.signals[files], listing.paths
    if prober.respelt:
        paths = Strings.of(map(prober.respelt.get, files.tolist(), listing.paths))
        files = _first_rows(paths, listing)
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

    def examine(self, row: int) -> None:
        path = self._listing.paths[row]
        offset, length = self._listing.members[row].tolist()
        found = self._probe(path, offset, length)
        if isinstance(found, str):
            found = self._try_again(row, path, offset, length)
        if isinstance(found, str):
            self.faults[row] = found
        else:
            self._fill(row, found)

    def take_stated(self) -> None:
        """Fill in the rows that have no audio file."""
        samples, rates = stated_signals(self._listing)
        for row in np.flatnonzero(~self._listing.has_file).tolist():
            layout = Layout(b"", rates.item(row), 1, samples.item(row), 0, 0, 0, 0, 0)
            try:
                check_length(layout.frames, layout.sample_rate)
                if not layout.frames:
                    raise Unreadable("no samples or frames")
                self._fill(row, layout)
            except Unreadable as error:
                self.faults[row] = str(error)

    def _fill(self, row: int, layout: Layout) -> None:
        PACKED_LAYOUT.pack_into(self.layouts.data, row * PACKED_LAYOUT.size, *layout)
        self.signals[row] = layout.frames, layout.sample_rate, layout.channels

    def _try_again(self, row: int, listed: str, offset: int, length: int) -> Layout | str:
        path = self._speller.find(listed)
        if path and path != listed:
            self.respelt[row] = path
            self._watch.add_folder_of(path)
        # Mending a file, or finishing its copy, leaves the time of its folder as it was.
        elif path and len(self.faults) < MAX_WATCHED_FAULTS:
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


def _first_rows(paths: Strings, listing: Listing) -> NDArray[np.int64]:
    first: dict[str, int] = {}
    keys = map(_key, paths, listing.members[:, 0].tolist())
    rows = np.fromiter(map(first.setdefault, keys, range(len(paths))), np.int64, len(paths))
    return np.where(listing.has_file, rows, np.arange(len(rows)))

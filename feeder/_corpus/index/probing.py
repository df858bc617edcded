"""Examines the audio files of a listing in parallel, each once."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._codecs import audio
from feeder._codecs.array_refs import AUDIO, MEL
from feeder._codecs.audio_info import AudioInfo, check_length
from feeder._core.parallel import Progress, in_parallel
from feeder._corpus.columns import CategoryColumn, StringColumn
from feeder._corpus.entry import FrameTiming
from feeder._corpus.file_watcher import MAX_WATCHED_FAULTS, FileWatcher
from feeder._corpus.index.array_columns import lengths_of
from feeder._corpus.index.index import PACKED_LAYOUT, CorpusIndex
from feeder._corpus.index.listing import Listing
from feeder._corpus.index.paths import Speller
from feeder._io.source import BadDataError


class Probes(NamedTuple):
    """What was found for each row of a listing."""

    paths: StringColumn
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
    listing: Listing,
    watch: FileWatcher,
    earlier: CorpusIndex | None,
    workers: int,
    progress: Progress | None,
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
        paths = StringColumn.of(map(prober.respelt.get, files.tolist(), listing.paths))
        files = _first_rows(paths, listing)
    return Probes(paths, files, layouts, signals[:, 0], signals[:, 1], signals[:, 2], faults)


class _Prober:
    """Fills in rows; threads may do so at once, each for rows of its own."""

    def __init__(self, listing: Listing, watch: FileWatcher, earlier: CorpusIndex | None) -> None:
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
            layout = AudioInfo(b"", rates.item(row), 1, samples.item(row), 0, 0, 0, 0, 0)
            try:
                check_length(layout.frames, layout.sample_rate)
                if not layout.frames:
                    raise BadDataError("no samples or frames")
                self._fill(row, layout)
            except BadDataError as error:
                self.faults[row] = str(error)

    def _fill(self, row: int, layout: AudioInfo) -> None:
        PACKED_LAYOUT.pack_into(self.layouts.data, row * PACKED_LAYOUT.size, *layout)
        self.signals[row] = layout.frames, layout.sample_rate, layout.channels

    def _try_again(self, row: int, listed: str, offset: int, length: int) -> AudioInfo | str:
        path = self._speller.find(listed)
        if path and path != listed:
            self.respelt[row] = path
            self._watch.add_folder_of(path)
        # Mending a file, or finishing its copy, leaves the time of its folder as it was.
        elif path and len(self.faults) < MAX_WATCHED_FAULTS:
            self._watch.add(path)
        return self._probe(path or listed, offset, length)

    def _probe(self, path: str, offset: int, length: int) -> AudioInfo | str:
        try:
            return self._recall(path, offset) or audio.probe_audio(path, offset, length)
        except BadDataError as error:
            return str(error)
        except (FileNotFoundError, NotADirectoryError):
            return "audio file not found"
        except OSError as error:
            return f"cannot read the audio file ({error.strerror})"

    def _recall(self, path: str, offset: int) -> AudioInfo | None:
        row = self._earlier_rows.get(_key(path, offset))
        if row is None or self._earlier is None:
            return None
        layout = self._earlier.audio_info(row)
        status = os.stat(path)  # noqa: PTH116
        same = (status.st_size, status.st_mtime_ns) == (layout.size, layout.modified)
        settled = max(status.st_mtime_ns, status.st_ctime_ns) < self._earlier.metadata["settled"]
        return layout if same and settled else None


def _key(path: str, offset: int) -> str:
    return f"{path}\0{offset}" if offset else path


def _rows_by_key(index: CorpusIndex) -> dict[str, int]:
    return {_key(index.path(row), index.audio_info(row).offset): row for row in range(len(index))}


def _first_rows(paths: StringColumn, listing: Listing) -> NDArray[np.int64]:
    first: dict[str, int] = {}
    keys = map(_key, paths, listing.members[:, 0].tolist())
    rows = np.fromiter(map(first.setdefault, keys, range(len(paths))), np.int64, len(paths))
    return np.where(listing.has_file, rows, np.arange(len(rows)))


# MERGED: How long the clips are that have no audio file to measure.


NOMINAL = FrameTiming(16_000, 160)
"""Where nothing states the timing, batches are still planned by length: 100 frames a second."""


def stated_signals(listing: Listing) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The samples and the sample rate of each row, by the best evidence that it has."""
    facts, columns = listing.facts, listing.arrays.columns
    timed_rate = next((timing.sample_rate for timing in facts.timing.values()), None)
    default_rate = facts.sample_rate or timed_rate or NOMINAL.sample_rate
    rates = np.where(listing.sample_rates > 0, listing.sample_rates, default_rate)
    samples = listing.samples
    if AUDIO in columns:
        lengths = lengths_of(columns[AUDIO], len(listing))
        samples = np.where(lengths >= 0, lengths, samples)

    def rank(name: str) -> tuple[bool, bool, bool, float]:
        """Without timing, an array of one length, such as an embedding, says least."""
        column = columns[name]
        is_fixed = bool(column.lengths.min() == column.lengths.max())
        return name not in facts.timing, name != MEL, is_fixed, -float(column.lengths.mean())

    for name in sorted(columns, key=rank):
        rate, hop = facts.timing.get(name, NOMINAL)
        lengths = lengths_of(columns[name], len(listing))
        estimate = np.ceil(lengths * (rates * float(hop) / rate)).clip(0, 1 << 62).astype(np.int64)
        samples = np.where((samples < 0) & (lengths >= 0), estimate, samples)
    return np.maximum(samples, 0), rates


# MERGED: Finds whole numbers that were read as speakers or texts, but state each clip's length.
# MERGED:
# MERGED: `a.wav|2000|Go on.` may be speaker 2000, or two seconds. Only the audio can tell.
# MERGED:


_SAMPLE_ROWS = 1000
_UNITS_PER_SECOND = (1000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_FEWEST_TO_CORRELATE = 20


def forget_lengths(listing: Listing, probes: Probes, default_speaker: str) -> None:
    """Empties the speakers or the texts, if they are lengths."""
    rows = len(listing)
    if _are_lengths(listing.speakers.name_of, probes):
        listing.speakers = CategoryColumn(
            np.zeros(rows, np.int32), StringColumn.of([default_speaker])
        )
    if _are_lengths(listing.texts.__getitem__, probes):
        listing.texts = StringColumn.of([""] * rows)


def _are_lengths(cell_of: Callable[[int], str], probes: Probes) -> bool:
    rows = np.flatnonzero(probes.frames > 0)[:_SAMPLE_ROWS]
    cells = list(map(cell_of, rows.tolist()))
    if not cells or not all(cell.isdecimal() and len(cell) < 16 for cell in cells):
        return False
    numbers = np.array(list(map(float, cells)))
    rates = probes.sample_rates[rows]
    seconds = probes.frames[rows] / rates
    for unit in (rates, *_UNITS_PER_SECOND):
        if np.isclose(numbers, seconds * unit, rtol=0.005, atol=1).mean() > 0.8:
            return True
    # In another unit, or measured before the audio was trimmed
    varied = min(len(np.unique(each)) for each in (numbers, seconds)) >= _FEWEST_TO_CORRELATE
    return bool(varied and np.median(numbers) >= 100 and np.corrcoef(numbers, seconds)[0, 1] > 0.95)

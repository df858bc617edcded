"""Finds the length, sample rate and channels of every entry in a corpus listing.

Audio files are probed in parallel, each once. For an entry without one, the length comes from its
arrays or from what the corpus states.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._codecs import audio
from feeder._codecs.array_refs import AUDIO, MEL
from feeder._codecs.audio_info import PACKED_AUDIO_INFO, AudioInfo, check_length
from feeder._core.parallel import Progress, parallel_map
from feeder._corpus.columns import CategoryColumn, StringColumn
from feeder._corpus.entry import FrameTiming
from feeder._corpus.file_watcher import MAX_WATCHED_BAD_FILES, FileWatcher
from feeder._corpus.index.array_columns import lengths_of
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.index.length_columns import holds_lengths
from feeder._corpus.index.listing import CorpusListing
from feeder._corpus.index.paths import FuzzyFileFinder
from feeder._io.remote import PARALLEL_REQUESTS, is_url
from feeder._io.source import BadDataError, stat_file

NOMINAL_TIMING = FrameTiming(16_000, 160)
"""The timing of arrays that state none, so that batches can be planned: 100 frames a second."""


class ProbeResults(NamedTuple):
    """The audio info, or the error, that probing found for each row of a corpus listing."""

    paths: StringColumn
    """The paths as they are spelt on disk, which may differ from the manifest."""
    files: NDArray[np.int64]
    """For each row, the first row that has the same audio file."""
    audio_infos: NDArray[np.uint8]
    """[rows, bytes]: each row's `PACKED_AUDIO_INFO`."""
    frames: NDArray[np.int64]
    sample_rates: NDArray[np.int64]
    channels: NDArray[np.int64]
    errors: dict[int, str]
    """The reason, for each row whose audio is unusable."""


def probe_files(
    listing: CorpusListing,
    watcher: FileWatcher,
    earlier: CorpusIndex | None,
    workers: int,
    progress: Progress | None,
) -> ProbeResults:
    """Probe every audio file, except those that are unchanged since the `earlier` index."""
    files = _first_rows(listing.paths, listing)
    rows = np.flatnonzero((files == np.arange(len(files))) & listing.has_file)
    prober = _AudioProber(listing, watcher, earlier)
    if len(rows) and is_url(listing.paths[rows.item(0)]):
        workers = max(workers, PARALLEL_REQUESTS)
    for _ in parallel_map(prober.probe_row, rows.data, workers, progress):
        pass
    if not listing.has_file.all():
        prober.fill_rows_without_files()

    failed = np.flatnonzero(np.isin(files, list(prober.errors))).tolist()
    errors = {row: prober.errors[files.item(row)] for row in failed}
    audio_infos, dimensions, paths = (
        prober.audio_infos[files],
        prober.dimensions[files],
        listing.paths,
    )
    if prober.corrected_paths:
        paths = StringColumn.of(map(prober.corrected_paths.get, files.tolist(), listing.paths))
        files = _first_rows(paths, listing)
    return ProbeResults(
        paths, files, audio_infos, dimensions[:, 0], dimensions[:, 1], dimensions[:, 2], errors
    )


class _AudioProber:
    """Probes the audio of a listing's rows and collects the results.

    Several threads may use it at once, each for different rows.
    """

    def __init__(
        self, listing: CorpusListing, watcher: FileWatcher, earlier: CorpusIndex | None
    ) -> None:
        self.audio_infos = np.zeros((len(listing), PACKED_AUDIO_INFO.size), np.uint8)
        self.dimensions = np.zeros((len(listing), 3), np.int64)
        """Each row's frames, sample rate and channels."""
        self.errors: dict[int, str] = {}
        self.corrected_paths: dict[int, str] = {}
        self._listing = listing
        self._watcher = watcher
        self._speller = FuzzyFileFinder()
        self._earlier = earlier
        self._earlier_rows = _rows_by_key(earlier) if earlier else {}

    def probe_row(self, row: int) -> None:
        path = self._listing.paths[row]
        offset, length = self._listing.members[row].tolist()
        if header := self._listing.headers.get(row):
            self._fill(row, AudioInfo(*header, offset, length, *stat_file(path).stamp))
            return
        found = self._probe(path, offset, length)
        if isinstance(found, str):
            found = self._retry(row, path, offset, length)
        if isinstance(found, str):
            self.errors[row] = found
        else:
            self._fill(row, found)

    def fill_rows_without_files(self) -> None:
        """Fill in the rows that have no audio file."""
        samples, rates = _estimate_lengths(self._listing)
        for row in np.flatnonzero(~self._listing.has_file).tolist():
            info = AudioInfo(b"", rates.item(row), 1, samples.item(row), 0, 0, 0, 0, 0)
            try:
                check_length(info.frames, info.sample_rate)
                if not info.frames:
                    raise BadDataError("no samples or frames")
                self._fill(row, info)
            except BadDataError as error:
                self.errors[row] = str(error)

    def _fill(self, row: int, info: AudioInfo) -> None:
        PACKED_AUDIO_INFO.pack_into(self.audio_infos.data, row * PACKED_AUDIO_INFO.size, *info)
        self.dimensions[row] = info.frames, info.sample_rate, info.channels

    def _retry(self, row: int, listed: str, offset: int, length: int) -> AudioInfo | str:
        """Probe again after a failure, under the name that the file really has on disk."""
        path = self._speller.find(listed)
        if path and path != listed:
            self.corrected_paths[row] = path
            self._watcher.add_folder_of(path)
        # Fixing a file, or finishing its copy, does not change the time of its folder.
        elif (path or is_url(listed)) and len(self.errors) < MAX_WATCHED_BAD_FILES:
            self._watcher.add(listed)
        return self._probe(path or listed, offset, length)

    def _probe(self, path: str, offset: int, length: int) -> AudioInfo | str:
        try:
            return self._earlier_info(path, offset) or audio.probe_audio(path, offset, length)
        except BadDataError as error:
            return str(error)
        except (FileNotFoundError, NotADirectoryError):
            return "audio file not found"
        except OSError as error:
            return f"cannot read the audio file ({error.strerror})"

    def _earlier_info(self, path: str, offset: int) -> AudioInfo | None:
        """The audio info from the earlier index, if the file has not changed since."""
        row = self._earlier_rows.get(_audio_key(path, offset))
        if row is None or self._earlier is None:
            return None
        info = self._earlier.audio_info(row)
        status = stat_file(path)
        is_same = status.stamp == (info.file_size, info.modified_ns)
        return info if is_same and status.is_older_than(self._earlier.metadata["settled"]) else None


def _audio_key(path: str, offset: int) -> str:
    return f"{path}\0{offset}" if offset else path


def _rows_by_key(index: CorpusIndex) -> dict[str, int]:
    return {
        _audio_key(index.path(row), index.audio_info(row).offset): row for row in range(len(index))
    }


def _first_rows(paths: StringColumn, listing: CorpusListing) -> NDArray[np.int64]:
    first: dict[str, int] = {}
    keys = map(_audio_key, paths, listing.members[:, 0].tolist())
    rows = np.fromiter(map(first.setdefault, keys, range(len(paths))), np.int64, len(paths))
    return np.where(listing.has_file, rows, np.arange(len(rows)))


def _estimate_lengths(listing: CorpusListing) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Estimate the samples and the sample rate of rows without an audio file."""
    corpus, columns = listing.metadata, listing.arrays.columns
    timed_rate = next((timing.sample_rate for timing in corpus.timing.values()), None)
    default_rate = corpus.sample_rate or timed_rate or NOMINAL_TIMING.sample_rate
    rates = np.where(listing.sample_rates > 0, listing.sample_rates, default_rate)
    samples = listing.samples
    if AUDIO in columns:
        lengths = lengths_of(columns[AUDIO], len(listing))
        samples = np.where(lengths >= 0, lengths, samples)

    def priority(name: str) -> tuple[bool, bool, bool, float]:
        """Prefer arrays with timing. One of fixed length, such as an embedding, says least."""
        column = columns[name]
        is_fixed = bool(column.lengths.min() == column.lengths.max())
        return name not in corpus.timing, name != MEL, is_fixed, -float(column.lengths.mean())

    for name in sorted(columns, key=priority):
        rate, hop = corpus.timing.get(name, NOMINAL_TIMING)
        lengths = lengths_of(columns[name], len(listing))
        estimate = np.ceil(lengths * (rates * float(hop) / rate)).clip(0, 1 << 62).astype(np.int64)
        samples = np.where((samples < 0) & (lengths >= 0), estimate, samples)
    return np.maximum(samples, 0), rates


def clear_length_columns(
    listing: CorpusListing, probes: ProbeResults, default_speaker: str
) -> None:
    """Clear the speakers or the texts, if that column really holds the clips' lengths."""
    rows = len(listing)
    if holds_lengths(listing.speakers.name_of, probes.frames, probes.sample_rates):
        listing.speakers = CategoryColumn(
            np.zeros(rows, np.int32), StringColumn.of([default_speaker])
        )
    if holds_lengths(listing.texts.__getitem__, probes.frames, probes.sample_rates):
        listing.texts = StringColumn.of([""] * rows)

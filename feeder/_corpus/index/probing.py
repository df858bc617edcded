"""Finds the length, sample rate and channels of every entry in a corpus listing.

Audio files are probed in parallel, each once. For an entry without one, the length comes from its
arrays or from what the corpus states. stated_lengths.py saves most probes of files in a store.
"""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._codecs import audio
from feeder._codecs.array_refs import AUDIO, MEL
from feeder._codecs.audio_info import (
    AUDIO_INFO_DTYPE,
    MAX_RECORDING_SECONDS,
    PACKED_AUDIO_INFO,
    SAMPLE_BYTES,
    STATED,
    TOO_LONG,
    AudioInfo,
)
from feeder._codecs.containers import ID3V1_BYTES
from feeder._core.errors import StorageUnavailableError
from feeder._core.parallel import Progress, parallel_map
from feeder._corpus.columns import PathColumn, split_paths
from feeder._corpus.entry import FrameTiming
from feeder._corpus.file_watcher import MAX_WATCHED_BAD_FILES, FileWatcher
from feeder._corpus.index.array_columns import lengths_of
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.index.large_arrays import find_repeats, row_blocks
from feeder._corpus.index.listing import CorpusListing
from feeder._corpus.index.parts import path_hashes
from feeder._corpus.index.paths import FuzzyFileFinder
from feeder._corpus.index.stated_lengths import take_stated_headers
from feeder._io.failures import check_readable, is_passing, read_error
from feeder._io.remote import PARALLEL_REQUESTS, is_url
from feeder._io.source import BadDataError, Stamp, stat_file

NOMINAL_TIMING = FrameTiming(16_000, 160)
"""The timing of arrays that state none, so that batches can be planned: 100 frames a second."""

# Looking up an earlier index costs about this share of a probe, for each of its rows.
_LOOK_UP_COST = 0.02
# An index of an earlier revision (see build.py) may hold only the first part of a joined file.
_JOINED_FILES_REVISION = 3
_LIBSNDFILE_SYSTEM_ERROR = 2  # it could not open or read the file


class ProbeResults(NamedTuple):
    """The audio info, or the error, that probing found for each row of a corpus listing."""

    paths: PathColumn
    """The paths as they are spelt on disk, which may differ from the manifest."""
    files: NDArray[np.int64]
    """For each row, the first row that has the same audio file."""
    audio_infos: NDArray[np.uint8]
    """[rows, bytes]: each row's `PACKED_AUDIO_INFO`."""
    offsets: NDArray[np.int64]
    frames: NDArray[np.int64]
    sample_rates: NDArray[np.int32]
    channels: NDArray[np.uint8]
    errors: dict[int, str]
    """The reason, for each row whose audio is unusable."""
    rechecked: int = 0
    """How many files were probed only because their times were too recent for the earlier index."""


def probe_files(
    listing: CorpusListing,
    watcher: FileWatcher,
    earlier: CorpusIndex | None,
    workers: int,
    progress: Progress | None,
    trusts_manifest: bool,
) -> ProbeResults:
    """Probe every audio file that has no header yet, unless the `earlier` index still knows it.

    With `trusts_manifest`, a file in a store may get the header that its manifest states.
    """
    packed = np.require(listing.audio_infos, requirements=["C", "W"])
    infos = packed.reshape(-1).view(AUDIO_INFO_DTYPE)
    files = _first_rows(listing, listing.path_hashes, infos["offset"])
    is_first = files == np.arange(len(files))
    rows = np.flatnonzero(is_first & listing.has_file & (infos["sample_rate"] == 0))
    is_worth_it = earlier and len(rows) > _LOOK_UP_COST * len(earlier)
    prober = _AudioProber(listing.paths, infos, watcher, earlier if is_worth_it else None)
    if trusts_manifest and len(rows) and listing.paths.is_remote:
        take_stated_headers(listing, infos, files, earlier)
        codecs = infos["codec"][rows]
        rows = rows[(codecs == b"") | ((codecs == STATED) & bool(is_worth_it))]
    if len(rows) and is_url(listing.paths[rows.item(0)]):
        workers = max(workers, PARALLEL_REQUESTS)
    for _ in parallel_map(prober.probe_row, rows.data, workers, progress):
        pass
    errors = prober.errors
    if not listing.has_file.all():
        errors |= _fill_rows_without_files(listing, infos)

    for block in row_blocks(0 if is_first.all() else len(files)):
        packed[block] = packed[files[block]]
    has_failed = np.zeros(len(files), bool)
    has_failed[list(errors)] = True
    errors = {row: errors[files.item(row)] for row in np.flatnonzero(has_failed[files]).tolist()}
    paths = listing.paths
    if prober.corrected_paths:
        paths = PathColumn(split_paths(map(prober.corrected_paths.get, files.data, paths)))
        files = _first_rows(listing, path_hashes(paths), infos["offset"])
    frames, rates = infos["frames"].copy(), infos["sample_rate"].astype(np.int32)
    channels = infos["channels"].copy()
    offsets, rechecked = infos["offset"], prober.earlier.rechecked if prober.earlier else 0
    return ProbeResults(paths, files, packed, offsets, frames, rates, channels, errors, rechecked)


class _AudioProber:
    """Probes the audio of a listing's rows, and writes the results into `infos`.

    Several threads may use it at once, each for different rows.
    """

    def __init__(
        self,
        paths: PathColumn,
        infos: NDArray[np.void],
        watcher: FileWatcher,
        earlier: CorpusIndex | None,
    ) -> None:
        self.errors: dict[int, str] = {}
        self.corrected_paths: dict[int, str] = {}
        self._paths = paths
        self._infos = infos.view(np.uint8).data
        self._watcher = watcher
        self._speller = FuzzyFileFinder()
        self.earlier = _EarlierProbes(earlier) if earlier else None

    def probe_row(self, row: int) -> None:
        path, at = self._paths[row], row * PACKED_AUDIO_INFO.size
        listed = AudioInfo._make(PACKED_AUDIO_INFO.unpack_from(self._infos, at))
        found: AudioInfo | str
        if self.earlier and listed.codec == STATED:  # a probe may have corrected the manifest
            found = self.earlier.find(path, listed.offset, listed[-2:]) or listed
        else:
            found = self._probe(path, listed.offset, listed.length)
        if isinstance(found, str):
            found = self._retry(row, path, listed.offset, listed.length)
        if isinstance(found, str):
            self.errors[row] = found
        else:
            PACKED_AUDIO_INFO.pack_into(self._infos, at, *found)

    def _retry(self, row: int, listed: str, offset: int, length: int) -> AudioInfo | str:
        """Probe again after a failure, under the name that the file really has on disk."""
        path = self._speller.find(listed)
        if path and path != listed:
            self.corrected_paths[row] = path
            self._watcher.add_folder_of(path)
        # Fixing a file, or finishing its copy, does not change the time of its folder.
        elif (path or is_url(listed)) and len(self.errors) < MAX_WATCHED_BAD_FILES:
            self._watcher.add(listed)
        return self._probe(path or listed, offset, length, is_last_try=True)

    def _probe(
        self, path: str, offset: int, length: int, is_last_try: bool = False
    ) -> AudioInfo | str:
        try:
            if is_last_try:
                check_readable(path, offset, length)
            known = self.earlier.find(path, offset) if self.earlier else None
            return known or audio.probe_audio(path, offset, length)
        except BadDataError as error:
            if is_last_try and getattr(error.__cause__, "code", None) == _LIBSNDFILE_SYSTEM_ERROR:
                raise StorageUnavailableError(f"Cannot read {path}: {error.__cause__}") from error
            return str(error)
        except (FileNotFoundError, NotADirectoryError):
            return "audio file not found"
        except OSError as error:
            if is_passing(error):
                raise read_error(path, error) from error
            if is_last_try and isinstance(error, PermissionError):
                self._watcher.add_refused(path)
            return f"cannot read the audio file ({error.strerror})"


class _EarlierProbes:
    """Finds the audio info of a file in an earlier index, by a sorted table of hashes."""

    def __init__(self, index: CorpusIndex) -> None:
        self.rechecked = 0
        self._index = index
        self._knows_joined_files = index.metadata.get("revision", 1) >= _JOINED_FILES_REVISION
        keys = ((index.path(row), index.audio_info(row).offset) for row in range(len(index)))
        hashes = np.fromiter(map(hash, keys), np.int64, len(index))
        self._rows = hashes.argsort()
        self._hashes = hashes[self._rows].data

    def find(self, path: str, offset: int, listed: Stamp | None = None) -> AudioInfo | None:
        """Returns None if the file is new, has changed, or was not probed.

        `listed` is an object's present version, if a listing has shown it.
        """
        at = bisect_left(self._hashes, hash((path, offset)))
        row = self._rows.item(min(at, len(self._rows) - 1))
        info = self._index.audio_info(row)
        if (self._index.path(row), info.offset) != (path, offset) or info.codec == STATED:
            return None
        if not (self._knows_joined_files or _ends_with_samples(info)):
            return None
        if listed:
            return info if listed == (info.file_size, info.modified_ns) else None
        status = stat_file(path)
        is_same = status.stamp == (info.file_size, info.modified_ns)
        if is_same and status.is_older_than(self._index.metadata["settled"]):
            return info
        self.rechecked += is_same
        return None


def _ends_with_samples(info: AudioInfo) -> bool:
    """Whether the file is uncompressed, and has no room for another file after its samples."""
    size = SAMPLE_BYTES.get(info.codec, 0) * info.channels * info.frames
    return size > 0 and info.length - info.header_bytes - size <= ID3V1_BYTES


def _first_rows(
    listing: CorpusListing, hashes: NDArray[np.uint64], offsets: NDArray[np.int64]
) -> NDArray[np.int64]:
    repeats, firsts = find_repeats(listing.has_file, *hashes.T, offsets)
    files = np.arange(len(listing))
    files[repeats] = firsts
    return files


def _fill_rows_without_files(listing: CorpusListing, infos: NDArray[np.void]) -> dict[int, str]:
    """Returns the errors of the rows whose length cannot be used."""
    samples, rates = _estimate_lengths(listing)
    is_usable = (samples > 0) & (samples <= MAX_RECORDING_SECONDS * rates)
    rows = ~listing.has_file & is_usable
    infos[rows] = np.zeros((), AUDIO_INFO_DTYPE)
    for name, values in (("frames", samples[rows]), ("sample_rate", rates[rows]), ("channels", 1)):
        infos[name][rows] = values
    return {
        row: TOO_LONG if samples[row] else "no samples or frames"
        for row in np.flatnonzero(~listing.has_file & ~is_usable).tolist()
    }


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

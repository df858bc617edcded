"""Lets a format's reader scan many files in parallel, and skip those that have not changed."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from feeder._core.parallel import Progress, parallel_map
from feeder._corpus.entry import SkippedClip
from feeder._corpus.file_watcher import MAX_WATCHED_BAD_FILES, FileWatcher
from feeder._io.cache_files import UnwritableError, load_arrays, save_arrays, write_pieces
from feeder._io.failures import check_readable, is_passing, read_error
from feeder._io.remote import PARALLEL_REQUESTS, is_url
from feeder._io.source import BadDataError, Stamp, stat_file

ScanResult = TypeVar("ScanResult")

UNPACKED = "unpacked"
"""The cache's subfolder for decompressed copies of files."""
_RESULTS_ARRAY = "found-v1"

# For each path: the file's size, its modification time, and the encoded result of its scan.
_SavedResults = dict[bytes, tuple[int, int, bytes]]


class FileScanner:
    """Runs a function on many files in parallel, and caches each result until its file changes.

    The results are saved in `cache_folder`, whose lock the caller holds. Without that folder,
    nothing is saved.
    """

    def __init__(
        self,
        watcher: FileWatcher,
        cache_folder: Path | None = None,
        workers: int = 1,
        progress: Progress | None = None,
    ) -> None:
        self._watcher = watcher
        self._cache_folder = cache_folder
        self._workers = workers
        self._progress = progress
        self._stamps: dict[str, Stamp] = {}

    def scan(
        self,
        paths: Sequence[str],
        scan_file: Callable[[str], ScanResult],
        result_type: type[ScanResult],
        name: str,
    ) -> Iterator[ScanResult | SkippedClip]:
        """Yield `scan_file(path)` for each path, in order.

        If it raises `BadDataError` or `OSError`, a `SkippedClip` is yielded instead, but a
        passing error stops the scan. Results are cached under `name`, so `scan_file` may depend
        only on the file and the corpus's settings, and must return a `result_type` that msgspec
        can encode.
        """
        file = self._cache_folder / f"examined-{name}.arrays" if self._cache_folder else None
        settled, earlier = _load_results(file)
        decoder = msgspec.msgpack.Decoder(result_type)
        to_save: _SavedResults = {}
        has_scanned = False

        def scan_one(path: str) -> ScanResult | SkippedClip:
            nonlocal has_scanned
            try:
                status = stat_file(path)
                if not status.is_regular:
                    raise BadDataError("not a file but a folder or a device")
                key = os.fsencode(path)
                stamp = self._stamps[path] = status.stamp
                known = earlier.get(key)
                if known and known[:2] == stamp and status.is_older_than(settled):
                    with suppress(msgspec.DecodeError):
                        to_save[key] = known
                        return decoder.decode(known[2])
                try:
                    found = scan_file(path)
                except BadDataError:
                    check_readable(path)
                    found = scan_file(path)
            except BadDataError as error:
                return SkippedClip(path, 0, str(error))
            except (FileNotFoundError, NotADirectoryError):
                return SkippedClip(path, 0, "file not found")
            except OSError as error:
                if is_passing(error):
                    raise read_error(path, error) from error
                if isinstance(error, PermissionError):
                    self._watcher.add_refused(path)
                return SkippedClip(path, 0, f"cannot read the file ({error.strerror})")
            has_scanned = True
            with suppress(UnicodeEncodeError, OverflowError):
                to_save[key] = (*stamp, msgspec.msgpack.encode(found))
            return found

        bad_files = 0
        workers = max(self._workers, PARALLEL_REQUESTS if paths and is_url(paths[0]) else 1)
        results = parallel_map(scan_one, paths, workers, self._progress)
        for done, (path, found) in enumerate(zip(paths, results, strict=True), 1):
            self._watcher.add_folder_of(path)
            # Fixing a file, or finishing its copy, does not change the time of its folder.
            if (
                isinstance(found, SkippedClip)
                and (bad_files := bad_files + 1) <= MAX_WATCHED_BAD_FILES
            ):
                self._watcher.add(path)
            # Save before the last result is yielded, because the reader may not ask for more.
            if file and done == len(paths) and (has_scanned or len(to_save) != len(earlier)):
                encoded = msgspec.msgpack.encode((self._watcher.settled_ns, to_save))
                with suppress(UnwritableError):
                    save_arrays(file, {_RESULTS_ARRAY: np.frombuffer(encoded, np.uint8)})
            yield found

    def stamp(self, path: str) -> Stamp:
        """A file's size and modification time. If it was scanned, they are from before that."""
        return self._stamps.get(path) or stat_file(path).stamp

    def unpack(self, path: str, name: str, pieces: Iterable[bytes]) -> str:
        """Save `pieces`, the content of the compressed file `path`, and return the copy's path."""
        key = hashlib.blake2b(os.fsencode(name), digest_size=8).hexdigest()
        copy = (self._cache_folder or self._watcher.cache) / UNPACKED / key
        _, modified = self.stamp(path)
        write_pieces(copy, pieces)
        # With the original's time, unpacking it again does not make the copy look changed.
        os.utime(copy, ns=(modified, modified))
        return str(copy.absolute())


def _load_results(file: Path | None) -> tuple[int, _SavedResults]:
    """Load the `settled` time and the results of the previous scan."""
    arrays = load_arrays(file) if file else None
    if not arrays or _RESULTS_ARRAY not in arrays:
        return 0, {}
    return msgspec.msgpack.decode(arrays[_RESULTS_ARRAY].data, type=tuple[int, _SavedResults])

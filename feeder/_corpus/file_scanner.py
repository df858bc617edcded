"""Lets a reader look into many files in parallel, and only into those that have changed."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from feeder._core.parallel import Progress, in_parallel
from feeder._corpus.entry import SkippedClip
from feeder._corpus.file_watcher import MAX_WATCHED_FAULTS, FileWatcher
from feeder._io.cache_files import load_arrays, save_arrays, write_pieces
from feeder._io.source import BadDataError

Found = TypeVar("Found")

UNPACKED = "unpacked"
_MEMORY = "found-v1"

# By path: the size, the time of change, and what was found, still encoded.
_Memory = dict[bytes, tuple[int, int, bytes]]


class FileScanner:
    """Keeps its findings in `home`, whose lock the caller holds; without one, it keeps none."""

    def __init__(
        self,
        watch: FileWatcher,
        home: Path | None = None,
        workers: int = 1,
        progress: Progress | None = None,
    ) -> None:
        self._watch = watch
        self._home = home
        self._workers = workers
        self._progress = progress
        self._stamps: dict[str, tuple[int, int]] = {}

    def scan(
        self, paths: Sequence[str], look: Callable[[str], Found], kind: type[Found], name: str
    ) -> Iterator[Found | SkippedClip]:
        """`look(path)` for each path in order, or why it raised `Unreadable` or `OSError`.

        Findings are kept under `name`, so `look` may depend only on the file and the corpus's
        settings, and must return a `kind` that msgspec can encode.
        """
        file = self._home / f"examined-{name}.arrays" if self._home else None
        settled, earlier = _recall(file)
        decoder = msgspec.msgpack.Decoder(kind)
        memory: _Memory = {}

        def examine_one(path: str) -> Found | SkippedClip:
            try:
                status = os.stat(path)  # noqa: PTH116
                if not stat.S_ISREG(status.st_mode):
                    raise BadDataError("not a file but a folder or a device")
                key = os.fsencode(path)
                stamp = self._stamps[path] = status.st_size, status.st_mtime_ns
                known = earlier.get(key)
                if known and known[:2] == stamp and max(stamp[1], status.st_ctime_ns) < settled:
                    with suppress(msgspec.DecodeError):
                        memory[key] = known
                        return decoder.decode(known[2])
                found = look(path)
            except BadDataError as error:
                return SkippedClip(path, 0, str(error))
            except (FileNotFoundError, NotADirectoryError):
                return SkippedClip(path, 0, "file not found")
            except OSError as error:
                return SkippedClip(path, 0, f"cannot read the file ({error.strerror})")
            with suppress(UnicodeEncodeError, OverflowError):
                memory[key] = (*stamp, msgspec.msgpack.encode(found))
            return found

        faults = 0
        results = in_parallel(examine_one, paths, self._workers, self._progress)
        for done, (path, found) in enumerate(zip(paths, results, strict=True), 1):
            self._watch.add_folder_of(path)
            # Mending a file, or finishing its copy, leaves the time of its folder as it was.
            if isinstance(found, SkippedClip) and (faults := faults + 1) <= MAX_WATCHED_FAULTS:
                self._watch.add(path)
            # Before the last is given, as a reader need not ask for more.
            if file and done == len(paths):
                encoded = msgspec.msgpack.encode((self._watch.settled, memory))
                save_arrays(file, {_MEMORY: np.frombuffer(encoded, np.uint8)})
            yield found

    def stamp(self, path: str) -> tuple[int, int]:
        """A file's size and time of change; from before it was examined, if it was."""
        if stamp := self._stamps.get(path):
            return stamp
        status = os.stat(path)  # noqa: PTH116
        return status.st_size, status.st_mtime_ns

    def unpack(self, path: str, name: str, pieces: Iterable[bytes]) -> str:
        """Keep `pieces`, the content of the compressed file `path`, in the cache. Says where."""
        key = hashlib.blake2b(os.fsencode(name), digest_size=8).hexdigest()
        copy = (self._home or self._watch.cache) / UNPACKED / key
        _, modified = self.stamp(path)
        write_pieces(copy, pieces)
        # So unpacking the same file again changes nothing for those who read the copy.
        os.utime(copy, ns=(modified, modified))
        return str(copy.absolute())


def _recall(file: Path | None) -> tuple[int, _Memory]:
    arrays = load_arrays(file) if file else None
    if not arrays or _MEMORY not in arrays:
        return 0, {}
    return msgspec.msgpack.decode(arrays[_MEMORY].data, type=tuple[int, _Memory])

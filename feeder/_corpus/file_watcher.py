"""Tells cheaply whether the manifests and folders behind an index have changed."""

import os
import time
import zlib
from contextlib import suppress
from pathlib import Path

from feeder._io.cache_files import checksum_of

# File times may be as coarse as this (FAT), so a second change that soon can leave no trace.
TICK_NS = 2_000_000_000

MAX_WATCHED_FAULTS = 10_000

Stamps = dict[str, list[int]]


class FileWatcher:
    """Stamps each manifest and folder, just before it is read."""

    def __init__(self, cache: Path) -> None:
        self.cache = cache.resolve()
        """Never part of a corpus, though it may lie inside one."""
        self.settled = time.time_ns() - TICK_NS
        """A file last changed before this time cannot change again unnoticed."""
        self.stamps: Stamps = {}

    def add(self, path: str | Path) -> None:
        path = str(path)
        if path not in self.stamps:
            stamp = _times(path)
            if stamp and max(stamp[1:]) >= self.settled:
                stamp.append(_content(path))
            self.stamps[path] = stamp

    def add_folder_of(self, path: str) -> None:
        self.add(path.rpartition(os.sep)[0] or os.sep)


def unchanged(stamps: Stamps) -> bool:
    return all(
        _times(path) == stamp[:3] and (len(stamp) <= 3 or _content(path) == stamp[3])
        for path, stamp in stamps.items()
    )


def _times(path: str) -> list[int]:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _content(path: str) -> int:
    with suppress(OSError):
        if Path(path).is_dir():
            with os.scandir(os.fsencode(path)) as children:
                return sum(zlib.crc32(child.name) for child in children)
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return checksum_of(file)
    return -1

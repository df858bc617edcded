"""Checks cheaply whether the manifests and folders that an index was built from have changed."""

import os
import time
import zlib
from contextlib import suppress
from pathlib import Path

from feeder._core.parallel import parallel_map
from feeder._io.cache_files import checksum_of
from feeder._io.listings import list_tree
from feeder._io.remote import PARALLEL_REQUESTS, has_listing, is_url
from feeder._io.source import open_file, open_source, stat_file

# File times may be as coarse as this (on FAT), so a second change within it may not show.
TICK_NS = 2_000_000_000

MAX_WATCHED_BAD_FILES = 10_000

_TREE = "/**"
_REFUSED = "/?refused"

Stamps = dict[str, list[int]]
"""For each path: its size, modification time and change time, or nothing if it is missing.

A path that changed very recently also has a checksum of its content.
"""


class FileWatcher:
    """Records the size and times of manifests and folders, so that later changes can be detected.

    Add each path just before it is read.
    """

    def __init__(self, cache: Path) -> None:
        self.cache = cache.resolve()
        """The cache folder. It is never part of a corpus, though it may be inside one."""
        self.settled_ns = time.time_ns() - TICK_NS
        """If a file last changed before this time (in ns), any further change alters its times."""
        self.stamps: Stamps = {}

    def add(self, path: str | Path) -> None:
        path = str(path)
        if path not in self.stamps:
            stamp = _size_and_times(path)
            if stamp and max(stamp[1:]) >= self.settled_ns:
                stamp.append(_content_checksum(path))
            self.stamps[path] = stamp

    def add_folder_of(self, path: str) -> None:
        """Does nothing in a store, where a listing for each folder of clips would take minutes."""
        if not is_url(path):
            self.add(path.rpartition(os.sep)[0] or os.sep)

    def add_refused(self, path: str) -> None:
        """Say that a file may not be opened. That can change while its times stay the same."""
        if not is_url(path):
            self.stamps[f"{path}{_REFUSED}"] = []

    def add_tree(self, url: Path) -> None:
        """Say that all folders below `url` will be added, so that one listing serves them."""
        self.add(f"{url}{_TREE}")


def count_refused(stamps: Stamps) -> int:
    return sum(path.endswith(_REFUSED) for path in stamps)


def is_unchanged(stamps: Stamps) -> bool:
    """Whether every path is still as a `FileWatcher` recorded it."""

    def is_same(path: str) -> bool:
        stamp = stamps[path]
        return _size_and_times(path) == stamp[:3] and (
            len(stamp) <= 3 or _content_checksum(path) == stamp[3]
        )

    # In a store, a folder comes before its objects, and its listing answers for them.
    on_web = [path for path in stamps if not has_listing(path)]
    return all(map(is_same, filter(has_listing, stamps))) and all(
        parallel_map(is_same, on_web, PARALLEL_REQUESTS, None)
    )


def _size_and_times(path: str) -> list[int]:
    try:
        if is_url(path) and path.endswith(_TREE):
            list_tree(path.removesuffix(_TREE))
            return []
        if path.endswith(_REFUSED):
            open_source(path := path.removesuffix(_REFUSED)).close()
        status = stat_file(path)
    except (OSError, ValueError):
        return []
    return [status.size, status.modified_ns, status.changed_ns]


def _content_checksum(path: str) -> int:
    """A checksum of a file's bytes or of the names in a folder, or -1 if it cannot be read."""
    with suppress(OSError):
        if Path(path).is_dir():
            with os.scandir(os.fsencode(path)) as children:
                return sum(zlib.crc32(child.name) for child in children)
        if stat_file(Path(path)).is_regular:
            with open_file(path) as file:
                return checksum_of(file)
    return -1

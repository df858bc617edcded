"""A local cache of limited size for data that was downloaded or decompressed.

Every entry is a file, in one of 256 folders. All processes of a host share the cache without a
lock. They count each folder's bytes in one mapped file, and an eviction counts its folder again,
which corrects any update that a race or a kill has lost.
"""

import hashlib
import logging
import os
import random
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import google_crc32c
import numpy as np
import platformdirs

from feeder._core.arrays import Ints
from feeder._io.cache_files import record_use, write_pieces
from feeder._io.mapping import map_file

log = logging.getLogger("feeder")

DEFAULT_BYTES = 50_000 * 2**20

_FOLDERS = 256
_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 4096  # a file takes whole blocks of its disk
_EVICTED_SHARE = 0.1  # of one folder's files at a time


class DiskCache:
    """Keeps files under keys, and removes old ones when all of them exceed `limit` bytes.

    A key must name the version of its data, since an entry is never replaced.
    """

    def __init__(self, cache: Path, limit: int | None = None) -> None:
        self.limit = limit or DEFAULT_BYTES
        self.keeps_remote_reads = limit is not None
        self.folder = cache / "data-v1"
        self._evicted_bytes = 0
        self._has_warned = False

    @property
    def is_too_small(self) -> bool:
        """Whether this process has had to remove much to make room."""
        return self._evicted_bytes > self.limit // 10

    def get(self, key: str, fill: Callable[[], Iterable[bytes | memoryview]]) -> Path:
        """Return the file for `key`. If there is none, it is written from the pieces of `fill`.

        Open it at once, because any process may evict it later.
        """
        path = self._path(key)
        record_use(path)
        if not path.exists():
            write_pieces(path, fill())
            with suppress(OSError):  # the cache may have been deleted, or be full by now
                self._count(path, path.stat().st_size)
        return path

    def open(self, key: str) -> BinaryIO:
        """Open the file that `get` has written, or raise `FileNotFoundError`."""
        record_use(path := self._path(key))
        return path.open("rb")

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def read(self, key: str) -> memoryview | None:
        """Return what `write` has saved, or None if it is absent or damaged."""
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        data = content[:-_CHECKSUM_BYTES]
        return memoryview(data) if _checksum(data) == content[-_CHECKSUM_BYTES:] else None

    def write(self, key: str, data: bytes) -> None:
        """Save a small entry if the disk allows it. A checksum takes the place of a slow fsync."""
        path = self._path(key)
        temporary = path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                file.writelines((data, _checksum(data)))
            temporary.replace(path)
            self._count(path, len(data) + _CHECKSUM_BYTES)
        except OSError as error:
            with suppress(OSError):
                temporary.unlink()
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "Cannot write to %s: %s. Later epochs will read from the object store again. "
                    "Lower `data_cache_mb`, or move `cache` to another disk.",
                    *(self.folder, error.strerror),
                )

    def _path(self, key: str) -> Path:
        name = hashlib.blake2b(os.fsencode(key), digest_size=16).hexdigest()
        return self.folder / name[:2] / name[2:]

    @cached_property
    def _sizes(self) -> Ints:
        with (self.folder / "sizes").open("ab+") as file:
            # Real zeros, since writing to a mapped hole on a full disk would end the process.
            file.write(bytes(max(8 * _FOLDERS - file.tell(), 0)))
            file.flush()
            return np.frombuffer(map_file(file, writable=True), np.int64, _FOLDERS)

    def _count(self, new: Path, size: int) -> None:
        sizes = self._sizes
        sizes[int(new.parent.name, 16)] += _on_disk(size)
        while sizes.sum() > self.limit:
            # NumPy raises if another process changes the array during its search.
            folders = np.flatnonzero(sizes.copy()).tolist()
            random.shuffle(folders)
            if not any(self._evict(folder, new) for folder in folders):
                return

    def _evict(self, number: int, spared: Path) -> bool:
        """Remove a folder's oldest files. Return whether its count has fallen."""
        files = []
        with suppress(FileNotFoundError), os.scandir(self.folder / f"{number:02x}") as children:
            for child in children:
                with suppress(FileNotFoundError):
                    status = child.stat()
                    files.append((status.st_mtime_ns, _on_disk(status.st_size), Path(child.path)))
        before, total = self._sizes.item(number), sum(size for _, size, _ in files)
        for _, size, path in sorted(files)[: int(_EVICTED_SHARE * len(files)) + 1]:
            if path != spared and not _is_being_written(path):
                with suppress(OSError):  # Windows cannot remove an open file
                    path.unlink()
                    total -= size
                    self._evicted_bytes += size
        self._sizes[number] = total
        return total < before


def default_cache() -> Path:
    named = os.environ.get("FEEDER_CACHE")
    return Path(named).absolute() if named else platformdirs.user_cache_path("feeder", False)


_current: DiskCache | None = None


def use(cache: Path, limit: int | None) -> None:
    """Choose the cache of this process. A byte source has only a path, and no settings."""
    global _current
    _current = DiskCache(cache, limit)


def current() -> DiskCache:
    return _current or DiskCache(default_cache())


def _is_being_written(path: Path) -> bool:
    """Whether it is a temporary file, and not one that a killed process has left behind."""
    with suppress(OSError):
        return "." in path.name and time.time() - path.stat().st_mtime < 3600
    return False


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK_BYTES


def _checksum(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CHECKSUM_BYTES, "little")

"""Bytes from files, by descriptor and the same on every platform."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from feeder._core.arrays import Audio

# Opening a named pipe would otherwise wait for a writer.
READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)

_CAN_READ_AT = hasattr(os, "preadv")
_HAS_MEMORY_FILES = hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir()


class Extent:
    """The bytes of one audio file: all of an open file, or a member of an archive."""

    def __init__(self, path: str, descriptor: int, size: int, offset: int, length: int) -> None:
        self.length = length
        self._path = path
        self._descriptor = descriptor
        self._offset = offset
        self._is_whole = length == size
        self._head = b""

    def read(self, at: int, count: int) -> bytes:
        """Up to `count` bytes from position `at`."""
        if at + count <= len(self._head):
            return self._head[at : at + count]
        if at >= self.length:
            return b""
        os.lseek(self._descriptor, self._offset + at, os.SEEK_SET)
        data = os.read(self._descriptor, min(count, self.length - at))
        if at == 0:
            self._head = data
        return data

    def read_all_into(self, array: Audio) -> None:
        read_into(self._descriptor, array, self._offset)

    def as_file(self) -> AbstractContextManager[str]:
        """The path of a file that holds just these bytes."""
        return nullcontext(self._path) if self._is_whole else spilled(self.read(0, self.length))


def read_into(descriptor: int, array: Audio, offset: int) -> None:
    """Fill all of `array` with the bytes at `offset`."""
    done = os.preadv(descriptor, [array.data], offset) if _CAN_READ_AT else 0
    if done == array.nbytes:
        return
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(offset)
        if file.readinto(array.data) < array.nbytes:
            raise BadDataError("truncated while it was being read")


@contextmanager
def spilled(data: bytes) -> Iterator[str]:
    """A path to `data`. Decoders read a path without the GIL, but a Python object with it."""
    if sys.platform == "linux" and _HAS_MEMORY_FILES:
        with os.fdopen(os.memfd_create("audio"), "wb") as file:
            file.write(data)
            file.flush()
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "audio")
            path.write_bytes(data)
            yield str(path)


class BadDataError(Exception):
    """Why a file gives no samples. Whoever knows which file it was makes this a `DataError`."""


def changed(what: str) -> BadDataError:
    return BadDataError(f"changed since it was indexed ({what}); `feeder check` renews the index")

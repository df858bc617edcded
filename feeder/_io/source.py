"""Byte sources: the one place where the data files of a corpus are opened.

There are three ways in. Each takes a local path or a URL:

- `open_source(path)` gives a `ByteSource`, for reading ranges of bytes.
- `open_file(path)` gives a binary file object, for parsers such as tarfile, zipfile and gzip.
- `stat_file(path)` gives a file's size and times, without opening it.

Two kinds of failure are kept apart. `BadDataError` means that the bytes are wrong, so another try
would fail too. `OSError` means that the read failed, which may be temporary. A call that may
hang runs inside a `FileWait`, so that the file can be named.

batched_source.py is the batched form of `ByteSource.read_into`. Feeder's own cache and store files
are not corpus data, and do not go through this module.
"""

import errno
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from io import BufferedReader, FileIO, RawIOBase
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feeder._core.waits import FileWait
from feeder._io import disk_cache, hub, listings, ranges, remote
from feeder._io.ranges import ObjectRange, RangeRequest
from feeder._io.remote import Stamp as Stamp

# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_HAS_PREADV = hasattr(os, "preadv")
_HAS_MEMORY_FILES = hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir()
_SHORT_READ = "truncated while it was being read"
# A request costs about as much time as a few megabytes, and as much CPU as these 64 KiB.
_MIN_REQUEST_BYTES, _MAX_REQUEST_BYTES = 1 << 16, 1 << 24
_CACHED_BLOCK_BYTES = 1 << 20


class Prefetched(Protocol):
    """Bytes that are being fetched. Any source of their file finds them while this object lives."""

    nbytes: int


class ByteSource:
    """Bytes that can be read at any offset: a file, a member of an archive, or bytes in memory.

    A source belongs to one thread at a time.
    """

    __slots__ = ()

    @property
    def size(self) -> int:
        """The number of bytes."""
        raise NotImplementedError

    @property
    def is_regular(self) -> bool:
        """False for a folder, a pipe or a device."""
        return True

    def stamp(self) -> Stamp:
        """The current version of the file that holds the bytes."""
        raise NotImplementedError

    def read(self, offset: int, count: int) -> bytes:
        """Read `count` bytes at `offset`, or fewer if the source ends first."""
        raise NotImplementedError

    def read_into(self, array: NDArray[Any], offset: int) -> None:
        """Fill a contiguous array with the bytes at `offset`, or raise `BadDataError`."""
        raise NotImplementedError

    def prefetch(self, offset: int, count: int) -> Prefetched | None:
        """Say that these bytes will be read soon. A remote source starts to fetch them."""
        return None

    def slice(self, offset: int, size: int) -> "ByteSource":
        """A part of this source, such as an archive member. It is valid while this one is open."""
        return SliceSource(self, offset, size)

    def local_path(self) -> AbstractContextManager[str]:
        """The path of a local file that holds exactly these bytes, inside a `with` block.

        Native decoders release the GIL when they read a path, but not a Python file object.
        """
        return _temporary_file(self.read(0, self.size))

    def close(self) -> None:
        """Release what `open_source` opened."""


def open_source(
    path: str, indexed: Stamp | None = None, extent: tuple[int, int] | None = None
) -> ByteSource:
    """Open a data file for ranged reads. The caller must close it. Raises `OSError`.

    Pass the stamp that the file had when it was `indexed`, if there is one. An object in a store
    then needs no request but the reads, and each of them checks that it has not changed.

    `extent` is the offset and the length of one clip's data in such an object. The disk cache keeps
    blocks of it, so that it also has the bytes for another crop of that clip.
    """
    if not path.startswith(remote.SCHEMES):
        return FileSource(path)
    return IndexedRemoteSource(path, indexed, extent) if indexed else RemoteSource(path)


def open_file(path: str | Path, *, regular_only: bool = False) -> BufferedReader:
    """Open a data file for a parser that takes a binary file object. Raises `OSError`.

    With `regular_only`, a pipe or a device raises `BadDataError` at once and is not waited for.
    """
    if remote.is_url(path):
        return BufferedReader(_RemoteFile(RemoteSource(str(path))))
    file: BufferedReader = BufferedReader(_LocalFile(str(path), waits_for_pipe=not regular_only))
    if regular_only and not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise BadDataError("not a file but a pipe or a device")
    return file


class FileStatus(NamedTuple):
    """The size and the times of a file or folder."""

    size: int
    modified_ns: int
    changed_ns: int
    """The time of the last change to the content or the metadata. Programs cannot set it."""
    is_regular: bool
    """False for a folder, a pipe or a device."""

    @property
    def stamp(self) -> Stamp:
        return self.size, self.modified_ns

    def is_older_than(self, time_ns: int) -> bool:
        """Whether the file has not changed in any way since `time_ns`."""
        return max(self.modified_ns, self.changed_ns) < time_ns


def stat_file(path: str | Path) -> FileStatus:
    """Look up a data file or folder without opening it. Raises `OSError`."""
    if remote.is_url(path):
        found = listings.look_up(str(path))
        if not isinstance(found, dict):
            return FileStatus(*found, 0, True)
        # A hidden name, such as that of a stored index, is never part of a corpus.
        children = sorted(each for each in found.items() if not each[0].startswith("."))
        return FileStatus(len(children), remote.hash_version(ascii(children)), 0, False)
    with FileWait(str(path)):
        status = os.stat(path)  # noqa: PTH116
    is_regular = stat.S_ISREG(status.st_mode)
    return FileStatus(status.st_size, status.st_mtime_ns, status.st_ctime_ns, is_regular)


class BadDataError(Exception):
    """The bytes of a file are damaged, unsupported, or no longer those that were indexed.

    The message is only the cause. A caller that knows the file's name makes it a `DataError`.
    """


def file_changed_error(what: str) -> BadDataError:
    return BadDataError(
        f"changed since it was indexed ({what}); run `feeder check` to update the index"
    )


class FileSource(ByteSource):
    """An open file on a local or mounted file system.

    One is opened for every clip that is read, so it makes no system call before it is asked to.
    """

    __slots__ = ("_descriptor", "_path", "_status", "_wait")

    def __init__(self, path: str) -> None:
        self._path = path
        self._wait = FileWait(path)
        with self._wait:
            self._descriptor = os.open(path, _READ_ONLY)
        self._status: os.stat_result | None = None

    @property
    def size(self) -> int:
        """The size at the last call of `stamp`, if there was one."""
        return (self._status or self._stat()).st_size

    @property
    def is_regular(self) -> bool:
        return stat.S_ISREG((self._status or self._stat()).st_mode)

    def stamp(self) -> Stamp:
        status = self._status = self._stat()
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, count: int) -> bytes:
        with self._wait:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.read(self._descriptor, count)

    def read_into(self, array: NDArray[Any], offset: int) -> None:
        with self._wait:
            done = os.preadv(self._descriptor, [array.data], offset) if _HAS_PREADV else 0
        if done == array.nbytes:
            return
        # A buffered file repeats short reads, and exists on every platform.
        with self._wait, open(self._descriptor, "rb", closefd=False) as file:
            file.seek(offset)
            if file.readinto(array.data) < array.nbytes:
                raise BadDataError(_SHORT_READ)

    @contextmanager
    def local_path(self) -> Iterator[str]:
        with FileWait(self._path):  # a library now reads it
            yield self._path

    def close(self) -> None:
        os.close(self._descriptor)

    def _stat(self) -> os.stat_result:
        with self._wait:
            return os.fstat(self._descriptor)


class _LocalFile(FileIO):
    """A raw file whose calls are recorded while they wait."""

    def __init__(self, path: str, waits_for_pipe: bool) -> None:
        self._wait = FileWait(path)
        opener = None if waits_for_pipe else lambda name, _: os.open(name, _READ_ONLY)
        with self._wait:
            super().__init__(path, opener=opener)

    def readinto(self, buffer: Any) -> int:
        with self._wait:
            return super().readinto(buffer)

    def readall(self) -> bytes:
        with self._wait:
            return super().readall()


class _ObjectSource(ByteSource):
    """An object in a store or on a web server. Opening it sends no request."""

    __slots__ = ()

    @property
    def size(self) -> int:
        return self.stamp()[0]

    def read(self, offset: int, count: int) -> bytes:
        return bytes(self.view(offset, count))

    def read_into(self, array: NDArray[Any], offset: int) -> None:
        data = self.view(offset, array.nbytes)
        if len(data) < array.nbytes:
            raise BadDataError(_SHORT_READ)
        array.reshape(-1)[:] = np.frombuffer(data, array.dtype)

    def view(self, offset: int, count: int) -> memoryview:
        """Like `read`, without a copy."""
        raise NotImplementedError


class IndexedRemoteSource(_ObjectSource):
    """An object that clips are read from. It fetches only the bytes that are asked for."""

    __slots__ = ("_cached", "_stamp", "_url")

    def __init__(self, url: str, indexed: Stamp, extent: tuple[int, int] | None) -> None:
        self._url = url
        self._stamp = indexed
        self._cached = range(0)
        if extent and disk_cache.current().keeps_remote_reads and not hub.is_hub_url(url):
            self._cached = range(extent[0], sum(extent))

    def stamp(self) -> Stamp:
        return self._stamp

    def view(self, offset: int, count: int) -> memoryview:
        parts = []
        for each in self._ranges(offset, count):
            with FileWait(self._url):
                data, stamp = ranges.read(each)
            if stamp != self._stamp:
                size, indexed = stamp[0], self._stamp[0]
                sizes = f"{size:,} bytes, not {indexed:,}"
                raise file_changed_error("it has a new ETag" if size == indexed else sizes)
            parts.append(data[max(offset - each.start, 0) : offset + count - each.start])
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def prefetch(self, offset: int, count: int) -> Prefetched | None:
        requests = list(filter(None, map(ranges.prefetch, self._ranges(offset, count))))
        return _RequestGroup(requests) if len(requests) > 1 else next(iter(requests), None)

    def _ranges(self, start: int, count: int) -> list[ObjectRange]:
        stop, cached, block = min(start + count, self._stamp[0]), self._cached, _CACHED_BLOCK_BYTES
        if stop <= start:
            return []
        if start not in cached or stop > cached.stop:
            return [ObjectRange(self._url, self._stamp, start, stop, False)]
        return [
            ObjectRange(self._url, self._stamp, at, min(at + block, cached.stop), True)
            for at in range(start - (start - cached.start) % block, stop, block)
        ]


class _RequestGroup:
    """Several requests as one `Prefetched`."""

    def __init__(self, requests: list[RangeRequest]) -> None:
        self._requests = requests
        self.nbytes = sum(each.nbytes for each in requests)


class RemoteSource(_ObjectSource):
    """An object that a parser reads while a corpus is indexed.

    It fetches more bytes than are read, and keeps them: twice as many each time that the reads go
    straight on, and few again after a seek.
    """

    __slots__ = ("_buffer", "_buffer_offset", "_stamp", "_url")

    def __init__(self, url: str) -> None:
        self._url = url
        self._stamp = listings.listed_stamp(url)
        self._buffer, self._buffer_offset = memoryview(b""), 0

    def stamp(self) -> Stamp:
        if self._stamp is None:
            self.view(0, 1)  # a parser's next read is likely to be here
        assert self._stamp is not None
        return self._stamp

    def view(self, offset: int, count: int) -> memoryview:
        stop = min(offset + count, self._stamp[0]) if self._stamp else offset + count
        if stop <= offset:
            return memoryview(b"")
        start, held, count = offset - self._buffer_offset, len(self._buffer), stop - offset
        if not 0 <= start <= held:
            self._buffer = self._fetch(offset, max(stop, offset + _MIN_REQUEST_BYTES))
        elif stop > (end := self._buffer_offset + held):
            ahead = min(max(2 * held, _MIN_REQUEST_BYTES), _MAX_REQUEST_BYTES)
            kept, more = self._buffer[start:], self._fetch(end, max(stop, end + ahead))
            self._buffer = memoryview(b"".join((kept, more))) if kept else more
        else:
            return self._buffer[start : start + count]
        self._buffer_offset = offset
        return self._buffer[:count]

    def _fetch(self, start: int, stop: int) -> memoryview:
        with remote.stopping_scans(self._url, PermissionError), FileWait(self._url):
            if hub.is_hub_url(self._url):
                data, stamp = hub.get_range(self._url, start, stop, self._stamp)
            else:
                data, stamp = remote.get_range(self._url, start, stop)
        if self._stamp not in (None, stamp):
            raise OSError(errno.ESTALE, "it changed while it was being read", self._url)
        self._stamp = stamp
        return data


class _RemoteFile(RawIOBase):
    """A `RemoteSource` as a file object."""

    def __init__(self, source: RemoteSource) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self._position if whence == os.SEEK_CUR else self._source.size
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        data = self._source.view(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        data = self._source.read(self._position, self._source.size)
        self._position += len(data)
        return data


class SliceSource(ByteSource):
    """A range of another source's bytes, such as one member of a tar archive.

    It remembers its last read at offset 0, because header parsers come back there many times.
    """

    __slots__ = ("_head", "_offset", "_parent", "_size")

    def __init__(self, parent: ByteSource, offset: int, size: int) -> None:
        self._parent = parent
        self._offset = offset
        self._size = size
        self._head = b""

    @property
    def size(self) -> int:
        return self._size

    def stamp(self) -> Stamp:
        return self._parent.stamp()

    def read(self, offset: int, count: int) -> bytes:
        if offset + count <= len(self._head):
            return self._head[offset : offset + count]
        if offset >= self._size:
            return b""
        data = self._parent.read(self._offset + offset, min(count, self._size - offset))
        if offset == 0:
            self._head = data
        return data

    def read_into(self, array: NDArray[Any], offset: int) -> None:
        if offset + array.nbytes > self._size:
            raise BadDataError(_SHORT_READ)
        self._parent.read_into(array, self._offset + offset)

    def local_path(self) -> AbstractContextManager[str]:
        return super().local_path() if self.is_part else self._parent.local_path()

    @property
    def is_part(self) -> bool:
        return self._size != self._parent.size


class MemorySource(ByteSource):
    """Bytes in memory, such as an audio file that a client has sent."""

    __slots__ = ("_data",)

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data

    @property
    def size(self) -> int:
        return len(self._data)

    def stamp(self) -> Stamp:
        return len(self._data), 0

    def read(self, offset: int, count: int) -> bytes:
        return bytes(self._data[offset : offset + count])

    def read_into(self, array: NDArray[Any], offset: int) -> None:
        if offset + array.nbytes > len(self._data):
            raise BadDataError(_SHORT_READ)
        array.reshape(-1)[:] = np.frombuffer(self._data, array.dtype, array.size, offset)


@contextmanager
def _temporary_file(data: bytes) -> Iterator[str]:
    """The path of a temporary copy of `data`, which stays in memory where the platform allows."""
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

"""Writes Feeder's own cache files so that each is complete or absent, even if its writer dies.

An `.arrays` file holds a preamble, a line of JSON that lists the contents, and the aligned arrays.
"""

import errno
import json
import mmap
import os
import secrets
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from feeder._core.arrays import Arrays
from feeder._core.errors import DataError

_MAGIC = b"feeder\x00\x02"
_PREAMBLE = struct.Struct("<8sI")  # the magic, and a checksum of all that follows
_ALIGNMENT = 64


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file at `path`, so that readers see the old content or the new."""
    write_pieces(path, [data])


def cached_arrays(folder: Path, build: Callable[[], Mapping[str, NDArray[Any]]]) -> Arrays:
    """Map the read-only arrays in `folder`. If they are absent or damaged, one process builds."""
    path = folder / "columns.arrays"
    if (arrays := load_arrays(path)) is not None:
        return arrays
    with locked(folder):
        if (arrays := load_arrays(path)) is not None:
            return arrays
        return save_arrays(path, build())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and hold its write lock. The lock is released if the process dies."""
    lock = FileLock(folder / "lock")
    with _explain_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except NotImplementedError:
            raise OSError(errno.ENOLCK, "its file system has no locks") from None
    try:
        yield
    finally:
        lock.release()


def save_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    """Write `arrays`, and return them mapped from the file. The caller holds the folder's lock."""
    contents = {}
    pieces: list[bytes | memoryview] = []
    offset = 0
    for name, array in arrays.items():
        contents[name] = (array.dtype.str, array.shape, offset)
        padding = bytes(-array.nbytes % _ALIGNMENT)
        pieces += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, padding]
        offset += array.nbytes + len(padding)
    table = json.dumps(contents).encode()
    table += b" " * (-(_PREAMBLE.size + len(table) + 1) % _ALIGNMENT) + b"\n"
    checksum = zlib.crc32(table)
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    for abandoned in path.parent.glob(".*.arrays.*.tmp"):
        with suppress(OSError):
            abandoned.unlink()
    write_pieces(path, [_PREAMBLE.pack(_MAGIC, checksum), table, *pieces])
    with path.open("rb") as file:
        return _map_arrays(file)


def load_arrays(path: Path) -> Arrays | None:
    """Map the arrays at `path`, or return None if the file is absent or damaged."""
    try:
        with path.open("rb") as file:
            magic, checksum = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
            if magic != _MAGIC or checksum != checksum_of(file):
                return None
            return _map_arrays(file)
    except (OSError, ValueError, struct.error):
        return None


def checksum_of(file: BinaryIO) -> int:
    """The CRC-32 of the rest of `file`."""
    checksum = 0
    while block := file.read(1 << 20):
        checksum = zlib.crc32(block, checksum)
    return checksum


def _map_arrays(file: BinaryIO) -> Arrays:
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    body = memory.find(b"\n", _PREAMBLE.size) + 1
    return {
        name: np.ndarray(shape, dtype, memory, body + offset)
        for name, (dtype, shape, offset) in json.loads(memory[_PREAMBLE.size : body]).items()
    }


def write_pieces(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Like `write_atomically`, for data that is too large to hold in memory at once."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    with _explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def read_pieces(file: BinaryIO) -> Iterator[bytes]:
    """Yield the rest of a file in the form that `write_pieces` takes, and then close it."""
    with file:
        while piece := file.read(1 << 24):
            yield piece


@contextmanager
def _explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write {path}: {error.strerror}. Choose a writable folder with free space."
        ) from error

"""Writes Feeder's own cache files so that each is complete or absent, even if its writer dies.

An `.arrays` file holds a preamble, a line of JSON that lists the contents, and the aligned arrays.
"""

import errno
import json
import os
import re
import secrets
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Arrays
from feeder._core.errors import StorageUnavailableError
from feeder._io import locks
from feeder._io.mapping import map_once
from feeder._io.os_errors import describe, is_out_of_space, is_passing, raising_if_passing

_MAGIC = b"feeder\x00\x02"
_PREAMBLE = struct.Struct("<8sI")  # the magic, and a checksum of all that follows
_ALIGNMENT = 64
_LINE = re.compile(b".*\n")

DISPOSABLE = "disposable"
"""An empty file that allows its folder to be pruned. Any other folder may still be needed."""


class UnwritableError(StorageUnavailableError):
    """The disk of a cache or store is full or read-only, so no clip is to blame."""


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file at `path`, so that readers see the old content or the new."""
    write_pieces(path, [data])


def cached_arrays(
    folder: Path, build: Callable[[], Mapping[str, NDArray[Any]]], *, disposable: bool = False
) -> Arrays:
    """Map the read-only arrays in `folder`. If they are absent or damaged, one process builds.

    `disposable` says that they may be pruned, because `build` would give the same arrays again.
    """
    path = folder / "columns.arrays"
    if (arrays := load_arrays(path)) is not None:
        return arrays
    with locked(folder, f"compute the {folder.name.partition('-')[0]} of a corpus"):
        if (arrays := load_arrays(path)) is not None:
            return arrays
        arrays = save_arrays(path, build())
        if disposable:
            mark(folder / DISPOSABLE)
        return arrays


@contextmanager
def locked(folder: Path, purpose: str = "write to the cache", name: str = "lock") -> Iterator[None]:
    """Create `folder` and hold its write lock. A long wait is logged as one "to `purpose`"."""
    with _explain_write_errors(folder):
        lock = locks.acquire(folder / name, purpose)
    try:
        yield
    finally:
        locks.release(lock)


def mark(path: Path) -> None:
    """Create an empty file, or renew its time, if the disk allows it."""
    with suppress(OSError):
        path.touch()


def record_use(path: Path) -> None:
    """Set the time of a file or folder, from which pruning knows that it is in use."""
    with suppress(OSError):
        os.utime(path)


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
    with raising_if_passing(path), path.open("rb") as file:
        return _map_arrays(path, file)


def load_arrays(path: Path) -> Arrays | None:
    """Map the arrays at `path`, or return None if the file is absent or damaged."""
    with suppress(OSError, ValueError, struct.error), raising_if_passing(path):
        try:
            return _load_arrays(path)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        return _load_arrays(path)  # another host has replaced or removed it
    return None


def _load_arrays(path: Path) -> Arrays | None:
    with path.open("rb") as file:
        magic, checksum = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
        if magic != _MAGIC or checksum != checksum_of(file):
            return None
        record_use(path.parent)
        return _map_arrays(path, file)


def checksum_of(file: BinaryIO) -> int:
    """The CRC-32 of the rest of `file`."""
    checksum = 0
    while block := file.read(1 << 20):
        checksum = zlib.crc32(block, checksum)
    return checksum


def _map_arrays(path: Path, file: BinaryIO) -> Arrays:
    memory = map_once(path, file)
    table = _LINE.match(memory, _PREAMBLE.size)
    assert table is not None
    return {
        name: np.ndarray(shape, dtype, memory, table.end() + offset)
        for name, (dtype, shape, offset) in json.loads(bytes(table[0])).items()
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
        if is_passing(error) and not is_out_of_space(error):
            raise StorageUnavailableError(f"Cannot write {path}: {describe(error)}.") from error
        raise UnwritableError(
            f"Cannot write {path}: {error.strerror}. Choose a writable folder with free space."
        ) from error

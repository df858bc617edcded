"""The files in a collection's folder. They are appended to or deleted, and never made shorter.

- `v1.txt` has the format's version in its name, and holds the collection's description.
- Each `N.data` is a *segment*: a file of values.
- The `N.table` with the highest number lists the entries. Of several rows with one key, the last
  one counts.

A writer must hold the folder's lock. Readers do not need it.
"""

import itertools
import os
import re
import socket
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from numpy.typing import NDArray

from feeder._core.errors import DataError, StorageUnavailableError
from feeder._io.os_errors import describe, is_about_the_file
from feeder._store.rows import INLINE_BYTES, ROW, Rows, row_checksums, value_sizes

VERSION = 1
DESCRIPTION_FILE = f"v{VERSION}.txt"
ALIGNMENT = 64
SEGMENT_BYTES = 256 << 20


def numbered_files(folder: Path, suffix: str) -> dict[int, Path]:
    """Return the tables or the segments in `folder` by their number, oldest first."""
    try:
        names = [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return {}
    for name in names:
        if (match := re.fullmatch(r"v([0-9]+)\.txt", name)) and int(match[1]) > VERSION:
            raise DataError(
                f"{folder} is in store format {match[1]}, and this Feeder reads format {VERSION}. "
                "Upgrade Feeder, or choose another folder for the feature store."
            )
    matches = (re.fullmatch(rf"([0-9]+)\.{suffix}", name) for name in names)
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def write_values(folder: Path, rows: Rows, values: Iterable[bytes], min_segment: int = 1) -> None:
    """Append `values` to the newest segment, and fill in the positions and checksums of `rows`.

    If the newest segment's number is below `min_segment`, a new segment is started.
    """
    sizes = {number: path.stat().st_size for number, path in numbered_files(folder, "data").items()}
    number = max([min_segment, *sizes])
    # Segments grow with the collection, because each one costs its readers a mapping.
    if sizes.get(number, 0) >= max(SEGMENT_BYTES, sum(sizes.values()) // 8):
        number += 1
    in_segment = value_sizes(rows) > INLINE_BYTES
    if in_segment.any():
        with open_for_append(folder / f"{number}.data") as file:
            for index, data in itertools.compress(enumerate(values), in_segment):
                rows["segment"][index], rows["offset"][index] = number, file.tell()
                file.writelines([data, bytes(-len(data) % ALIGNMENT)])
    rows["checksum"] = row_checksums(rows)


def aligned_sizes(rows: Rows) -> NDArray[np.int64]:
    sizes = value_sizes(rows)
    return sizes + -sizes % ALIGNMENT


@contextmanager
def open_for_append(path: Path) -> Iterator[BinaryIO]:
    """Open `path` to append after any partial write of a killed process. Sync it at the end."""
    with path.open("ab") as file:
        is_new = not file.tell()
        file.write(bytes(-file.tell() % ROW.itemsize))
        yield file
        file.flush()
        os.fsync(file.fileno())
    if is_new:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the folder's list of file names durable."""
    with suppress(OSError):  # Windows and some network file systems cannot do this
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def explain_os_errors(action: str, folder: Path, remedy: str) -> Iterator[None]:
    """Turn an `OSError` into a `DataError` that names the folder and a remedy."""
    try:
        yield
    except OSError as error:
        kind = DataError if is_about_the_file(error) else StorageUnavailableError
        raise kind(f"Cannot {action} {folder}: {describe(error)}. {remedy}") from error


def take_reader_lock(folder: Path) -> BaseFileLock | None:
    """Take a lock that tells other hosts of this reader, unless the folder is read-only.

    A deleted file stays readable on the host that deleted it. On NFS, readers on other hosts are
    killed instead, so pruning must know about them.
    """
    with suppress(OSError, NotImplementedError):
        for slot in itertools.count():
            lock = FileLock(folder / f"{_host_hash()}-{slot}.reader", timeout=0, thread_local=False)
            with suppress(Timeout):
                lock.acquire()
                return lock
    return None


def has_remote_reader(folder: Path) -> bool:
    """Return whether a running process on another host holds a reader lock."""
    for path in folder.glob("*.reader"):
        if not path.name.startswith(_host_hash()):
            try:
                with FileLock(path, timeout=0):
                    pass
            except (Timeout, PermissionError):
                return True
    return False


def _host_hash() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"

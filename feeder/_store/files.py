"""The files in a collection's folder. They are added to or deleted, and never made shorter.

`v1.txt` gives the format's version by its name, and holds the description. Each `N.data` is a
segment of values. The `N.table` with the highest number lists the entries, the last row of a key
counting. Whoever writes holds the folder's lock; readers need none.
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

from feeder._core.errors import DataError
from feeder._store.rows import INLINE_BYTES, ROW, Rows, seals_of, sizes_of

VERSION = 1
DESCRIPTION = f"v{VERSION}.txt"
ALIGNMENT = 64
SEGMENT_BYTES = 256 << 20


def numbered(folder: Path, suffix: str) -> dict[int, Path]:
    """The tables or the segments in `folder`, oldest first."""
    try:
        names = [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return {}
    for name in names:
        if (match := re.fullmatch(r"v([0-9]+)\.txt", name)) and int(match[1]) > VERSION:
            raise DataError(
                f"{folder} is in store format {match[1]}, and this Feeder reads format {VERSION}. "
                "Upgrade Feeder, or choose another folder for the store."
            )
    matches = (re.fullmatch(rf"([0-9]+)\.{suffix}", name) for name in names)
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def write_values(folder: Path, rows: Rows, values: Iterable[bytes], first: int = 1) -> None:
    """Add `values` to the newest segment, numbered `first` at least, and complete their `rows`."""
    sizes = {number: path.stat().st_size for number, path in numbered(folder, "data").items()}
    number = max([first, *sizes])
    # Segments grow with the collection, as each costs its readers a file descriptor.
    if sizes.get(number, 0) >= max(SEGMENT_BYTES, sum(sizes.values()) // 8):
        number += 1
    outside = sizes_of(rows) > INLINE_BYTES
    if outside.any():
        with appending(folder / f"{number}.data") as file:
            for index, data in itertools.compress(enumerate(values), outside):
                rows["segment"][index], rows["offset"][index] = number, file.tell()
                file.writelines([data, bytes(-len(data) % ALIGNMENT)])
    rows["seal"] = seals_of(rows)


def aligned_sizes(rows: Rows) -> NDArray[np.int64]:
    sizes = sizes_of(rows)
    return sizes + -sizes % ALIGNMENT


@contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    """Add to `path`, beyond whatever a killed writer left, and wait until the disk has it."""
    with path.open("ab") as file:
        is_new = not file.tell()
        file.write(bytes(-file.tell() % ROW.itemsize))
        yield file
        file.flush()
        os.fsync(file.fileno())
    if is_new:
        sync_names(path.parent)


def sync_names(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def explaining(action: str, folder: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot {action} {folder}: {error.strerror}. {remedy}") from error


def announce_reader(folder: Path) -> BaseFileLock | None:
    """Take a lock that tells other hosts of this reader, unless the folder is read-only.

    A deleted file lives on for readers on the host that deleted it. NFS kills those elsewhere.
    """
    with suppress(OSError, NotImplementedError):
        for slot in itertools.count():
            lock = FileLock(folder / f"{_host()}-{slot}.reader", timeout=0, thread_local=False)
            with suppress(Timeout):
                lock.acquire()
                return lock
    return None


def is_read_elsewhere(folder: Path) -> bool:
    """Whether a living process on another host has announced itself."""
    for path in folder.glob("*.reader"):
        if not path.name.startswith(_host()):
            try:
                with FileLock(path, timeout=0):
                    pass
            except (Timeout, PermissionError):
                return True
    return False


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"

"""The kernel of batched_source.py: it reads byte ranges of many files through the C library."""

import os

from feeder._core.arrays import Bytes, Ints, Ints2D, Mask
from feeder._jit import libc

_OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
_AT_EMPTY_PATH = 0x1000
_STATX_MTIME_AND_SIZE = 0x240
# These index struct statx as 64-bit integers. Unlike struct stat, it is the same on all processors.
_SIZE, _SECONDS, _NANOSECONDS = 5, 14, 15


def read_all(
    reads: Ints2D, path: Bytes, status: Ints, out: Bytes, origin: int, is_read: Mask
) -> None:
    """Do every read, and mark those that succeed in a file whose size and time are unchanged.

    A row of `reads` holds the address and length of a folder's name, the same for a file's name,
    the file's expected size and modification time in nanoseconds, the offset and number of the
    bytes to read, and their position. `path` and `status` are scratch memory.
    """
    for i in range(len(reads)):
        folder, folder_bytes, name, name_bytes, size, modified, offset, count, at = reads[i]
        end, at = folder_bytes + name_bytes, at - origin
        if end >= len(path) or not 0 <= at < at + count <= len(out):
            continue
        libc.bcopy(folder, path.ctypes.data, folder_bytes)
        libc.bcopy(name, path.ctypes.data + folder_bytes, name_bytes)
        path[end] = 0
        file, empty = libc.open(path.ctypes.data, _OPEN_FLAGS), path.ctypes.data + end
        if file < 0:
            continue
        is_read[i] = (
            libc.statx(file, empty, _AT_EMPTY_PATH, _STATX_MTIME_AND_SIZE, status.ctypes.data) == 0
            and status[_SIZE] == size
            and status[_SECONDS] * 1_000_000_000 + (status[_NANOSECONDS] & 0xFFFFFFFF) == modified
            and libc.pread(file, out.ctypes.data + at, count, offset) == count
        )
        libc.close(file)

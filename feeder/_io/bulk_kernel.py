"""The native side of bulk.py. It calls the C library."""

import os

from numba import types

from feeder._core.arrays import Bytes, Ints, Ints2D

_INT, _LONG = types.int32, types.int64
_copy = types.ExternalFunction("bcopy", types.void(_LONG, _LONG, _LONG))
_open = types.ExternalFunction("open", _INT(_LONG, _INT))
_statx = types.ExternalFunction("statx", _INT(_INT, _LONG, _INT, _INT, _LONG))
_pread = types.ExternalFunction("pread", _LONG(_INT, _LONG, _LONG, _LONG))
_close = types.ExternalFunction("close", _INT(_INT))

_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
_AT_EMPTY_PATH, _STATX_MTIME_AND_SIZE = 0x1000, 0x240
# In words of struct statx, which unlike struct stat is the same on every processor.
_SIZE, _SECONDS, _NANOSECONDS = 5, 14, 15


def read_all(orders: Ints2D, path: Bytes, status: Ints, out: Bytes) -> bool:
    for i in range(len(orders)):
        folder, folder_bytes, name, name_bytes, size, modified, offset, count, at = orders[i]
        end = folder_bytes + name_bytes
        if end >= len(path) or not 0 <= at <= at + count <= len(out):
            return False
        _copy(folder, path.ctypes.data, folder_bytes)
        _copy(name, path.ctypes.data + folder_bytes, name_bytes)
        path[end] = 0
        file, empty = _open(path.ctypes.data, _FLAGS), path.ctypes.data + end
        if file < 0:
            return False
        is_read = (
            _statx(file, empty, _AT_EMPTY_PATH, _STATX_MTIME_AND_SIZE, status.ctypes.data) == 0
            and status[_SIZE] == size
            and status[_SECONDS] * 1_000_000_000 + (status[_NANOSECONDS] & 0xFFFFFFFF) == modified
            and _pread(file, out.ctypes.data + at, count, offset) == count
        )
        _close(file)
        if not is_read:
            return False
    return True

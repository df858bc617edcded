"""The native side of bulk.py. It calls the C library, and checks no bounds but the path's."""

import os

from numba import types

from feeder._corpus.audio.bulk import Paths
from feeder._dsp.arrays import Bytes, Ints

_INT, _LONG = types.int32, types.int64
_open = types.ExternalFunction("open", _INT(_LONG, _INT))
_statx = types.ExternalFunction("statx", _INT(_INT, _LONG, _INT, _INT, _LONG))
_pread = types.ExternalFunction("pread", _LONG(_INT, _LONG, _LONG, _LONG))
_close = types.ExternalFunction("close", _INT(_INT))

_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
_AT_EMPTY_PATH, _STATX_MTIME_AND_SIZE = 0x1000, 0x240
# In words of struct statx, which unlike struct stat is the same on every processor.
_SIZE, _SECONDS, _NANOSECONDS = 5, 14, 15


def read_all(paths: Paths, orders: Ints, path: Bytes, status: Ints, out: Bytes) -> None:
    """Sets the last of `status` if all went well."""
    for i in range(0, len(orders), 7):
        folder = paths.folders[paths.folder_edges[orders[i]] : paths.folder_edges[orders[i] + 1]]
        name = paths.names[paths.name_edges[orders[i + 1]] : paths.name_edges[orders[i + 1] + 1]]
        end = len(folder) + len(name)
        if end >= len(path):
            return
        for at in range(len(folder)):
            path[at] = folder[at]
        for at in range(len(name)):
            path[len(folder) + at] = name[at]
        path[end] = 0
        file = _open(path.ctypes.data, _FLAGS)
        if file < 0:
            return
        empty, count = path.ctypes.data + end, orders[i + 5]
        is_read = (
            _statx(file, empty, _AT_EMPTY_PATH, _STATX_MTIME_AND_SIZE, status.ctypes.data) == 0
            and status[_SIZE] == orders[i + 2]
            and status[_SECONDS] * 1_000_000_000 + (status[_NANOSECONDS] & 0xFFFFFFFF)
            == orders[i + 3]
            and _pread(file, out.ctypes.data + orders[i + 6], count, orders[i + 4]) == count
        )
        _close(file)
        if not is_read:
            return
    status[len(status) - 1] = 1

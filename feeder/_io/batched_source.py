"""The batched form of the byte source: reads ranges of many local files in one native call.

For each file it does what `open_source`, `stamp` and `read_into` do in source.py, but without the
GIL. It works only on Linux, and only for files that have not changed. The caller reads any other
file through source.py, which reports the cause of a failure.
"""

import ctypes
import os
import sys
from collections.abc import Callable

import numpy as np

from feeder._core.arrays import Bytes, Ints, Ints2D, Mask
from feeder._core.once import once
from feeder._core.waits import FileWait

_MAX_PATH_BYTES = 4096
_STATX_INTEGERS = 32  # the size of Linux's struct statx, in 64-bit integers

FILE_COLUMNS = 6
"""The integers that describe a file: the address and length of its folder's name in memory, the
same for its own name, and then the size and modification time that it must still have."""


def make_requests(files: Ints2D, offsets: Ints, counts: Ints, positions: Ints) -> Ints2D:
    """Build the table for `read_all`. A row reads `counts` bytes at `offsets` to `positions`."""
    return np.column_stack([files, offsets, counts, positions])


def read_all(requests: Ints2D, out: Bytes, origin: int) -> Mask:
    """Do all the reads, and return which succeeded. `out` begins at the position `origin`.

    A request for no bytes is not done. The names of the files must still be in memory.
    """
    is_read = np.zeros(len(requests), bool)
    if kernel := load_kernel():
        path, status = np.empty(_MAX_PATH_BYTES, np.uint8), np.empty(_STATX_INTEGERS, np.int64)
        path[0] = 0
        # The kernel keeps the name of the file that it is reading in `path`.
        with FileWait(lambda: os.fsdecode(path.tobytes().partition(b"\0")[0])):
            kernel(requests, path, status, out, origin, is_read)
    return is_read


@once
def load_kernel() -> Callable[..., None] | None:
    """Compile or load the native reader, or return None if this platform cannot run it."""
    is_supported = sys.platform == "linux" and sys.byteorder == "little" and sys.maxsize > 2**32
    if (
        not is_supported
        or sys.getfilesystemencoding() != "utf-8"
        or not hasattr(ctypes.CDLL(None), "statx")
    ):
        return None
    from feeder._io import batched_source_kernel
    from feeder._jit.compiler import compile_kernel

    return compile_kernel(batched_source_kernel.read_all)

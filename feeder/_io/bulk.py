"""Bytes from many files in one native call, which is several times cheaper for the GIL.

It handles only what is in order: Linux, and files that have not changed. For anything else the
caller reads clip by clip, and so learns the cause.
"""

import ctypes
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Bytes, Ints, Ints2D
from feeder._core.once import once

_MAX_PATH_BYTES = 4096
_STATUS_WORDS = 32  # of Linux's struct statx

# Where clips lie. `file` is the address and the length of a folder's name and of a file's, which
# the index holds, and then the file's size and time.
EXTENT = np.dtype([("file", np.int64, 6), ("offset", np.int64), ("coded_bytes", np.int64)])
Extents = NDArray[np.void]
# `coded_bytes` of bare 16-bit mono samples, and of a clip that cannot be read in bulk. For any
# other it is the length of what may be 16-bit mono FLAC.
PLAIN, OTHER = 0, -1


def orders(extents: Extents, skips: Ints, counts: Ints, at: Ints) -> Ints2D:
    """To read so many bytes of each clip, past the first `skips`, to its place `at`."""
    columns = extents["file"], extents["offset"] + skips, counts, at
    return np.ascontiguousarray(np.column_stack(columns), np.int64)


def read_all(orders: Ints2D, out: Bytes) -> bool:
    """Whether every order was met. The indexes that they are from must still be open."""
    program = load()
    path, status = np.empty(_MAX_PATH_BYTES, np.uint8), np.empty(_STATUS_WORDS, np.int64)
    return program is not None and program(orders, path, status, out)


@once
def load() -> Callable[..., bool] | None:
    is_fit = sys.platform == "linux" and sys.byteorder == "little" and sys.maxsize > 2**32
    if (
        not is_fit
        or sys.getfilesystemencoding() != "utf-8"
        or not hasattr(ctypes.CDLL(None), "statx")
    ):
        return None
    from feeder._io import bulk_kernel
    from feeder._jit.compiler import compile_program

    return compile_program(bulk_kernel.read_all)

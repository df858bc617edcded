"""The batched form of the byte source: reads ranges of many local files in one native call.

For each file it does what `open_source`, `stamp` and `read_into` do in source.py, but it holds the
GIL for several times less. It works only on Linux, and only for files that have not changed. If it
fails, the caller reads clip by clip through source.py, which reports the cause.
"""

import ctypes
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Bytes, Ints, Ints2D
from feeder._core.once import once

_MAX_PATH_BYTES = 4096
_STATX_INTEGERS = 32  # the size of Linux's struct statx, in 64-bit integers

# Where one clip's bytes are stored:
# - `file`: the address and length of the folder's name in the index's memory, the same for the
#   file's name, and then the size and modification time that the file must still have.
# - `offset`: the clip's first byte in the file.
# - `coded_bytes`: the size of audio that may be 16-bit mono FLAC, or one of the two values below.
CLIP_LOCATION = np.dtype([("file", np.int64, 6), ("offset", np.int64), ("coded_bytes", np.int64)])
ClipLocations = NDArray[np.void]
RAW_PCM = 0  # uncompressed 16-bit mono samples
UNSUPPORTED = -1  # a clip that cannot be read in a batched call


def make_requests(locations: ClipLocations, skips: Ints, counts: Ints, out_starts: Ints) -> Ints2D:
    """Build the table for `read_all`, with a row for each clip.

    A row skips `skips` bytes of its clip, then reads `counts` bytes to `out_starts` in the output.
    """
    columns = locations["file"], locations["offset"] + skips, counts, out_starts
    return np.ascontiguousarray(np.column_stack(columns), np.int64)


def read_all(requests: Ints2D, out: Bytes) -> bool:
    """Do all the reads, and return whether every one succeeded.

    `requests` points into the memory of corpus indexes, which must still be open.
    """
    kernel = load_kernel()
    path, status = np.empty(_MAX_PATH_BYTES, np.uint8), np.empty(_STATX_INTEGERS, np.int64)
    return kernel is not None and kernel(requests, path, status, out)


@once
def load_kernel() -> Callable[..., bool] | None:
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

"""Plain samples from many files in one native call, which is several times cheaper for the GIL.

It handles only what is in order: Linux, and files that have not changed. For anything else the
caller reads clip by clip, and so learns the cause.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feeder._dsp.arrays import Bytes, Ints
from feeder._once import once

MAX_PATH_BYTES = 4096
STATUS_WORDS = 32  # of Linux's struct statx


class Paths(NamedTuple):
    """Two columns of strings, each as bytes and offsets. A path is a folder and a name."""

    folders: Bytes
    folder_edges: Ints
    names: Bytes
    name_edges: Ints


def read_all(paths: Paths, orders: Ints, out: Bytes) -> bool:
    """Whether every order was met.

    The rows of `orders`: folder, name, the file's size and time, offset, bytes, place in `out`.
    """
    program = load()
    if program is None:
        return False
    status = np.zeros(STATUS_WORDS + 1, np.int64)
    program(paths, orders.T.ravel(), np.empty(MAX_PATH_BYTES, np.uint8), status, out)
    return bool(status[-1])


@once
def load() -> Callable[..., None] | None:
    is_fit = sys.platform == "linux" and sys.byteorder == "little" and sys.maxsize > 2**32
    if (
        not is_fit
        or sys.getfilesystemencoding() != "utf-8"
        or not hasattr(ctypes.CDLL(None), "statx")
    ):
        return None
    from feeder._corpus.audio import bulk_program
    from feeder._dsp.kernel.compiler import compile_program

    return compile_program(bulk_program.read_all)

"""Plain samples from many files in one native call, which is several times cheaper for the GIL.

It handles only what is in order: Linux, and files that have not changed. For anything else the
caller reads clip by clip, and so learns the cause.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._dsp.arrays import Bytes, Ints, Shorts, Table
from feeder._once import once

_STATUS_WORDS = 32  # of Linux's struct statx


class Reads(NamedTuple):
    paths: Bytes  # each ends in a zero
    # For each read: its path's start, the file's size and time, offset, samples, place in `out`.
    orders: Table

    def part(self, rows: slice) -> "Reads":
        return Reads(self.paths, self.orders[rows])


class Extents(NamedTuple):
    """Where some clips lie."""

    paths: list[str]
    numbers: Table  # for each clip: its file's size and time, and its first sample's offset
    is_plain: NDArray[np.bool_]  # of the others, the rest means nothing

    def reads(self, starts: Ints, counts: Ints, at: Ints) -> Reads:
        """Of so many samples from each clip's start on, to its place `at`."""
        paths = np.frombuffer(os.fsencode("\0".join(["", *self.paths, ""])), np.uint8)
        size, modified, offset = self.numbers.T
        columns = np.flatnonzero(paths == 0)[:-1] + 1, size, modified, offset + 2 * starts
        return Reads(paths, np.stack([*columns, counts, at], axis=1, dtype=np.int64))


def read_all(reads: Reads, out: Shorts) -> bool:
    """Whether every read was made in full."""
    program = load()
    return program is not None and program(*reads, np.empty(_STATUS_WORDS, np.int64), out)


@once
def load() -> Callable[..., bool] | None:
    is_fit = sys.platform == "linux" and sys.byteorder == "little" and sys.maxsize > 2**32
    if not is_fit or not hasattr(ctypes.CDLL(None), "statx"):
        return None
    from feeder._corpus.audio import bulk_program
    from feeder._dsp.kernel.compiler import compile_program

    return compile_program(bulk_program.read_all)

"""Reading many clips of an index at once, where they are plain 16-bit mono."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from feeder._corpus.audio import bulk, pcm
from feeder._corpus.columns import Arrays
from feeder._dsp.arrays import Ints

_LAYOUT = np.dtype(
    [("codec", "S3"), ("sample_rate", "<u4"), ("channels", "u1"), ("numbers", "<i8", 6)]
)


class PlainReader:
    def __init__(self, arrays: Arrays) -> None:
        self._layouts = np.asarray(arrays["layouts"]).reshape(-1).view(_LAYOUT)
        self._numbers = self._layouts["numbers"]  # those of `Layout` from `frames` on
        self._folders = np.asarray(arrays["folders.codes"])
        self._starts = np.asarray(arrays["starts"])
        self._paths = bulk.Paths(
            *(
                np.asarray(arrays[f"{n}.{p}"])
                for n in ("folders", "names")
                for p in ("data", "offsets")
            )
        )

    @cached_property
    def can_read(self) -> NDArray[np.bool_]:
        is_plain: NDArray[np.bool_] = self._layouts["codec"] == pcm.INT16
        is_plain &= self._layouts["channels"] == 1
        return is_plain

    def read(
        self,
        rows: Ints,
        starts: Ints,
        lengths: Ints,
        out: NDArray[np.int16],
        at: Ints,
    ) -> bool:
        """Each row's samples go to its place `at` in `out`. False where some file is amiss."""
        if min(at.tolist() + lengths.tolist()) < 0 or max((at + lengths).tolist()) > len(out):
            raise ValueError(f"at={at}, lengths={lengths}: must lie in {len(out)} samples")
        _, header, offset, _, size, modified = self._numbers[rows].T
        offsets = offset + header + 2 * (self._starts[rows] + starts)
        columns = self._folders[rows], rows, size, modified
        orders = np.array([*columns, offsets, 2 * lengths, 2 * at], np.int64)
        return bulk.read_all(self._paths, orders, out.view(np.uint8))

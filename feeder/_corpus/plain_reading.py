"""Where an index's clips lie, for reading many at once."""

import numpy as np

from feeder._corpus.audio import pcm
from feeder._corpus.audio.bulk import NOT_PLAIN, Extents
from feeder._corpus.columns import Arrays, Strings
from feeder._dsp.arrays import Ints

_LAYOUT = np.dtype(
    [("codec", "S3"), ("sample_rate", "<u4"), ("channels", "u1"), ("numbers", "<i8", 6)]
)


class PlainReader:
    def __init__(self, arrays: Arrays) -> None:
        self._layouts = np.asarray(arrays["layouts"]).reshape(-1).view(_LAYOUT)
        self._folder_codes = np.asarray(arrays["folders.codes"])
        self._starts = np.asarray(arrays["starts"])
        self._folders = Strings.from_arrays(arrays, "folders")
        self._names = Strings.from_arrays(arrays, "names")

    def extents(self, rows: Ints) -> Extents:
        layouts = self._layouts[rows]
        is_plain = (layouts["codec"] == pcm.INT16) & (layouts["channels"] == 1)
        _, header, offset, _, size, modified = layouts["numbers"].T  # `Layout` from `frames` on
        first = np.where(is_plain, offset + header + 2 * self._starts[rows], NOT_PLAIN)
        path = *_in_memory(self._folders, self._folder_codes[rows]), *_in_memory(self._names, rows)
        return np.stack([*path, size, modified, first], axis=1)


def _in_memory(column: Strings, rows: Ints) -> tuple[Ints, Ints]:
    """The address and the length of each row's bytes."""
    starts = column.offsets[rows]
    return column.data.ctypes.data + starts, column.offsets[1:][rows] - starts

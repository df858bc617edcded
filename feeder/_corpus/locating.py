"""Where an index's clips lie, for reading many at once."""

import numpy as np

from feeder._corpus.audio import pcm
from feeder._corpus.audio.bulk import EXTENT, OTHER, PLAIN, Extents
from feeder._corpus.audio.layout import SOUNDFILE
from feeder._corpus.columns import Arrays, Paths, Strings
from feeder._dsp.arrays import Ints

_LAYOUT = np.dtype(
    [("codec", "S3"), ("sample_rate", "<u4"), ("channels", "u1"), ("numbers", "<i8", 6)]
)


class Locator:
    def __init__(self, arrays: Arrays) -> None:
        self._layouts = np.asarray(arrays["layouts"]).reshape(-1).view(_LAYOUT)
        self._starts = np.asarray(arrays["starts"])
        self._frames = np.asarray(arrays["frames"])
        self._paths = Paths(arrays)

    def extents(self, rows: Ints) -> Extents:
        layouts, starts = self._layouts[rows], self._starts[rows]
        frames, header, offset, length, size, modified = layouts["numbers"].T  # as in `Layout`
        is_mono = layouts["channels"] == 1
        is_plain = is_mono & (layouts["codec"] == pcm.INT16)
        is_coded = is_mono & (layouts["codec"] == SOUNDFILE) & (frames == self._frames[rows])
        codes, folders = self._paths.folders
        path = (
            *_in_memory(folders, codes[rows].astype(np.int64)),
            *_in_memory(self._paths.names, rows),
        )
        extents = np.empty(len(rows), EXTENT)
        extents["file"] = np.stack([*path, size, modified], axis=1)
        extents["offset"] = np.where(is_plain, offset + header + 2 * starts, offset)
        extents["coded_bytes"] = np.select([is_plain, is_coded], [PLAIN, length], OTHER)
        return extents


def _in_memory(column: Strings, rows: Ints) -> tuple[Ints, Ints]:
    """The address and the length of each row's bytes."""
    starts = column.offsets[rows]
    return column.data.ctypes.data + starts, column.offsets[1:][rows] - starts

"""Where an index's clips lie, for reading many at once."""

import numpy as np

from feeder._corpus.audio import pcm
from feeder._corpus.audio.bulk import Extents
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

    def extents(self, rows: Ints) -> Extents | None:
        """None where no clip is plain 16-bit mono."""
        layouts = self._layouts[rows]
        is_plain = (layouts["codec"] == pcm.INT16) & (layouts["channels"] == 1)
        if not is_plain.any():
            return None
        _, header, offset, _, size, modified = layouts["numbers"].T  # `Layout` from `frames` on
        numbers = np.stack([size, modified, offset + header + 2 * self._starts[rows]], axis=1)
        folders, names = self._folders.take(self._folder_codes[rows]), self._names.take(rows)
        return Extents(list(map(str.__add__, folders, names)), numbers, is_plain)

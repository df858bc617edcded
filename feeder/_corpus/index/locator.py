"""Looks up where the bytes of many clips are stored, for the batched byte source."""

import numpy as np

from feeder._codecs import pcm
from feeder._codecs.audio_info import SOUNDFILE
from feeder._core.arrays import Arrays, Ints
from feeder._corpus.columns import PathColumn, StringColumn
from feeder._io.batched_source import CLIP_LOCATION, RAW_PCM, UNSUPPORTED, ClipLocations

# The record of `PACKED_AUDIO_INFO`. `integers` holds the last six fields of an `AudioInfo`.
_AUDIO_INFO_DTYPE = np.dtype(
    [("codec", "S3"), ("sample_rate", "<u4"), ("channels", "u1"), ("integers", "<i8", 6)]
)


class ClipLocator:
    """Finds the file and the byte offset of many clips at once, with no Python loop."""

    def __init__(self, arrays: Arrays) -> None:
        self._infos = np.asarray(arrays["layouts"]).reshape(-1).view(_AUDIO_INFO_DTYPE)
        self._starts = np.asarray(arrays["starts"])
        self._frames = np.asarray(arrays["frames"])
        self._paths = PathColumn(arrays)

    def locations(self, rows: Ints) -> ClipLocations:
        infos, starts = self._infos[rows], self._starts[rows]
        frames, header_bytes, offset, length, size, modified_ns = infos["integers"].T
        is_mono = infos["channels"] == 1
        is_pcm = is_mono & (infos["codec"] == pcm.INT16)
        may_be_flac = is_mono & (infos["codec"] == SOUNDFILE) & (frames == self._frames[rows])
        folder_codes, folder_names = self._paths.folders
        folder = _addresses(folder_names, folder_codes[rows].astype(np.int64))
        name = _addresses(self._paths.names, rows)
        locations = np.empty(len(rows), CLIP_LOCATION)
        locations["file"] = np.stack([*folder, *name, size, modified_ns], axis=1)
        locations["offset"] = np.where(is_pcm, offset + header_bytes + 2 * starts, offset)
        locations["coded_bytes"] = np.select([is_pcm, may_be_flac], [RAW_PCM, length], UNSUPPORTED)
        return locations


def _addresses(column: StringColumn, rows: Ints) -> tuple[Ints, Ints]:
    """The memory address and the length of each row's bytes."""
    starts = column.offsets[rows]
    return column.data.ctypes.data + starts, column.offsets[1:][rows] - starts

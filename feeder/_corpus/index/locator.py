"""Looks up where the bytes of many clips are stored, for the batched byte source."""

import numpy as np

from feeder._codecs.audio_info import AUDIO_INFO_DTYPE
from feeder._codecs.batch import AUDIO_LOCATION, AudioLocations
from feeder._core.arrays import Arrays, Ints
from feeder._corpus.columns import PathColumn, StringColumn


class ClipLocator:
    """Finds the file and the place in it of many clips at once, with no Python loop."""

    def __init__(self, arrays: Arrays) -> None:
        self._infos = np.asarray(arrays["layouts"]).reshape(-1).view(AUDIO_INFO_DTYPE)
        self._starts = np.asarray(arrays["starts"])
        self._channels = np.asarray(arrays["channels"])
        self._paths = PathColumn(arrays)
        self._blocks = arrays.get("blocks")

    def locations(self, rows: Ints) -> AudioLocations:
        locations = np.empty(len(rows), AUDIO_LOCATION)
        locations["info"] = info = self._infos[rows]
        locations["start"], locations["channel"] = self._starts[rows], self._channels[rows]
        folder_codes, folder_names = self._paths.folders
        folder = _addresses(folder_names, folder_codes[rows].astype(np.int64))
        name = _addresses(self._paths.names, rows)
        locations["file"] = np.column_stack(
            [*folder, *name, info["file_size"], info["modified_ns"]]
        )
        if self._blocks is not None:
            # No file has this size, so the native reader leaves those clips to their byte source.
            locations["file"][self._blocks[rows, 0] > 0, -2] = -1
        return locations


def _addresses(column: StringColumn, rows: Ints) -> tuple[Ints, Ints]:
    """The memory address and the length of each row's bytes."""
    starts = column.offsets[rows]
    return column.data.ctypes.data + starts, column.offsets[1:][rows] - starts

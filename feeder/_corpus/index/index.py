"""A snapshot of a corpus, as columns mapped from the cache."""

import json
import os
import struct
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from feeder._codecs import audio, pcm
from feeder._codecs.array_refs import AUDIO
from feeder._codecs.audio_info import SOUNDFILE, AudioInfo
from feeder._core.arrays import Arrays, Audio, Ints
from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._corpus.columns import CategoryColumn, PathColumn, StringColumn
from feeder._corpus.entry import SkippedClip
from feeder._corpus.index import hashes as identity
from feeder._corpus.index.array_reader import ArrayFiles, ArrayReader
from feeder._corpus.index.hashes import content_marks
from feeder._corpus.settings import CorpusSettings
from feeder._io.bulk import EXTENT, OTHER, PLAIN, Extents
from feeder._io.source import BadDataError

PACKED_LAYOUT = struct.Struct("<3sIBqqqqqq")
"""A `Layout` as one record, which the hot path unpacks in one call."""


class ClipLocator:
    def __init__(self, arrays: Arrays) -> None:
        self._layouts = np.asarray(arrays["layouts"]).reshape(-1).view(_LAYOUT)
        self._starts = np.asarray(arrays["starts"])
        self._frames = np.asarray(arrays["frames"])
        self._paths = PathColumn(arrays)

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


class CorpusIndex:
    """The usable clips of a corpus, in its own order. Immutable, and safe to share by threads."""

    def __init__(self, arrays: Arrays, folder: Path, settings: CorpusSettings) -> None:
        self.folder = folder
        """Where columns derived from this snapshot may be kept."""
        self.metadata = json.loads(arrays["notes"].tobytes())
        self.is_optional = settings.optional
        self.format: str = self.metadata["format"]
        self.manifest: str | None = self.metadata["manifest"]
        """The file that lists the clips, in formats that have one."""
        self.unread_text_files: list[str] = self.metadata["passed_over"]
        """The first few text files that were not read, in a folder that gave no transcripts."""
        self.digest: str = self.metadata["digest"]
        """Covers all that decides batches, and nothing about where or when the files are."""
        self.ids = StringColumn.from_arrays(arrays, "ids")
        self.id_hashes: NDArray[np.uint64] = arrays["id_hashes"]
        self.texts = StringColumn.from_arrays(arrays, "texts")
        self.speakers = CategoryColumn.from_arrays(arrays, "speakers")
        self.languages = CategoryColumn.from_arrays(arrays, "languages")
        self.frames: NDArray[np.int64] = arrays["frames"]
        self.sample_rates: NDArray[np.int32] = arrays["sample_rates"]
        self.extras: Mapping[str, StringColumn] = MappingProxyType(
            {
                name: StringColumn.from_arrays(arrays, f"extras.{name}")
                for name in self.metadata["extras"]
            }
        )
        stored = self.metadata.get("arrays", {})
        files = ArrayFiles(arrays) if stored else None
        self.arrays: Mapping[str, ArrayReader] = MappingProxyType(
            {name: ArrayReader(name, stored[name], arrays, files) for name in stored if files}
        )
        self.has_audio: bool = self.metadata.get("has_audio", True)
        """Without it, `frames` and `sample_rates` still give each clip's duration."""
        self.symbols: list[str] | None = self.metadata.get("symbols")
        """The symbol of each token id, if the corpus brings a table."""
        self.recipe: str | None = self.metadata.get("recipe")
        """The recipe that suits the format, if one does."""
        self._arrays = arrays
        self._settings = settings
        self._has_files = bool(arrays["layouts"][:1, 0].any())
        self._manifests = CategoryColumn.from_arrays(arrays, "manifests")
        self._paths = PathColumn(arrays)
        # Memory views give plain integers, and give them fast.
        self._frames = self.frames.data
        self._starts = arrays["starts"].data
        self._channels = arrays["channels"].data
        self._layouts = arrays["layouts"].reshape(-1).data

    def __len__(self) -> int:
        return len(self._frames)

    @property
    def seconds(self) -> NDArray[np.float64]:
        """Each clip's length, computed anew at each use."""
        return self.frames / self.sample_rates

    @property
    def has_nominal_lengths(self) -> bool:
        """Whether nothing states a rate, so that seconds only stand for a number of frames."""
        return not self.has_audio and not any(each.sample_rate for each in self.arrays.values())

    @cached_property
    def skipped(self) -> Sequence[SkippedClip]:
        """What was left out, in the corpus's order."""
        files = StringColumn.from_arrays(self._arrays, "skipped.files")
        causes = StringColumn.from_arrays(self._arrays, "skipped.causes")
        return tuple(map(SkippedClip, files, self._arrays["skipped.lines"].data, causes))

    @cached_property
    def source_hashes(self) -> NDArray[np.uint64]:
        """[clips, 2]: 128 bits that change when a clip's files do, but not when the corpus moves.

        They tell of the files as they were when last examined, which `verify` does anew.
        """
        root = Path(self._settings.audio_root or self._settings.path).absolute()
        root = root.parent if root.is_file() else root
        home = self.folder.absolute().parent
        hashes = identity.source_hashes(self._arrays, self.arrays, root, home)
        return hashes ^ content_marks(home, hashes[:, 0], self._extent)[:, None]

    def _extent(self, row: int) -> tuple[str, int, int]:
        layout = self.audio_info(row)
        return self.path(row), *((layout.offset, layout.length) if self._has_files else (0, 0))

    @cached_property
    def locator(self) -> ClipLocator | None:
        return ClipLocator(self._arrays) if self._has_files and len(self) else None

    def path(self, row: int) -> str:
        """The file that holds the clip's samples, or else the one that describes the clip."""
        return self._paths[row]

    def is_replaced(self, row: int) -> bool:
        """Whether the clip's audio file, or without one an array's, is gone or written again."""
        if not (layout := self.audio_info(row)).size:
            return any(array.is_replaced(row) for array in self.arrays.values())
        try:
            status = os.stat(self.path(row))  # noqa: PTH116
        except OSError:
            return True
        return (status.st_size, status.st_mtime_ns) != (layout.size, layout.modified)

    def origin(self, row: int) -> tuple[str, int]:
        """The file and line that list the clip; without a manifest, its own path and 0."""
        return self._manifests.name_of(row) or self.path(row), self._arrays["lines"].item(row)

    def place_in_file(self, row: int) -> tuple[int, int]:
        """A clip's first sample, and its channel or -1."""
        return self._starts[row], self._channels[row]

    def audio_info(self, row: int) -> AudioInfo:
        return AudioInfo._make(
            PACKED_LAYOUT.unpack_from(self._layouts, int(row) * PACKED_LAYOUT.size)
        )

    def read(
        self, row: int, start: int = 0, stop: int | None = None, stopwatch: Stopwatch | None = None
    ) -> Audio:
        """Mono samples [start, stop) at the clip's own rate: int16 if exact, else float32."""
        frames = self._frames[row]
        start, stop = int(start), frames if stop is None else int(stop)
        if not 0 <= start <= stop <= frames:
            raise IndexError(f"[{start}, {stop}) is outside {self.ids[row]}, of {frames} samples")
        if not self._has_files:
            return self._read_stored(row, start, stop, stopwatch)
        path = self.path(row)
        first = self._starts[row] + start
        try:
            return audio.read_audio(
                path, self.audio_info(row), first, stop - start, self._channels[row], stopwatch
            )
        except BadDataError as error:
            raise DataError(f"Cannot read {path}: {error}.") from error
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from error

    def _read_stored(self, row: int, start: int, stop: int, stopwatch: Stopwatch | None) -> Audio:
        if not self.has_audio:
            raise DataError(
                f"{self._settings.path} holds no audio at a known sample rate. Let the fields use "
                f"its arrays: {', '.join(self.arrays) or 'it has none'}."
            )
        stored = self.arrays[AUDIO]
        samples = np.require(stored.read(row, start, stop, stopwatch), requirements=["C", "A", "W"])
        if samples.dtype != np.int16:
            samples = pcm.to_float(samples)
            try:
                pcm.check_finite(samples)
            except BadDataError as error:
                raise DataError(f"Cannot read {stored.place(row)}: {error}.") from error
        if stopwatch:
            stopwatch.lap("decoding")
        return samples


# MERGED: Where an index's clips lie, for reading many at once.


_LAYOUT = np.dtype(
    [("codec", "S3"), ("sample_rate", "<u4"), ("channels", "u1"), ("numbers", "<i8", 6)]
)


def _in_memory(column: StringColumn, rows: Ints) -> tuple[Ints, Ints]:
    """The address and the length of each row's bytes."""
    starts = column.offsets[rows]
    return column.data.ctypes.data + starts, column.offsets[1:][rows] - starts

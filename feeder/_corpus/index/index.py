"""One snapshot of a corpus: columns that are memory-mapped from the cache."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from feeder._codecs import audio, pcm
from feeder._codecs.array_refs import AUDIO
from feeder._codecs.audio_info import PACKED_AUDIO_INFO, AudioInfo
from feeder._core.arrays import Arrays, Audio
from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._corpus.columns import CategoryColumn, PathColumn, StringColumn
from feeder._corpus.entry import SkippedClip
from feeder._corpus.index.array_reader import ArrayFiles, ArrayReader
from feeder._corpus.index.hashes import FileRange, content_hashes, metadata_hashes
from feeder._corpus.index.locator import ClipLocator
from feeder._corpus.parsing.path_patterns import split_pattern
from feeder._corpus.settings import CorpusSettings
from feeder._io.compressed import CACHED, BlockSource, CompressedBlock
from feeder._io.failures import read_error
from feeder._io.os_errors import is_about_the_file
from feeder._io.source import BadDataError, ByteSource, open_source, stat_file


class CorpusIndex:
    """A read-only table of a corpus's usable clips, which also reads their audio and arrays.

    There is one row for each clip, in the corpus's own order. Threads may share an index.
    """

    def __init__(self, arrays: Arrays, folder: Path, settings: CorpusSettings) -> None:
        self.folder = folder
        """The folder in which columns derived from this snapshot may be cached."""
        self.metadata = json.loads(arrays["notes"].tobytes())
        self.is_optional = settings.optional
        self.format: str = self.metadata["format"]
        self.manifest: str | None = self.metadata["manifest"]
        """The file that lists the clips, in formats that have one."""
        self.unread_text_files: list[str] = self.metadata["passed_over"]
        """The first few text files that were not read, in a folder that gave no transcripts."""
        self.digest: str = self.metadata["digest"]
        """A hash of everything that affects batches. File paths and times are not part of it."""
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
        self.own_arrays = [name for name, array in self.arrays.items() if not array.digest]
        """The arrays that are not only attached to audio. See `AttachedArrayRef`."""
        self.has_audio: bool = self.metadata.get("has_audio", True)
        """Even without audio, `frames` and `sample_rates` still give each clip's duration."""
        self.symbols: list[str] | None = self.metadata.get("symbols")
        """The symbol of each token id, if the corpus brings a table."""
        self.recipe: str | None = self.metadata.get("recipe")
        """The recipe that suits the format, if one does."""
        self._arrays = arrays
        self._settings = settings
        self._has_audio_files = bool(arrays["layouts"][:1, 0].any())
        self._manifests = CategoryColumn.from_arrays(arrays, "manifests")
        self._paths = PathColumn(arrays)
        # Indexing a memory view is faster than indexing an array, and gives plain integers.
        self._frames = self.frames.data
        self._starts = arrays["starts"].data
        self._channels = arrays["channels"].data
        self._audio_infos = arrays["layouts"].reshape(-1).data

    def __len__(self) -> int:
        return len(self._frames)

    @property
    def columns(self) -> Arrays:
        """All the arrays of the snapshot's file."""
        return self._arrays

    @property
    def seconds(self) -> NDArray[np.float64]:
        """Each clip's duration. It is computed again at each use."""
        return self.frames / self.sample_rates

    @property
    def has_nominal_lengths(self) -> bool:
        """Whether the corpus states no rate, so that `seconds` is only a scaled frame count."""
        return not self.has_audio and not any(each.sample_rate for each in self.arrays.values())

    @cached_property
    def skipped(self) -> Sequence[SkippedClip]:
        """The clips that were left out, in the corpus's order."""
        files = StringColumn.from_arrays(self._arrays, "skipped.files")
        causes = StringColumn.from_arrays(self._arrays, "skipped.causes")
        return tuple(map(SkippedClip, files, self._arrays["skipped.lines"].data, causes))

    @cached_property
    def source_hashes(self) -> NDArray[np.uint64]:
        """[clips, 2]: 128 bits that change when a clip's files do, but not when the corpus moves.

        They describe the files as they were at the last scan. Opening with `verify` scans again.
        """
        hashes, cache_folder = self._metadata_hashes(self.own_arrays), self.folder.absolute().parent
        return hashes ^ content_hashes(cache_folder, hashes[:, 0], self._file_range)[:, None]

    @cached_property
    def attached_hashes(self) -> NDArray[np.uint64]:
        """What `source_hashes` lacks: the bits for a clip's attached arrays, or 0 without any."""
        return self._metadata_hashes(list(self.arrays)) ^ self._metadata_hashes(self.own_arrays)

    @cached_property
    def locator(self) -> ClipLocator | None:
        """Locates clips for batched reads. None if the corpus has no audio files."""
        return ClipLocator(self._arrays) if self._has_audio_files and len(self) else None

    @cached_property
    def is_remote(self) -> bool:
        """Whether some of the files are in an object store."""
        prefixes = (each for each in ("", "array_files.") if f"{each}folders.data" in self._arrays)
        return any(PathColumn(self._arrays, prefix).is_remote for prefix in prefixes)

    def path(self, row: int) -> str:
        """The file that holds the clip's samples, or else the one that describes the clip."""
        return self._paths[row]

    def open(self, row: int) -> ByteSource:
        """Open the source in which the clip's `audio_info` counts its offset. Close it later."""
        path, info, blocks = self._paths[row], self.audio_info(row), self._arrays.get("blocks")
        if blocks is None or not blocks[row, 0]:
            return open_source(path, info[-2:], (info.offset, info.length))
        block = CompressedBlock(*blocks[row].tolist())
        # A large block is cached after its decompression, so it need not be before.
        extent = None if block.compression & CACHED else (block.offset, block.length)
        return BlockSource(open_source(path, info[-2:], extent), path, block)

    def is_replaced(self, row: int) -> bool:
        """Whether the clip's audio file (or, without one, an array file) is gone or rewritten."""
        if not (info := self.audio_info(row)).file_size:
            return any(array.is_replaced(row) for array in self.arrays.values())
        try:
            return stat_file(self.path(row)).stamp != (info.file_size, info.modified_ns)
        except OSError as error:
            if is_about_the_file(error):
                return True
            raise read_error(self.path(row), error) from error

    def origin(self, row: int) -> tuple[str, int]:
        """The file and line that list the clip; without a manifest, its own path and 0."""
        return self._manifests.name_of(row) or self.path(row), self._arrays["lines"].item(row)

    def start_and_channel(self, row: int) -> tuple[int, int]:
        """The clip's first sample in its audio file, and its channel (-1 for the mean of all)."""
        return self._starts[row], self._channels[row]

    def audio_info(self, row: int) -> AudioInfo:
        return AudioInfo._make(
            PACKED_AUDIO_INFO.unpack_from(self._audio_infos, int(row) * PACKED_AUDIO_INFO.size)
        )

    def read(
        self, row: int, start: int = 0, stop: int | None = None, stopwatch: Stopwatch | None = None
    ) -> Audio:
        """Read mono samples [start, stop) at the clip's own rate: int16 if exact, else float32."""
        frames = self._frames[row]
        start, stop = int(start), frames if stop is None else int(stop)
        if not 0 <= start <= stop <= frames:
            raise IndexError(f"[{start}, {stop}) is outside {self.ids[row]}, of {frames} samples")
        if not self._has_audio_files:
            return self._read_audio_array(row, start, stop, stopwatch)
        path, info, channel = self._paths[row], self.audio_info(row), self._channels[row]
        first = self._starts[row] + start
        try:
            source = self.open(row)
            try:
                return audio.read_audio(source, info, first, stop - start, channel, stopwatch)
            finally:
                source.close()
        except (BadDataError, OSError) as error:
            raise read_error(path, error) from error

    def _metadata_hashes(self, array_names: list[str]) -> NDArray[np.uint64]:
        root, _ = split_pattern(self._settings.audio_root or self._settings.path)
        root = root.parent if root.is_file() else root
        return metadata_hashes(self._arrays, array_names, root, self.folder.absolute().parent)

    def _file_range(self, row: int) -> FileRange:
        info, blocks = self.audio_info(row), self._arrays.get("blocks")
        if blocks is not None and blocks[row, 0]:
            return self.path(row), blocks.item(row, 1), blocks.item(row, 2)
        return self.path(row), *((info.offset, info.length) if self._has_audio_files else (0, 0))

    def _read_audio_array(
        self, row: int, start: int, stop: int, stopwatch: Stopwatch | None
    ) -> Audio:
        """Read the samples of a clip that has an `audio` array instead of an audio file."""
        if not self.has_audio:
            raise DataError(
                f"{self._settings.path} holds no audio at a known sample rate. Use fields that "
                f"read its arrays instead: {', '.join(self.arrays) or 'it has none'}."
            )
        stored = self.arrays[AUDIO]
        samples = np.require(stored.read(row, start, stop, stopwatch), requirements=["C", "A", "W"])
        if samples.dtype != np.int16:
            samples = pcm.to_float(samples)
            try:
                pcm.check_finite(samples)
            except BadDataError as error:
                raise DataError(f"Cannot read {stored.describe_location(row)}: {error}.") from error
        if stopwatch:
            stopwatch.lap("decoding")
        return samples

"""Joins the parts of a corpus into one table, whose large columns are mapped from files."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._corpus.columns import CategoryColumn, PathColumn, StringColumn
from feeder._corpus.entry import CorpusMetadata, SkippedClip
from feeder._corpus.index import parts
from feeder._corpus.index.array_columns import ArrayColumns, ArrayColumnsJoiner
from feeder._corpus.index.large_arrays import ArrayJoiner, CategoryJoiner, StringJoiner
from feeder._corpus.parsing.files import CorpusFiles


@dataclass
class CorpusListing:
    """A corpus's raw manifest entries in columns, before unusable clips are dropped."""

    manifests: CategoryColumn
    lines: NDArray[np.uint32]
    paths: PathColumn
    """Each row's audio file or, if it has none, the file that describes the row."""
    path_hashes: NDArray[np.uint64]
    has_file: NDArray[np.bool_]
    audio_infos: NDArray[np.uint8]
    """[rows, bytes]: each row's `PACKED_AUDIO_INFO`. Until the row has been probed, the codec is
    empty, and only the offset and length of the audio in its archive are set."""
    blocks: NDArray[np.int64]
    """[rows, 5]: each row's `CompressedBlock`, or zeros. It has no rows if none has a block."""
    ids: StringColumn
    id_hashes: NDArray[np.uint64]
    has_own_id: NDArray[np.bool_]
    texts: StringColumn
    speakers: CategoryColumn
    languages: CategoryColumn
    starts: NDArray[np.float64]
    durations: NDArray[np.float64]
    """In seconds, like `starts`. Both are NaN where the corpus does not state them."""
    span_samples: NDArray[np.float64]
    """[rows, 2]: see `RowEntry.span_samples`."""
    channels: NDArray[np.int64]
    extras: dict[str, StringColumn]
    arrays: ArrayColumns
    samples: NDArray[np.int64]
    sample_rates: NDArray[np.int64]
    """This and `samples` are -1 where the corpus does not state them."""
    channel_counts: NDArray[np.uint8]
    """The channels of each row's audio file, or 0 where the corpus does not state them."""
    metadata: CorpusMetadata
    skipped: list[tuple[int, SkippedClip]]
    """The clips that the reader left out, each with the number of the row that follows it."""
    folder: Path
    """Where to put temporary files."""
    tar_root: str | None = None
    """The corpus's folder, if the rows are from tar shards. A key need not be unique in those."""

    def __len__(self) -> int:
        return len(self.lines)


def join_parts(found: Iterable[parts.Part], corpus: CorpusFiles, folder: Path) -> CorpusListing:
    numbers = {name: ArrayJoiner(each.dtype, folder) for name, each in parts.NUMBER_COLUMNS.items()}
    strings: dict[str, StringJoiner] = defaultdict(lambda: StringJoiner(folder))
    categories = {name: CategoryJoiner(folder) for name in parts.CATEGORY_COLUMNS}
    arrays = ArrayColumnsJoiner(folder)
    skipped = []
    rows, has_tars = 0, False
    for part in found:
        for name, values in part.numbers.items():
            numbers[name].pad(rows, parts.NUMBER_COLUMNS[name].default)
            numbers[name].append(values)
        for name, (data, ends) in part.strings.items():
            strings[name].pad(rows)
            strings[name].append(data, np.frombuffer(ends, np.int64))
        for name, (codes, names) in part.categories.items():
            categories[name].append(np.frombuffer(codes, np.int32), names)
        arrays.append(part.arrays, rows)
        if len(strings) - len(parts.STRING_COLUMNS) + len(arrays) > parts.MAX_EXTRA_COLUMNS:
            raise parts.too_many_columns_error(corpus.path)
        skipped += [(rows + row, clip) for row, clip in part.skipped]
        rows += part.rows
        has_tars |= part.is_from_tar

    columns: dict[str, Any] = {name: each.finish() for name, each in categories.items()}
    for name, (dtype, default) in parts.NUMBER_COLUMNS.items():
        if len(numbers[name]):
            numbers[name].pad(rows, default)
            columns[name] = numbers[name].finish()
        else:
            shape = (0 if name == "blocks" else rows, *dtype.shape)
            columns[name] = np.broadcast_to(np.array(default, dtype.base), shape)
    extras = {}
    for name in sorted({*parts.STRING_COLUMNS, *strings}):
        strings[name].pad(rows)
        if name.startswith(parts.EXTRA):
            extras[name.removeprefix(parts.EXTRA)] = strings[name].finish()
        else:
            columns[name] = strings[name].finish()
    paths = columns.pop("folders").to_arrays("folders") | columns.pop("names").to_arrays("names")
    # CosyVoice's Parquet files are named like tars, but their audio lies in compressed blocks.
    has_tars &= not len(columns["blocks"])
    root = corpus.path if corpus.path.is_dir() else corpus.path.parent
    return CorpusListing(
        **columns,
        paths=PathColumn(paths),
        extras=extras,
        arrays=arrays.finish(),
        metadata=corpus.metadata,
        skipped=skipped,
        folder=folder,
        tar_root=str(root) if has_tars else None,
    )

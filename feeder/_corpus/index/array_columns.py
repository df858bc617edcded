"""Collects the `ArrayRef`s of a corpus's entries into columns, and converts them for the index."""

import math
import os
import struct
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from feeder._codecs.array_refs import (
    AUDIO,
    DTYPES,
    MAX_ARRAY_BYTES,
    ArrayRef,
    AttachedArrayRef,
    Encoding,
    served_dtype,
)
from feeder._core.arrays import Arrays
from feeder._corpus.columns import StringColumn, encode, split_paths
from feeder._corpus.entry import CorpusMetadata
from feeder._corpus.index.large_arrays import ArrayJoiner, RowSelection, StringJoiner
from feeder._io.source import Stamp

MAX_INNER_AXES = 3
ENCODINGS = (None, *get_args(Encoding))
INLINE = -1
"""The file number of an array whose values are stored in the index itself."""

PACKED_ARRAY_LOCATION = struct.Struct(f"<iBBqqqq{MAX_INNER_AXES}q")
"""Where one clip's array is stored, as one record, which the hot path unpacks in one call."""
ARRAY_LOCATION_DTYPE = np.dtype(
    [
        ("file", "<i4"),
        ("dtype", "u1"),
        ("encoding", "u1"),
        ("packed", "<i8", 2),
        ("offset", "<i8"),
        ("stride", "<i8"),
        ("inner_strides", "<i8", MAX_INNER_AXES),
    ]
)
"""The same record, for work on all rows at once."""

_INLINE_ALIGNMENT = 8  # the size of the largest number
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


class ArrayColumn(NamedTuple):
    """The locations and shapes of one named array, such as "mel", for all clips that have it."""

    rows: NDArray[np.int64]
    """The rows that have this array. The next four fields have one value for each of them."""
    locations: NDArray[Any]
    lengths: NDArray[np.int64]
    checksums: NDArray[np.int64]
    shape_codes: NDArray[np.int64]
    """Positions in `inner_shapes`."""
    inner_shapes: list[tuple[int, ...]]
    """The distinct shapes, without the time axis."""
    inline: NDArray[np.uint8]
    """The values of the arrays that are stored in the index."""
    is_attached: bool
    """See `AttachedArrayRef`."""
    problems: list[tuple[int, str]]
    """The rows whose attached array is unusable, each with the cause."""


class ArrayColumns(NamedTuple):
    """The `ArrayColumn` of every array name in a corpus, and the files that hold the values."""

    columns: dict[str, ArrayColumn]
    paths: StringColumn
    stamps: NDArray[np.int64]
    """[files, 2]: each file's size and modification time."""


class _PackedColumn(msgspec.Struct):
    locations: memoryview
    integers: memoryview
    """For each clip, as int64: its row, length, checksum and shape code."""
    inner_shapes: list[tuple[int, ...]]
    inline: memoryview
    is_attached: bool = False
    problems: list[tuple[int, str]] = []


class PackedArrays(msgspec.Struct):
    """The `ArrayColumns` of one part of a corpus, as bytes."""

    columns: dict[str, _PackedColumn]
    paths: list[bytes]
    stamps: memoryview


class ArrayColumnsBuilder:
    """Builds `PackedArrays` from the array references of one clip after another."""

    def __init__(self, stamp: Callable[[str], Stamp]) -> None:
        """`stamp` gives the size and time that a file had before it was scanned."""
        self._stamp = stamp
        self._columns: dict[str, _ArrayColumnBuilder] = {}
        self._files: dict[str, int] = {}
        self._stamps = array("q")

    def __len__(self) -> int:
        return len(self._columns)

    def errors(self, refs: dict[str, ArrayRef]) -> Iterator[str]:
        """Yield the reason for each of `refs` that could not be served, unless it is attached."""
        for name, ref in refs.items():
            if not isinstance(ref, AttachedArrayRef) and (cause := self._check(ref)):
                yield f"its array `{name}` {cause}"

    def append(self, row: int, refs: dict[str, ArrayRef]) -> None:
        """Add the arrays of a clip. They must have been checked, and have no errors."""
        for name, ref in refs.items():
            if name not in self._columns:
                self._columns[name] = _ArrayColumnBuilder()
            column = self._columns[name]
            cause = None
            if isinstance(ref, AttachedArrayRef):
                column.is_attached, cause = True, ref.problem or self._check(ref)
            if cause:
                cause = cause.encode(errors="backslashreplace").decode()
                column.problems.append((row, f"its array `{name}` {cause}"))
            else:
                column.append(row, ref, self._files[ref.path] if ref.path else INLINE)

    def pack(self) -> PackedArrays:
        columns = {name: column.pack() for name, column in self._columns.items()}
        stamps = memoryview(self._stamps.tobytes())
        return PackedArrays(columns, list(map(encode, self._files)), stamps)

    def _check(self, ref: ArrayRef) -> str | None:
        return _check_reference(ref) or self._check_bounds(ref)

    def _check_bounds(self, ref: ArrayRef) -> str | None:
        """Check that the array fits in its file. A file that is new also gets its number here."""
        size = len(ref.data)
        if ref.path:
            if ref.path not in self._files:
                try:
                    self._stamps.extend(self._stamp(ref.path))
                except OSError as error:
                    return f"cannot be read from {ref.path} ({error.strerror})"
                self._files[ref.path] = len(self._files)
            size = self._stamps[2 * self._files[ref.path]]
        end = ref.packed.offset + ref.packed.size if ref.packed else ref.end
        if end > size:
            return f"ends at offset {end:,}, but {os.path.basename(ref.path)} ends at {size:,}"  # noqa: PTH119
        return None


def _check_reference(ref: ArrayRef) -> str | None:
    if ref.dtype not in _DTYPE_CODES:
        return f"holds values of type {ref.dtype}, not plain numbers"
    if not 1 <= len(ref.shape) <= MAX_INNER_AXES + 1:
        return f"has {len(ref.shape)} axes, not 1 to {MAX_INNER_AXES + 1}"
    steps = ref.byte_strides
    packed = (ref.packed.offset, ref.packed.size) if ref.packed else ()
    numbers = (ref.offset, *ref.shape, *steps, *packed)
    if len(steps) != len(ref.shape) or min(numbers) < 0 or max(numbers) >= 1 << 62:
        return f"is damaged: shape {ref.shape}, strides {steps}, offset {ref.offset}"
    size = math.prod(count or 1 for count in ref.shape) * ref.itemsize
    if max(size, ref.end - (0 if ref.packed else ref.offset)) > MAX_ARRAY_BYTES:
        return f"is larger than {MAX_ARRAY_BYTES >> 30} GiB"
    return None


class _ArrayColumnBuilder:
    """Collects the file location and shape of one named array, such as "mel", clip by clip."""

    def __init__(self) -> None:
        self.is_attached = False
        self.problems: list[tuple[int, str]] = []
        self._locations = bytearray()
        self._inline = bytearray()
        self._integers = array("q")
        self._shapes: dict[tuple[int, ...], int] = {}

    def append(self, row: int, ref: ArrayRef, file: int) -> None:
        offset, checksum = ref.offset, ref.checksum & 0xFFFFFFFF
        if file == INLINE:
            self._inline += bytes(-len(self._inline) % ref.itemsize)
            offset, checksum = offset + len(self._inline), zlib.crc32(ref.data)
            self._inline += ref.data
        packed = (0, 0, 0)
        if ref.packed:
            packed = ENCODINGS.index(ref.packed.encoding), ref.packed.offset, ref.packed.size
        *inner, stride = ref.byte_strides
        inner += [0] * (MAX_INNER_AXES - len(inner))
        self._locations += PACKED_ARRAY_LOCATION.pack(
            file, _DTYPE_CODES[ref.dtype], *packed, offset, stride, *inner
        )
        shape_code = self._shapes.setdefault(tuple(ref.shape[:-1]), len(self._shapes))
        self._integers.extend((row, ref.shape[-1], checksum, shape_code))

    def pack(self) -> _PackedColumn:
        return _PackedColumn(
            memoryview(self._locations),
            memoryview(self._integers.tobytes()),
            [tuple(map(int, shape)) for shape in self._shapes],
            memoryview(self._inline),
            self.is_attached,
            self.problems,
        )


class ArrayColumnsJoiner:
    """Joins the `PackedArrays` of a corpus's parts. A file that several use is listed for each."""

    def __init__(self, folder: Path) -> None:
        self._columns: dict[str, _ArrayColumnJoiner] = defaultdict(
            lambda: _ArrayColumnJoiner(folder)
        )
        self._paths = StringJoiner(folder)
        self._stamps = ArrayJoiner((np.int64, 2), folder)

    def __len__(self) -> int:
        return len(self._columns)

    def append(self, part: PackedArrays, first_row: int) -> None:
        for name, column in part.columns.items():
            self._columns[name].append(column, first_row, len(self._stamps))
        if part.paths:
            self._paths.extend(part.paths)
            self._stamps.append(part.stamps)

    def finish(self) -> ArrayColumns:
        columns = {name: self._columns[name].finish() for name in sorted(self._columns)}
        return ArrayColumns(columns, self._paths.finish(), self._stamps.finish())


class _ArrayColumnJoiner:
    def __init__(self, folder: Path) -> None:
        self._locations = ArrayJoiner(ARRAY_LOCATION_DTYPE, folder)
        self._integers = ArrayJoiner((np.int64, 4), folder)
        self._inline = ArrayJoiner(np.uint8, folder)
        self._is_attached = False
        self._problems: list[tuple[int, str]] = []
        self._shapes: dict[tuple[int, ...], int] = {}

    def append(self, part: _PackedColumn, first_row: int, first_file: int) -> None:
        self._inline.append(bytes(-len(self._inline) % _INLINE_ALIGNMENT))
        locations = np.frombuffer(part.locations, ARRAY_LOCATION_DTYPE).copy()
        is_inline = locations["file"] == INLINE
        locations["offset"][is_inline] += len(self._inline)
        locations["file"][~is_inline] += first_file
        integers = np.frombuffer(part.integers, np.int64).reshape(-1, 4).copy()
        integers[:, 0] += first_row
        codes = [self._shapes.setdefault(shape, len(self._shapes)) for shape in part.inner_shapes]
        integers[:, 3] = np.take(codes, integers[:, 3])
        self._locations.append(locations)
        self._integers.append(integers)
        self._inline.append(part.inline)
        self._is_attached |= part.is_attached
        self._problems += [(first_row + row, cause) for row, cause in part.problems]

    def finish(self) -> ArrayColumn:
        rows, lengths, checksums, codes = self._integers.finish().T
        locations, inline = self._locations.finish(), self._inline.finish()
        shapes, attached = list(self._shapes), (self._is_attached, self._problems)
        return ArrayColumn(rows, locations, lengths, checksums, codes, shapes, inline, *attached)


def mismatched_shapes(arrays: ArrayColumns, keep: NDArray[np.bool_]) -> Iterator[tuple[int, str]]:
    """Yield the rows whose arrays differ in shape from most others, each with a message."""
    for name, column in arrays.columns.items():
        kept = keep[column.rows]
        if len(column.inner_shapes) > 1 and kept.any():
            usual = int(np.bincount(column.shape_codes[kept]).argmax())
            for at in np.flatnonzero(kept & (column.shape_codes != usual)).tolist():
                own, others = (
                    ", ".join(map(str, (*column.inner_shapes[code], "T")))
                    for code in (column.shape_codes[at], usual)
                )
                cause = f"its array `{name}` is [{own}], but most are [{others}]"
                yield column.rows.item(at), cause


def split_attached(arrays: ArrayColumns) -> tuple[ArrayColumns, ArrayColumns]:
    """Return the arrays that make up the clips, and those that are only attached to them."""
    own = {name: column for name, column in arrays.columns.items() if not column.is_attached}
    attached = {name: column for name, column in arrays.columns.items() if column.is_attached}
    return arrays._replace(columns=own), arrays._replace(columns=attached)


def without_mismatched(arrays: ArrayColumns, keep: NDArray[np.bool_]) -> ArrayColumns:
    """Move the arrays that differ in shape from most others to their column's `problems`."""
    columns = {}
    for name, column in arrays.columns.items():
        if odd := list(mismatched_shapes(arrays._replace(columns={name: column}), keep)):
            fits = ~np.isin(column.rows, [row for row, _ in odd])
            per_row = {field: getattr(column, field)[fits] for field in ArrayColumn._fields[:5]}
            column = column._replace(**per_row, problems=sorted(column.problems + odd))
        columns[name] = column
    return arrays._replace(columns=columns)


def lengths_of(column: ArrayColumn, rows: int) -> NDArray[np.int64]:
    """The array's length in each of the corpus's `rows` rows, or -1 where a row has none."""
    lengths = np.full(rows, -1, np.int64)
    lengths[column.rows] = column.lengths
    return lengths


def to_index_columns(
    arrays: ArrayColumns, corpus: CorpusMetadata, keep: NDArray[np.bool_], folder: Path
) -> tuple[dict[str, Any], Arrays, Arrays]:
    """Convert the rows in `keep` for the index.

    Returns the metadata of each array name, the columns that affect batches (and so the digest),
    and the columns that only say where the values are.
    """
    metadata: dict[str, Any] = {}
    hashed: Arrays = {}
    unhashed: Arrays = {}
    for name, column in arrays.columns.items():
        kept = keep[column.rows]
        if not kept.any():
            continue
        zeros = ArrayJoiner(ARRAY_LOCATION_DTYPE, folder)
        zeros.pad(len(keep), 0)
        locations = zeros.finish()
        locations["file"] = INLINE
        locations[column.rows] = column.locations
        checksums = np.zeros(len(keep), np.uint32)
        checksums[column.rows] = column.checksums
        dtypes = [served_dtype(DTYPES[code]) for code in np.unique(column.locations["dtype"][kept])]
        rate, hop = corpus.timing.get(name) or (None, 1 if name == AUDIO else None)
        metadata[name] = {
            "dtype": np.result_type(*dtypes).str,
            "inner_shape": list(map(int, column.inner_shapes[column.shape_codes[kept][0]])),
            "sample_rate": rate and int(rate),
            "hop_length": hop and int(hop),
            "made_with": corpus.made_with.get(name, {}),
        }
        hashed[f"arrays.{name}.lengths"] = lengths_of(column, len(keep))[keep]
        hashed[f"arrays.{name}.checksums"] = checksums[keep]
        unhashed[f"arrays.{name}.places"] = (
            RowSelection(keep, folder).numbers(locations).view(np.uint8)
        )
        unhashed[f"arrays.{name}.inline"] = column.inline
    if metadata:
        unhashed |= split_paths(arrays.paths, "array_files.")
        unhashed["array_files.stamps"] = arrays.stamps
    return metadata, hashed, unhashed

"""Gathers the entries' `ArrayRef`s into columns."""

import math
import os
import struct
import zlib
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.array_refs import (
    AUDIO,
    DTYPES,
    MAX_ARRAY_BYTES,
    ArrayRef,
    Encoding,
    served_dtype,
)
from feeder._core.arrays import Arrays
from feeder._corpus.columns import StringColumn, split_paths
from feeder._corpus.entry import CorpusMetadata

MAX_INNER_AXES = 3
ENCODINGS = (None, *get_args(Encoding))
INLINE = -1
"""In place of a file's number."""

PLACE = struct.Struct(f"<iBBqqqq{MAX_INNER_AXES}q")
"""One clip's array as one record, which the hot path unpacks in one call."""
PLACE_FIELDS = np.dtype(
    [
        ("file", "<i4"),
        ("dtype", "u1"),
        ("encoding", "u1"),
        ("packed", "<i8", 2),
        ("offset", "<i8"),
        ("step", "<i8"),
        ("inner_steps", "<i8", MAX_INNER_AXES),
    ]
)
"""The same record, for work on all rows at once."""

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


class ArrayColumn(NamedTuple):
    """The arrays of one name. Only `rows` have one, and the other columns run along those."""

    rows: NDArray[np.int64]
    places: NDArray[Any]
    lengths: NDArray[np.int64]
    checksums: NDArray[np.int64]
    shape_codes: NDArray[np.int64]
    inner_shapes: list[tuple[int, ...]]
    inline: NDArray[np.uint8]


class ArrayColumns(NamedTuple):
    columns: dict[str, ArrayColumn]
    paths: StringColumn
    stamps: NDArray[np.int64]
    """[files, 2]: size and time of change."""


class ArraysBuilder:
    """Gathers arrays row by row. `stamp` gives a file's size and time from before it was read."""

    def __init__(self, stamp: Callable[[str], tuple[int, int]]) -> None:
        self._stamp = stamp
        self._columns: dict[str, _ColumnBuilder] = {}
        self._files: dict[str, int] = {}
        self._stamps = array("q")

    def __len__(self) -> int:
        return len(self._columns)

    def faults(self, refs: dict[str, ArrayRef]) -> Iterator[str]:
        """Why `refs` could not be served."""
        for name, ref in refs.items():
            if fault := _impossible(ref) or self._outside(ref):
                yield f"its array `{name}` {fault}"

    def append(self, row: int, refs: dict[str, ArrayRef]) -> None:
        """Add `refs`, which have no faults."""
        for name, ref in refs.items():
            if name not in self._columns:
                self._columns[name] = _ColumnBuilder()
            self._columns[name].append(row, ref, self._files[ref.path] if ref.path else INLINE)

    def finish(self) -> ArrayColumns:
        columns = {name: self._columns[name].finish() for name in sorted(self._columns)}
        stamps = np.frombuffer(self._stamps, np.int64).reshape(-1, 2)
        return ArrayColumns(columns, StringColumn.of(self._files), stamps)

    def _outside(self, ref: ArrayRef) -> str | None:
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
            return f"ends at offset {end:,}, but {os.path.basename(ref.path)} at {size:,}"  # noqa: PTH119
        return None


def _impossible(ref: ArrayRef) -> str | None:
    if ref.dtype not in _DTYPE_CODES:
        return f"holds values of type {ref.dtype}, not plain numbers"
    if not 1 <= len(ref.shape) <= MAX_INNER_AXES + 1:
        return f"has {len(ref.shape)} axes, not 1 to {MAX_INNER_AXES + 1}"
    steps = ref.steps
    packed = (ref.packed.offset, ref.packed.size) if ref.packed else ()
    numbers = (ref.offset, *ref.shape, *steps, *packed)
    if len(steps) != len(ref.shape) or min(numbers) < 0 or max(numbers) >= 1 << 62:
        return f"is damaged: shape {ref.shape}, strides {steps}, offset {ref.offset}"
    size = math.prod(count or 1 for count in ref.shape) * ref.itemsize
    if max(size, ref.end - (0 if ref.packed else ref.offset)) > MAX_ARRAY_BYTES:
        return f"is larger than {MAX_ARRAY_BYTES >> 30} GiB"
    return None


class _ColumnBuilder:
    def __init__(self) -> None:
        self._places = bytearray()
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
        *inner, step = ref.steps
        inner += [0] * (MAX_INNER_AXES - len(inner))
        self._places += PLACE.pack(file, _DTYPE_CODES[ref.dtype], *packed, offset, step, *inner)
        shape_code = self._shapes.setdefault(tuple(ref.shape[:-1]), len(self._shapes))
        self._integers.extend((row, ref.shape[-1], checksum, shape_code))

    def finish(self) -> ArrayColumn:
        rows, lengths, checksums, codes = np.frombuffer(self._integers, np.int64).reshape(-1, 4).T
        places = np.frombuffer(self._places, PLACE_FIELDS)
        inline = np.frombuffer(self._inline, np.uint8)
        return ArrayColumn(rows, places, lengths, checksums, codes, list(self._shapes), inline)


# MERGED: Makes the index's columns of the gathered arrays.


def odd_shapes(gathered: ArrayColumns, keep: NDArray[np.bool_]) -> Iterator[tuple[int, str]]:
    """The rows whose arrays could not share a batch with most others, each with the cause."""
    for name, column in gathered.columns.items():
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


def lengths_of(column: ArrayColumn, rows: int) -> NDArray[np.int64]:
    """For each of all `rows`; -1 where it has no such array."""
    lengths = np.full(rows, -1, np.int64)
    lengths[column.rows] = column.lengths
    return lengths


def tabulate(
    gathered: ArrayColumns, facts: CorpusMetadata, keep: NDArray[np.bool_]
) -> tuple[dict[str, Any], Arrays, Arrays]:
    """Of the rows kept: notes on each array, the columns that decide batches, and the others."""
    notes: dict[str, Any] = {}
    deciding: Arrays = {}
    others: Arrays = {}
    for name, column in gathered.columns.items():
        kept = keep[column.rows]
        if not kept.any():
            continue
        places = np.zeros(len(keep), PLACE_FIELDS)
        places["file"] = INLINE
        places[column.rows] = column.places
        checksums = np.zeros(len(keep), np.uint32)
        checksums[column.rows] = column.checksums
        dtypes = [served_dtype(DTYPES[code]) for code in np.unique(column.places["dtype"][kept])]
        rate, hop = facts.timing.get(name) or (None, 1 if name == AUDIO else None)
        notes[name] = {
            "dtype": np.result_type(*dtypes).str,
            "inner_shape": list(map(int, column.inner_shapes[column.shape_codes[kept][0]])),
            "sample_rate": rate and int(rate),
            "hop_length": hop and int(hop),
            "made_with": facts.made_with.get(name, {}),
        }
        deciding[f"arrays.{name}.lengths"] = lengths_of(column, len(keep))[keep]
        deciding[f"arrays.{name}.checksums"] = checksums[keep]
        others[f"arrays.{name}.places"] = places[keep].view(np.uint8)
        others[f"arrays.{name}.inline"] = column.inline
    if notes:
        others |= split_paths(gathered.paths, "array_files.")
        others["array_files.stamps"] = gathered.stamps
    return notes, deciding, others

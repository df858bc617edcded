"""Joins, filters and searches columns that may be larger than memory.

A large result is mapped from a temporary file that has no name, so it goes with its process. If
the disk is full or read-only, it stays in memory.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feeder._core.arrays import Ints, Mask
from feeder._corpus.columns import CategoryColumn, StringColumn
from feeder._io.mapping import map_file
from feeder._sampling.rng import splitmix64

BLOCK_ROWS = 1 << 15
MAX_BYTES_IN_MEMORY = 1 << 20


def row_blocks(rows: int) -> Iterator[slice]:
    return (slice(start, start + BLOCK_ROWS) for start in range(0, rows, BLOCK_ROWS))


class ArrayJoiner:
    """Joins pieces into one writable array. If they are large, they go to a file in `folder`."""

    def __init__(self, dtype: DTypeLike, folder: Path) -> None:
        self.nbytes = 0
        self._dtype = np.dtype(dtype)
        self._folder = folder
        self._buffer = bytearray()
        self._file: IO[bytes] | None = None
        self._can_write = True

    def __len__(self) -> int:
        return self.nbytes // self._dtype.itemsize

    def append(self, piece: bytes | memoryview | NDArray[Any]) -> None:
        """A piece that is not an array holds the bytes of one."""
        if isinstance(piece, np.ndarray):
            piece = np.ascontiguousarray(piece, self._dtype.base).reshape(-1).view(np.uint8).data
        self.nbytes += len(piece)
        self._buffer += piece
        if len(self._buffer) > MAX_BYTES_IN_MEMORY and self._can_write:
            self._write()

    def _write(self) -> None:
        """Move the buffer to the file. If that fails, move the file back into the buffer."""
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            while self._buffer:
                del self._buffer[: self._file.write(self._buffer)]
        except OSError:
            file, self._file, self._can_write = self._file, None, False
            if file:
                with file:
                    file.seek(0)
                    self._buffer[:0] = file.read()

    def pad(self, rows: int, value: float) -> None:
        """Repeat `value` until there are `rows`."""
        while (missing := rows - len(self)) > 0:
            self.append(
                np.full((min(missing, BLOCK_ROWS), *self._dtype.shape), value, self._dtype.base)
            )

    def astype(self, dtype: DTypeLike) -> "ArrayJoiner":
        """Return a joiner that goes on from this one, with another type."""
        if dtype == self._dtype:
            return self
        array, joiner = self.finish(), ArrayJoiner(dtype, self._folder)
        for block in row_blocks(len(array)):
            joiner.append(array[block])
        return joiner

    def finish(self) -> NDArray[Any]:
        if self._file:
            self._write()
        if self._file is None:
            return np.frombuffer(self._buffer, self._dtype)
        with self._file as file:
            return np.frombuffer(map_file(file, writable=True), self._dtype)

    def __del__(self) -> None:
        if self._file:
            self._file.close()


class StringJoiner:
    """Joins pieces into one `StringColumn`."""

    def __init__(self, folder: Path) -> None:
        self._data = ArrayJoiner(np.uint8, folder)
        self._offsets = ArrayJoiner(np.int64, folder)
        self.pad(0)

    def append(self, data: bytes | memoryview, ends: Ints) -> None:
        """`ends` are the positions in `data` at which the strings end."""
        self._offsets.append(ends + self._data.nbytes)
        self._data.append(data)

    def extend(self, strings: Sequence[bytes]) -> None:
        self.append(b"".join(strings), np.cumsum(list(map(len, strings))))

    def pad(self, rows: int) -> None:
        """Add empty strings until there are `rows`."""
        self._offsets.pad(rows + 1, self._data.nbytes)

    def finish(self) -> StringColumn:
        return StringColumn(self._data.finish(), self._offsets.finish())


class CategoryJoiner:
    """Joins pieces, each with its own names in UTF-8, into one `CategoryColumn`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._codes = ArrayJoiner(np.int32, folder)
        self._code_of: dict[bytes, int] = {}

    def append(self, codes: NDArray[np.int32], names: Sequence[bytes]) -> None:
        known = self._code_of
        own = np.array([known.setdefault(name, len(known)) for name in names], np.int32)
        self._codes.append(own.take(codes))

    def finish(self) -> CategoryColumn:
        names = sorted(self._code_of)  # UTF-8 sorts as its strings do
        ranks = np.empty(len(names), np.int32)
        order = np.fromiter(map(self._code_of.pop, names), np.int32, len(names))
        ranks[order] = np.arange(len(names))
        codes, strings = self._codes.finish(), StringJoiner(self._folder)
        for block in row_blocks(len(codes)):
            codes[block] = ranks.take(codes[block])
        for block in row_blocks(len(names)):
            strings.extend(names[block])
        return CategoryColumn(codes, strings.finish())


class RowSelection:
    """Takes the rows where `keep` is true from any number of columns."""

    def __init__(self, keep: Mask, folder: Path) -> None:
        self._keep = keep
        self._is_all = bool(keep.all())
        self._folder = folder

    def numbers(self, array: NDArray[Any]) -> NDArray[Any]:
        if self._is_all:
            return array
        selected = ArrayJoiner((array.dtype, array.shape[1:]), self._folder)
        for block in row_blocks(len(array)):
            selected.append(array[block].compress(self._keep[block], axis=0))
        return selected.finish()

    def strings(self, column: StringColumn) -> StringColumn:
        if self._is_all:
            return column
        data, selected = column.data.data, StringJoiner(self._folder)
        for block in row_blocks(len(column)):
            keep, offsets = self._keep[block], column.offsets[block.start : block.stop + 1]
            runs = offsets[np.diff(keep, prepend=False, append=False)].reshape(-1, 2).tolist()
            kept = b"".join([data[start:stop] for start, stop in runs])
            selected.append(kept, np.diff(offsets)[keep].cumsum())
        return selected.finish()

    def categories(self, column: CategoryColumn) -> CategoryColumn:
        """Only the names that the rows use are kept."""
        if self._is_all:
            return column
        codes = self.numbers(column.codes)
        used = np.zeros(len(column.names), bool)
        used[codes] = True
        new_codes = (np.cumsum(used) - 1).astype(np.int32)
        for block in row_blocks(len(codes)):
            codes[block] = new_codes.take(codes[block])
        return CategoryColumn(codes, RowSelection(used, self._folder).strings(column.names))


def find_repeats(among: Mask, *columns: NDArray[Any]) -> tuple[Ints, Ints]:
    """Find the rows in `among` that equal an earlier one in all of the integer `columns`.

    Returns those rows, and for each of them the first row that it equals.
    """
    rows = _rows_with_shared_hashes(among, columns)
    rows = rows[np.lexsort([column[rows] for column in columns])]
    is_first = np.arange(len(rows)) == 0
    for column in columns:
        values = column[rows]
        is_first[1:] |= values[1:] != values[:-1]
    return rows[~is_first], rows[is_first][is_first.cumsum()[~is_first] - 1]


def _rows_with_shared_hashes(among: Mask, columns: Sequence[NDArray[Any]]) -> Ints:
    """Rule out most rows with one sort of plain numbers, which is much faster than `lexsort`."""
    if not among.any():
        return np.empty(0, np.int64)
    hashes = np.zeros(len(among), np.uint64)
    for block in row_blocks(len(among)):
        for column in columns:
            hashes[block] = splitmix64(hashes[block]) ^ column[block].astype(np.uint64)
    ordered = hashes[among]
    ordered.sort()
    shared = ordered[1:][ordered[1:] == ordered[:-1]]
    is_shared = np.zeros(len(among), bool)
    for block in row_blocks(len(among) if len(shared) else 0):
        found = shared.take(shared.searchsorted(hashes[block]), mode="clip")
        is_shared[block] = found == hashes[block]
    return np.flatnonzero(is_shared & among)

"""Reads a collection's entries through memory maps."""

import os
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.errors import DataError
from feeder._io.mapping import map_file
from feeder._store.files import explain_os_errors, numbered_files
from feeder._store.rows import (
    FAILURE,
    INLINE_BYTES,
    INLINE_OFFSET,
    ROW,
    ROW_STRUCT,
    Keys,
    Rows,
    dtype_of,
    hash_rows,
    row_checksums,
)

RowNumbers = NDArray[np.int64]


class DamagedEntryError(DataError):
    """An array in the feature store is missing from its file or fails its checksum.

    Putting the entry again repairs it.
    """


class MappedFile(NamedTuple):
    """A read-only memory map of a file, with the inode that tells if the file was replaced."""

    path: Path
    inode: int
    memory: memoryview | bytes


@dataclass(frozen=True)
class CollectionSnapshot:
    """A read-only view of one feature's arrays in the feature store, at one moment.

    Entries are addressed by their row number. They stay readable when the files are pruned.
    """

    folder: Path
    table: MappedFile | None = None
    segments: dict[int, MappedFile] = field(default_factory=dict)
    rows: Rows = field(default_factory=lambda: np.empty(0, ROW))
    # The index: the sorted key hashes of the valid rows, and the row number of each. Rows with
    # equal hashes are oldest first.
    hashes: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    row_numbers: RowNumbers = field(default_factory=lambda: np.empty(0, np.int64))
    # Rows with a wrong checksum are tried again, since another host may still be writing them.
    invalid_rows: RowNumbers = field(default_factory=lambda: np.empty(0, np.int64))
    # For each row, whether its values have passed their CRC. Later snapshots share this.
    verified: bytearray = field(default_factory=bytearray)

    def refreshed(self) -> "CollectionSnapshot":
        """Return a snapshot of the collection as it is now. Only new rows are read."""
        with explain_os_errors(
            "read", self.folder, "Check the feature store's folder and its permissions."
        ):
            while path := self._newest_table():
                table = _map_file(path, self.table)
                segments = {
                    number: mapped
                    for number, segment in numbered_files(self.folder, "data").items()
                    if (mapped := _map_file(segment, self.segments.get(number)))
                }
                if path == self._newest_table():  # otherwise a prune has replaced it meanwhile
                    if table is None:
                        break
                    return self._extended(table, segments)
        return CollectionSnapshot(self.folder)

    def find_rows(self, keys: Keys) -> RowNumbers:
        """Return the number of the last row with each key, or -1."""
        found = np.full(len(keys), -1, np.int64)
        hashes = hash_rows(keys)
        pending = np.argsort(hashes)  # searching in order is several times faster
        at = np.searchsorted(self.hashes, hashes[pending], "right") - 1
        while len(pending) and len(self.hashes):
            same_hash = (at >= 0) & (self.hashes[at] == hashes[pending])
            pending, at = pending[same_hash], at[same_hash]
            numbers = self.row_numbers[at]
            same_key = (self.rows["key"][numbers] == keys[pending]).all(axis=1)
            found[pending[same_key]] = numbers[same_key]
            pending, at = pending[~same_key], at[~same_key] - 1
        return found

    def live_rows(self, keys: Keys | None = None) -> RowNumbers:
        """Return the sorted numbers of the rows that no later row replaces, for `keys` or all."""
        numbers = self.find_rows(self.rows["key"][self.row_numbers] if keys is None else keys)
        return np.unique(numbers[numbers >= 0])

    def read(self, number: int) -> NDArray[Any]:
        """Return a row's array. Its CRC is checked on the first read."""
        assert self.table is not None
        start = number * ROW.itemsize
        offset, segment, crc, type_code, ndim, *shape = ROW_STRUCT.unpack_from(
            self.table.memory, start
        )
        file = self.segments.get(segment) if segment else self.table
        offset = offset if segment else start + INLINE_OFFSET
        dtype = dtype_of(type_code)
        end = offset + shape[0] * shape[1] * shape[2] * dtype.itemsize
        if file is None or end > len(file.memory):
            raise self._damage_error(segment, offset, "are missing")
        if not self.verified[number]:
            if zlib.crc32(memoryview(file.memory)[offset:end]) != crc:
                raise self._damage_error(segment, offset, "fail their checksum")
            self.verified[number] = True
        return np.ndarray(shape[3 - ndim :], dtype, file.memory, offset)

    def is_intact(self, number: int) -> bool:
        """Check a row's values, even if they have passed before."""
        self.verified[number] = False
        with suppress(DamagedEntryError):
            self.read(number)
            return True
        return False

    def _damage_error(self, segment: int, offset: int, problem: str) -> DamagedEntryError:
        file = self.folder / f"{segment}.data"
        return DamagedEntryError(
            f"{file} is damaged: the values at offset {offset} {problem}. Run `feeder prepare "
            "--verify` to compute them again."
        )

    def _newest_table(self) -> Path | None:
        return next(reversed(numbered_files(self.folder, "table").values()), None)

    def _extended(self, table: MappedFile, segments: dict[int, MappedFile]) -> "CollectionSnapshot":
        rows = np.ndarray(len(table.memory) // ROW.itemsize, ROW, table.memory)
        is_same_table = self.table and self.table[:2] == table[:2] and len(rows) >= len(self.rows)
        old = self if is_same_table else CollectionSnapshot(self.folder)
        new = np.concatenate([old.invalid_rows, np.arange(len(old.rows), len(rows))])
        candidates = np.take(rows, new)
        is_valid = row_checksums(candidates) == candidates["checksum"]
        old.verified.extend(bytes(max(0, len(rows) - len(old.verified))))
        old = replace(old, table=table, segments=segments, rows=rows, invalid_rows=new[~is_valid])
        if not is_valid.any():
            return old
        hashes = hash_rows(candidates["key"])[is_valid]
        order = np.argsort(hashes, kind="stable")
        at = np.searchsorted(old.hashes, hashes[order], "right")
        return replace(
            old,
            hashes=np.insert(old.hashes, at, hashes[order]),
            row_numbers=np.insert(old.row_numbers, at, new[is_valid][order]),
        )


def _map_file(path: Path, known: MappedFile | None) -> MappedFile | None:
    # Opening, unlike a bare stat, makes NFS ask its server what other hosts have added.
    with suppress(FileNotFoundError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if known and (*known[:2], len(known.memory)) == (path, status.st_ino, status.st_size):
            return known
        memory = map_file(file) if status.st_size else b""
        return MappedFile(path, status.st_ino, memory)
    return None


class LookupResult:
    """The entries that a collection in the feature store holds for a list of keys.

    Everything is indexed by the position of the key in that list. `present` marks the keys that
    have an array, and `failed` those that have an error message. Later writes and prunes do not
    change the result.
    """

    def __init__(self, snapshot: CollectionSnapshot, keys: Keys) -> None:
        self._snapshot = snapshot
        self._row_numbers = snapshot.find_rows(keys)
        known = self._row_numbers >= 0
        self.failed: NDArray[np.bool_] = np.zeros(len(keys), bool)
        self.failed[known] = snapshot.rows["type_code"][self._row_numbers[known]] == FAILURE
        self.present: NDArray[np.bool_] = known & ~self.failed

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The size of each array's last axis. It is 1 for a scalar, and 0 without an array."""
        return self._scatter(self._column("shape")[:, -1].astype(np.int64))

    @cached_property
    def checksums(self) -> NDArray[np.uint64]:
        """A digest of each array's type, shape and values, or 0."""
        return self._scatter(self._column("digest"))

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The type that all the arrays share."""
        if not self.present.any():
            return None
        return dtype_of(self._common_value(self._column("type_code"), "type"))

    @property
    def inner_shape(self) -> tuple[int, ...] | None:
        """The axes before the last, which all the arrays share."""
        if not self.present.any():
            return None
        ndim = self._common_value(self._column("ndim"), "number of axes")
        return tuple(self._common_value(self._column("shape")[:, :-1], "inner shape")[3 - ndim :])

    @property
    def has_axes(self) -> bool:
        return bool(self._column("ndim").any())

    def read(self, index: int) -> NDArray[Any]:
        """Return a read-only view of an array, or raise `DamagedEntryError` if it has changed."""
        if not self.present[index]:
            reason = self.failure(index) or "it has not been computed. Run `feeder prepare`."
            raise DataError(f"{self._snapshot.folder} has no array for entry {index}: {reason}")
        return self._snapshot.read(self._row_numbers.item(index))

    def failure(self, index: int) -> str | None:
        if not self.failed[index]:
            return None
        return self._snapshot.read(self._row_numbers.item(index)).tobytes().decode()

    def scalars(self) -> NDArray[Any]:
        """Return the value of every entry, or 0 where there is none. All must be scalars."""
        if self.has_axes:
            raise DataError(
                f"{self._snapshot.folder} holds arrays where single numbers are expected."
            )
        if (dtype := self.dtype) is None:
            return np.zeros(len(self.present))
        if dtype.itemsize > INLINE_BYTES:
            return self._scatter(np.array([*map(self.read, self.present.nonzero()[0].tolist())]))
        return self._scatter(self._column("offset").view(dtype)[:: INLINE_BYTES // dtype.itemsize])

    def damaged(self) -> NDArray[np.bool_]:
        """Check the values of every entry, and mark those that must be put again."""
        intact = self._snapshot.is_intact
        return np.array([n >= 0 and not intact(n) for n in self._row_numbers.tolist()], bool)

    def _column(self, name: str) -> NDArray[Any]:
        """Return one field of the rows of the entries that are present."""
        column: NDArray[Any] = self._snapshot.rows[name][self._row_numbers[self.present]]
        return column

    def _scatter(self, values: NDArray[Any]) -> NDArray[Any]:
        """Expand values for the present entries to all keys, with 0 for the others."""
        result = np.zeros(len(self.present), values.dtype)
        result[self.present] = values
        return result

    def _common_value(self, column: NDArray[Any], what: str) -> Any:
        if (column != column[0]).any():
            raise DataError(
                f"The arrays in {self._snapshot.folder} differ in their {what}. Return the same "
                "type and shape for every clip. Only the last axis, which is time, may differ."
            )
        return column[0].tolist()

"""A collection as it was at one moment, mapped into memory."""

import mmap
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
from feeder._store.files import explaining, numbered
from feeder._store.rows import (
    FAILURE,
    INLINE_AT,
    INLINE_BYTES,
    PLACE,
    ROW,
    Keys,
    Rows,
    dtype_of,
    mix,
    seals_of,
)

Numbers = NDArray[np.int64]


class DamagedEntryError(DataError):
    """Stored values differ from what was written. The entry can be put again."""


class Mapped(NamedTuple):
    path: Path
    inode: int
    memory: mmap.mmap | bytes


@dataclass(frozen=True)
class CollectionSnapshot:
    """Entries by the number of their row. It stays readable when its files are pruned."""

    folder: Path
    table: Mapped | None = None
    segments: dict[int, Mapped] = field(default_factory=dict)
    rows: Rows = field(default_factory=lambda: np.empty(0, ROW))
    # The hashed keys of the sound rows, sorted, and the row of each. Equals are oldest first.
    hashes: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    numbers: Numbers = field(default_factory=lambda: np.empty(0, np.int64))
    # Rows with a wrong seal are tried again, since another host may be writing them just now.
    unsound: Numbers = field(default_factory=lambda: np.empty(0, np.int64))
    verified: bytearray = field(default_factory=bytearray)  # shared with later snapshots

    def refreshed(self) -> "CollectionSnapshot":
        """The collection as it is now. Only the rows that are new get read."""
        with explaining("read", self.folder, "Check the store's folder and its permissions."):
            while path := self._newest_table():
                table = _map(path, self.table)
                segments = {
                    number: mapped
                    for number, segment in numbered(self.folder, "data").items()
                    if (mapped := _map(segment, self.segments.get(number)))
                }
                if path == self._newest_table():  # or else a prune came between
                    return (
                        self._extended(table, segments)
                        if table
                        else CollectionSnapshot(self.folder)
                    )
        return CollectionSnapshot(self.folder)

    def locate(self, keys: Keys) -> Numbers:
        """The last row of each key, or -1."""
        found = np.full(len(keys), -1, np.int64)
        hashes = mix(keys)
        sought = np.argsort(hashes)  # searching in order is several times faster
        at = np.searchsorted(self.hashes, hashes[sought], "right") - 1
        while len(sought) and len(self.hashes):
            alike = (at >= 0) & (self.hashes[at] == hashes[sought])
            sought, at = sought[alike], at[alike]
            numbers = self.numbers[at]
            same = (self.rows["key"][numbers] == keys[sought]).all(axis=1)
            found[sought[same]] = numbers[same]
            sought, at = sought[~same], at[~same] - 1
        return found

    def current(self, keys: Keys | None = None) -> Numbers:
        """The rows that count, in order: all of them, or those of `keys`."""
        numbers = self.locate(self.rows["key"][self.numbers] if keys is None else keys)
        return np.unique(numbers[numbers >= 0])

    def read(self, number: int) -> NDArray[Any]:
        """The values of a row, which are checked the first time."""
        assert self.table is not None
        start = number * ROW.itemsize
        offset, segment, crc, kind, rank, *shape = PLACE.unpack_from(self.table.memory, start)
        file = self.segments.get(segment) if segment else self.table
        offset = offset if segment else start + INLINE_AT
        dtype = dtype_of(kind)
        end = offset + shape[0] * shape[1] * shape[2] * dtype.itemsize
        if file is None or end > len(file.memory):
            raise self._damage(segment, offset, "are missing")
        if not self.verified[number]:
            if zlib.crc32(memoryview(file.memory)[offset:end]) != crc:
                raise self._damage(segment, offset, "fail their checksum")
            self.verified[number] = True
        return np.ndarray(shape[3 - rank :], dtype, file.memory, offset)

    def is_intact(self, number: int) -> bool:
        """Check a row's values afresh."""
        self.verified[number] = False
        with suppress(DamagedEntryError):
            self.read(number)
            return True
        return False

    def _damage(self, segment: int, offset: int, fault: str) -> DamagedEntryError:
        return DamagedEntryError(
            f"{self.folder / f'{segment}.data'} is damaged: the values at offset {offset} {fault}. "
            "Run `feeder prepare --verify` to make them again."
        )

    def _newest_table(self) -> Path | None:
        return next(reversed(numbered(self.folder, "table").values()), None)

    def _extended(self, table: Mapped, segments: dict[int, Mapped]) -> "CollectionSnapshot":
        rows = np.ndarray(len(table.memory) // ROW.itemsize, ROW, table.memory)
        grew = self.table and self.table[:2] == table[:2] and len(rows) >= len(self.rows)
        old = self if grew else CollectionSnapshot(self.folder)
        new = np.concatenate([old.unsound, np.arange(len(old.rows), len(rows))])
        candidates = np.take(rows, new)
        sound = seals_of(candidates) == candidates["seal"]
        old.verified.extend(bytes(max(0, len(rows) - len(old.verified))))
        old = replace(old, table=table, segments=segments, rows=rows, unsound=new[~sound])
        if not sound.any():
            return old
        hashes = mix(candidates["key"])[sound]
        order = np.argsort(hashes, kind="stable")
        at = np.searchsorted(old.hashes, hashes[order], "right")
        return replace(
            old,
            hashes=np.insert(old.hashes, at, hashes[order]),
            numbers=np.insert(old.numbers, at, new[sound][order]),
        )


def _map(path: Path, known: Mapped | None) -> Mapped | None:
    # Opening, unlike a bare stat, makes NFS ask its server what other hosts have added.
    with suppress(FileNotFoundError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if known and (*known[:2], len(known.memory)) == (path, status.st_ino, status.st_size):
            return known
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b""
        return Mapped(path, status.st_ino, memory)
    return None


# MERGED: What a collection holds for a list of keys.


class LookupResult:
    """Entries by the position of their key. Later writes and prunes do not change them.

    `present` marks the keys that have an array, and `failed` those that have a message.
    """

    def __init__(self, snapshot: CollectionSnapshot, keys: Keys) -> None:
        self._snapshot = snapshot
        self._numbers = snapshot.locate(keys)
        known = self._numbers >= 0
        self.failed: NDArray[np.bool_] = np.zeros(len(keys), bool)
        self.failed[known] = snapshot.rows["kind"][self._numbers[known]] == FAILURE
        self.present: NDArray[np.bool_] = known & ~self.failed

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The size of each last axis: 1 for a scalar, 0 without an array."""
        return self._spread(self._column("shape")[:, -1].astype(np.int64))

    @cached_property
    def checksums(self) -> NDArray[np.uint64]:
        """A digest of each array's type, shape and values, or 0."""
        return self._spread(self._column("digest"))

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The type that all the arrays share."""
        return dtype_of(self._shared(self._column("kind"), "type")) if self.present.any() else None

    @property
    def inner_shape(self) -> tuple[int, ...] | None:
        """The axes before the last, which all the arrays share."""
        if not self.present.any():
            return None
        rank = self._shared(self._column("rank"), "number of axes")
        return tuple(self._shared(self._column("shape")[:, :-1], "inner shape")[3 - rank :])

    @property
    def has_axes(self) -> bool:
        return bool(self._column("rank").any())

    def read(self, index: int) -> NDArray[Any]:
        """A read-only view of an array. Raises DamagedEntry if its values have changed."""
        if not self.present[index]:
            reason = self.failure(index) or "it has not been made. Run `feeder prepare`."
            raise DataError(f"{self._snapshot.folder} has no array for entry {index}: {reason}")
        return self._snapshot.read(self._numbers.item(index))

    def failure(self, index: int) -> str | None:
        if not self.failed[index]:
            return None
        return self._snapshot.read(self._numbers.item(index)).tobytes().decode()

    def scalars(self) -> NDArray[Any]:
        """The value of every entry, or 0. The arrays must have no axes."""
        if self.has_axes:
            raise DataError(f"{self._snapshot.folder} holds arrays where single numbers are due.")
        if (dtype := self.dtype) is None:
            return np.zeros(len(self.present))
        if dtype.itemsize > INLINE_BYTES:
            return self._spread(np.array([*map(self.read, self.present.nonzero()[0].tolist())]))
        return self._spread(self._column("offset").view(dtype)[:: INLINE_BYTES // dtype.itemsize])

    def damaged(self) -> NDArray[np.bool_]:
        """Check the values of every entry, and mark those that must be put again."""
        intact = self._snapshot.is_intact
        return np.array([n >= 0 and not intact(n) for n in self._numbers.tolist()], bool)

    def _column(self, name: str) -> NDArray[Any]:
        column: NDArray[Any] = self._snapshot.rows[name][self._numbers[self.present]]
        return column

    def _spread(self, values: NDArray[Any]) -> NDArray[Any]:
        spread = np.zeros(len(self.present), values.dtype)
        spread[self.present] = values
        return spread

    def _shared(self, column: NDArray[Any], what: str) -> Any:
        if (column != column[0]).any():
            raise DataError(
                f"The arrays in {self._snapshot.folder} differ in their {what}. "
                "Make the feature alike for every clip, with time on its last axis."
            )
        return column[0].tolist()

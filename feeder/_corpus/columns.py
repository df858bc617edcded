"""Columns of strings that need no Python object per row."""

from __future__ import annotations

import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Arrays

# Lets file names that are not UTF-8 survive the round trip.
_UNICODE_ERRORS = "surrogateescape"


def encode(string: str) -> bytes:
    return string.encode("utf-8", _UNICODE_ERRORS)


class StringColumn(Sequence[str]):
    """An immutable sequence of strings that is stored in two NumPy arrays.

    Row `i` is the UTF-8 text in `data[offsets[i]:offsets[i + 1]]`.
    """

    def __init__(self, data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> None:
        self.data = data.view()
        self.offsets = offsets.view()
        self.data.flags.writeable = self.offsets.flags.writeable = False
        # Memory views index several times faster than arrays do.
        self._bytes = self.data.data
        self._starts = self.offsets[:-1].data
        self._stops = self.offsets[1:].data

    @classmethod
    def of(cls, strings: Iterable[str]) -> StringColumn:
        builder = StringColumnBuilder()
        for string in strings:
            builder.append(string)
        return builder.finish()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], name: str) -> StringColumn:
        return cls(arrays[f"{name}.data"], arrays[f"{name}.offsets"])

    def to_arrays(self, name: str) -> Arrays:
        return {f"{name}.data": self.data, f"{name}.offsets": self.offsets}

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> list[str]: ...
    def __getitem__(self, row: int | slice) -> str | list[str]:
        if isinstance(row, slice):
            return self.take(np.arange(*row.indices(len(self))))
        return str(self._bytes[self._starts[row] : self._stops[row]], "utf-8", _UNICODE_ERRORS)

    def take(self, rows: NDArray[np.integer]) -> list[str]:
        data, starts, stops = self._bytes, self._starts, self._stops
        return [
            str(data[starts[row] : stops[row]], "utf-8", _UNICODE_ERRORS) for row in rows.tolist()
        ]

    def __iter__(self) -> Iterator[str]:
        for start, stop in pairwise(self.offsets.data):
            yield str(self._bytes[start:stop], "utf-8", _UNICODE_ERRORS)


class StringColumnBuilder:
    """Builds a `StringColumn`, row by row."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._offsets = array("q", [0])

    def append(self, string: str) -> None:
        self._data += string.encode("utf-8", _UNICODE_ERRORS)
        self._offsets.append(len(self._data))

    def pad(self, rows: int) -> None:
        """Add empty strings until there are `rows`."""
        self._offsets.extend([len(self._data)] * (rows + 1 - len(self._offsets)))

    def finish(self) -> StringColumn:
        return StringColumn(
            np.frombuffer(self._data, np.uint8), np.frombuffer(self._offsets, np.int64)
        )


class CategoryColumn(NamedTuple):
    """A column with few distinct strings, such as speakers, stored as integer codes.

    Row `i` is `names[codes[i]]`. The names are sorted.
    """

    codes: NDArray[np.int32]
    names: StringColumn

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], name: str) -> CategoryColumn:
        return cls(arrays[f"{name}.codes"], StringColumn.from_arrays(arrays, name))

    def to_arrays(self, name: str) -> Arrays:
        return {f"{name}.codes": self.codes, **self.names.to_arrays(name)}

    def name_of(self, row: int) -> str:
        return self.names[self.codes.item(row)]


class CategoryColumnBuilder:
    """Builds a `CategoryColumn`, row by row."""

    def __init__(self) -> None:
        self._codes = array("i")
        self._code_of: dict[str, int] = {}

    def append(self, name: str) -> None:
        self._codes.append(self._code_of.setdefault(name, len(self._code_of)))

    def finish(self) -> CategoryColumn:
        names = sorted(self._code_of)
        ranks = np.argsort([self._code_of[name] for name in names]).astype(np.int32)
        return CategoryColumn(ranks[np.frombuffer(self._codes, np.int32)], StringColumn.of(names))


class PathColumn:
    """A column of file paths, stored as folders and file names by `split_paths`."""

    def __init__(self, arrays: Arrays, prefix: str = "") -> None:
        self.folders = CategoryColumn.from_arrays(arrays, f"{prefix}folders")
        self.names = StringColumn.from_arrays(arrays, f"{prefix}names")
        self._codes = self.folders.codes.data

    @cached_property
    def is_remote(self) -> bool:
        """Whether some of the paths are URLs."""
        return b"://" in self.folders.names.data.tobytes()

    def __getitem__(self, row: int) -> str:
        return self.folders.names[self._codes[row]] + self.names[row]

    def __iter__(self) -> Iterator[str]:
        folder_of = lru_cache(maxsize=1)(self.folders.names.__getitem__)
        return map(str.__add__, map(folder_of, self._codes), self.names)


def split_paths(paths: Iterable[str], prefix: str = "") -> Arrays:
    """Make the arrays of a `PathColumn`. Folders are long and few, so each is stored only once."""
    folders, names = CategoryColumnBuilder(), StringColumnBuilder()
    for path in paths:
        folder, separator, name = path.rpartition(os.sep)
        folders.append(folder + separator)
        names.append(name)
    arrays = folders.finish().to_arrays(f"{prefix}folders")
    return arrays | names.finish().to_arrays(f"{prefix}names")


def name_hashes(names: Iterable[str]) -> NDArray[np.uint64]:
    """A hash of each name that is the same in every process and release."""
    digests = bytearray()
    for name in names:
        digests += hashlib.blake2b(name.encode(), digest_size=8).digest()
    return np.frombuffer(digests, "<u8")

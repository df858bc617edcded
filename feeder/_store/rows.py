"""The rows of a collection's table: 64 bytes that describe one entry and say where it lies."""

import hashlib
import struct
import zlib
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feeder._core.errors import DataError
from feeder._wire.frames import dtype_named

Keys = NDArray[np.uint64]
Rows = NDArray[np.void]

ROW = np.dtype(
    [
        ("key", "<u8", 2),
        ("offset", "<u8"),  # in the segment; or else the values themselves, if they fit
        ("segment", "<u4"),  # 0 if the values are in the row
        ("crc", "<u4"),
        ("kind", "<u2"),  # the type of the values
        ("rank", "<u2"),
        ("shape", "<u4", 3),  # padded in front with ones
        ("digest", "<u8"),
        ("seal", "<u8"),  # the checksum of the row
    ]
)
PLACE = struct.Struct("<16xQIIHHIII")  # `offset` to `shape`, faster than through NumPy
INLINE_AT, INLINE_BYTES = 16, 8

FAILURE = 0  # the kind of a message, which is kept as the bytes of its UTF-8
_TYPES = ("u1", "?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16")
_BFLOAT16 = len(_TYPES)
_KINDS = {np.dtype(name): kind for kind, name in enumerate(_TYPES) if kind != FAILURE}
_ITEM_SIZES = np.array([*(np.dtype(name).itemsize for name in _TYPES), 2])
_MESSAGE_CHARACTERS = 2000


class PendingEntry(NamedTuple):
    """A row that has no place yet, and its values."""

    row: bytes
    value: NDArray[Any] | str
    data: bytes


def array_entry(key: Keys, array: ArrayLike) -> PendingEntry:
    values = np.asarray(array)
    dtype = values.dtype if values.dtype.isnative else values.dtype.newbyteorder()
    kind = _KINDS.get(dtype) or (_BFLOAT16 if dtype.name == "bfloat16" else None)
    if kind is None or values.ndim > 3 or max(values.shape, default=0) >= 1 << 32:
        raise DataError(
            f"Cannot store an array of {values.dtype} with shape {values.shape}. "
            "Give numbers, on at most 3 axes."
        )
    data = values.astype(dtype, copy=False).tobytes()
    row = _describe(key, kind, values.shape, data)
    return PendingEntry(row, np.ndarray(values.shape, dtype, data), data)


def failure_entry(key: Keys, message: str) -> PendingEntry:
    data = message[:_MESSAGE_CHARACTERS].encode(errors="backslashreplace")
    return PendingEntry(_describe(key, FAILURE, (len(data),), data), data.decode(), data)


@cache
def dtype_of(kind: int) -> np.dtype[Any]:
    return dtype_named("bfloat16" if kind == _BFLOAT16 else _TYPES[kind])


def as_keys(keys: ArrayLike) -> Keys:
    array = np.asarray(keys, np.uint64)
    if array.size and (array.ndim != 2 or array.shape[1] != 2):
        raise ValueError(f"Entry keys must have the shape [n, 2], not {list(array.shape)}.")
    return array.reshape(-1, 2)


def sizes_of(rows: Rows) -> NDArray[np.int64]:
    """The bytes that each entry's values take."""
    sizes: NDArray[np.int64] = rows["shape"].prod(axis=1, dtype=np.int64)
    sizes *= _ITEM_SIZES[rows["kind"]]
    return sizes


def seals_of(rows: Rows) -> NDArray[np.uint64]:
    return mix(rows.view("<u8").reshape(-1, 8)[:, :-1])


def mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each line of `words`. Every step is reversible, so one changed word always shows."""
    mixed = np.full(len(words), 0x243F6A8885A308D3, np.uint64)
    for column in words.T:
        mixed ^= column
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return mixed


def _describe(key: Keys, kind: int, shape: tuple[int, ...], data: bytes) -> bytes:
    padded = (1, 1, 1, *shape)[-3:]
    digest = hashlib.sha256(struct.pack("<HHIII", kind, len(shape), *padded))
    digest.update(data)
    inline = int.from_bytes(data, "little") if len(data) <= INLINE_BYTES else 0
    short_digest = int.from_bytes(digest.digest()[:8], "little")
    row = (key, inline, 0, zlib.crc32(data), kind, len(shape), padded, short_digest, 0)
    return np.array(row, ROW).tobytes()

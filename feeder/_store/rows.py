"""The format of a row in a collection's table: 64 bytes that describe and locate one entry."""

import hashlib
import struct
import zlib
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feeder._core.errors import DataError
from feeder._wire.frames import dtype_named

Keys = NDArray[np.uint64]  # 128-bit keys as [n, 2], or one key as [2]
Rows = NDArray[np.void]  # an array of ROW

ROW = np.dtype(
    [
        ("key", "<u8", 2),
        ("offset", "<u8"),  # where the values start in the segment, or the values if they fit here
        ("segment", "<u4"),  # 0 if the values are in the row
        ("crc", "<u4"),  # of the values
        ("type_code", "<u2"),  # FAILURE, or the dtype of the values
        ("ndim", "<u2"),
        ("shape", "<u4", 3),  # padded in front with ones
        ("digest", "<u8"),  # of the dtype, shape and values
        ("checksum", "<u8"),  # of the rest of this row
    ]
)
# Unpacks the fields from `offset` to `shape` of one row, faster than NumPy does.
ROW_STRUCT = struct.Struct("<16xQIIHHIII")
# Values of up to INLINE_BYTES are stored in the row itself, in place of `offset`.
INLINE_OFFSET, INLINE_BYTES = 16, 8

FAILURE = 0  # the type code of an error message, which is stored as UTF-8
# A dtype's position here is its type code on disk, so the order must not change.
_DTYPES = ("u1", "?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16")
_BFLOAT16 = len(_DTYPES)
_TYPE_CODES = {
    np.dtype(name): type_code for type_code, name in enumerate(_DTYPES) if type_code != FAILURE
}
_ITEM_SIZES = np.array([*(np.dtype(name).itemsize for name in _DTYPES), 2])
_MAX_MESSAGE_CHARACTERS = 2000


class PendingEntry(NamedTuple):
    """An array or error message that was put in the feature store, and is not on disk yet."""

    row: bytes  # its position in a segment and its checksum are filled in when it is written
    value: NDArray[Any] | str
    data: bytes


def array_entry(key: Keys, array: ArrayLike) -> PendingEntry:
    values = np.asarray(array)
    dtype = values.dtype if values.dtype.isnative else values.dtype.newbyteorder()
    type_code = _TYPE_CODES.get(dtype) or (_BFLOAT16 if dtype.name == "bfloat16" else None)
    if type_code is None or values.ndim > 3 or max(values.shape, default=0) >= 1 << 32:
        raise DataError(
            f"Cannot store an array of {values.dtype} with shape {values.shape}. The array must "
            "hold numbers and have at most 3 axes."
        )
    data = values.astype(dtype, copy=False).tobytes()
    row = _make_row(key, type_code, values.shape, data)
    return PendingEntry(row, np.ndarray(values.shape, dtype, data), data)


def failure_entry(key: Keys, message: str) -> PendingEntry:
    data = message[:_MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace")
    return PendingEntry(_make_row(key, FAILURE, (len(data),), data), data.decode(), data)


@cache
def dtype_of(type_code: int) -> np.dtype[Any]:
    return dtype_named("bfloat16" if type_code == _BFLOAT16 else _DTYPES[type_code])


def as_keys(keys: ArrayLike) -> Keys:
    array = np.asarray(keys, np.uint64)
    if array.size and (array.ndim != 2 or array.shape[1] != 2):
        raise ValueError(f"Entry keys must have the shape [n, 2], not {list(array.shape)}.")
    return array.reshape(-1, 2)


def value_sizes(rows: Rows) -> NDArray[np.int64]:
    """Return the size of each entry's values, in bytes."""
    sizes: NDArray[np.int64] = rows["shape"].prod(axis=1, dtype=np.int64)
    sizes *= _ITEM_SIZES[rows["type_code"]]
    return sizes


def row_checksums(rows: Rows) -> NDArray[np.uint64]:
    return hash_rows(rows.view("<u8").reshape(-1, 8)[:, :-1])


def hash_rows(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each row of `values`. Every step is reversible, so one changed value always shows."""
    hashes = np.full(len(values), 0x243F6A8885A308D3, np.uint64)
    for column in values.T:
        hashes ^= column
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes


def _make_row(key: Keys, type_code: int, shape: tuple[int, ...], data: bytes) -> bytes:
    padded = (1, 1, 1, *shape)[-3:]
    digest = hashlib.sha256(struct.pack("<HHIII", type_code, len(shape), *padded))
    digest.update(data)
    inline = int.from_bytes(data, "little") if len(data) <= INLINE_BYTES else 0
    short_digest = int.from_bytes(digest.digest()[:8], "little")
    row = (key, inline, 0, zlib.crc32(data), type_code, len(shape), padded, short_digest, 0)
    return np.array(row, ROW).tobytes()

"""References to arrays that stay in their files: dtype, shape and offset, without the values."""

import math
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from feeder._core.errors import DataError
from feeder._io.source import open_file

AUDIO = "audio"
"""The name of the array that holds the samples of a clip without an audio file."""
MEL = "mel"

BFLOAT16 = "bfloat16"
DTYPES = (
    *("|b1", "|i1", "|u1", BFLOAT16),
    *(f"{order}{kind}{size}" for order in "<>" for kind in "iuf" for size in (2, 4, 8)),
)
"""Indexes store a position in this tuple, so it may only grow at its end."""

MAX_ARRAY_BYTES = 1 << 32

Encoding = Literal["latin1", "deflate"]


class EncodedSpan(msgspec.Struct, frozen=True, array_like=True):
    """A compressed or text-encoded range of a file, which must be decoded as a whole."""

    encoding: Encoding
    """Either "latin1", UTF-8 text with one character for each byte, or zip's "deflate"."""
    offset: int
    size: int


class ArrayRef(msgspec.Struct, frozen=True, array_like=True):
    """A reference to one clip's array: its dtype, its shape and where in a file its values are."""

    path: str
    """An absolute path, or empty if `data` holds the values."""
    dtype: str
    """One of `DTYPES`, which are spelt like `numpy.dtype.str`."""
    shape: tuple[int, ...]
    """Time is the last axis."""
    offset: int = 0
    """The byte offset of the first value: in the file, or in what `packed` decodes to."""
    strides: tuple[int, ...] | None = None
    """In bytes, and never negative. None means C order."""
    packed: EncodedSpan | None = None
    """The range of the file to decode first, if the values are not stored as they are."""
    checksum: int = 0
    """Any 32 bits that depend on the values. They are part of the index's digest."""
    data: bytes = b""

    @classmethod
    def inline(cls, values: NDArray[Any]) -> "ArrayRef":
        """Refer to a few values, such as token ids, that will be stored in the index itself."""
        return cls("", values.dtype.str, values.shape, data=values.tobytes())

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == BFLOAT16 else int(self.dtype[2:])

    @property
    def is_integer(self) -> bool:
        return self.dtype[1] in "iu"

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """The strides in bytes, computed for C order if `strides` is None."""
        if self.strides is not None:
            return self.strides
        size = self.itemsize
        return tuple(size * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def end(self) -> int:
        """The byte offset just after the last value."""
        if 0 in self.shape:
            return self.offset
        reach = sum(
            (count - 1) * step for count, step in zip(self.shape, self.byte_strides, strict=True)
        )
        return self.offset + reach + self.itemsize

    def transposed(self) -> "ArrayRef":
        """The same values with the axes reversed, such as [D, T] of a stored [T, D]."""
        return replace(self, shape=self.shape[::-1], strides=self.byte_strides[::-1])


class AttachedArrayRef(ArrayRef, frozen=True):
    """Refers to an array that only accompanies audio, which is a clip without it too.

    Such arrays decide nothing about the clips, and are in neither the index's digest nor the
    store's keys. So a run that does not use them is the same with them and without them.
    """

    problem: str = ""
    """What is wrong with the array, as in "holds a null". The clip then lacks it."""


def stored_dtype(dtype: str) -> "np.dtype[Any]":
    """The NumPy dtype with which to view the bytes in the file."""
    return np.dtype("<u2" if dtype == BFLOAT16 else dtype)


def widen_bfloat16(bits: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def served_dtype(dtype: str) -> "np.dtype[Any]":
    """The dtype in a batch. NumPy has no bfloat16, and torch takes only the native byte order."""
    return np.dtype(np.float32) if dtype == BFLOAT16 else np.dtype(dtype).newbyteorder("=")


def squeezed(ref: ArrayRef, axis: int) -> ArrayRef:
    """Remove `axis` if it has size 1 and is not the only axis."""
    if len(ref.shape) <= max(axis, 1) or ref.shape[axis] != 1:
        return ref
    shape, strides = (each[:axis] + each[axis + 1 :] for each in (ref.shape, ref.byte_strides))
    return replace(ref, shape=shape, strides=strides)


def read_values(ref: ArrayRef) -> NDArray[Any]:
    """Read an array of a pickle or a torch file, for the few values that indexing needs."""
    dtype = stored_dtype(ref.dtype)
    if 0 in ref.shape:
        values = np.empty(ref.shape, dtype)
    else:
        values = np.ndarray(ref.shape, dtype, _read_bytes(ref), strides=ref.byte_strides)
    return widen_bfloat16(values) if ref.dtype == BFLOAT16 else values


def _read_bytes(ref: ArrayRef) -> bytes:
    size = ref.end - ref.offset
    try:
        with open_file(ref.path) as file:
            file.seek(ref.packed.offset if ref.packed else ref.offset)
            data = file.read(ref.packed.size if ref.packed else size)
        if ref.packed:
            data = data.decode().encode("latin1")[ref.offset :]
    except (OSError, UnicodeError):
        data = b""
    if len(data) < size:
        raise DataError(f"{ref.path} changed while it was being indexed. Try again.")
    return data

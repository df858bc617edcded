"""What a reader says of stored arrays: where each lies, and what holds for the whole corpus."""

import math
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from feeder._codecs.pickle_opcodes import Blob, PickleError
from feeder._core.errors import DataError

AUDIO = "audio"
"""The array of this name is the samples of a clip that has no audio file."""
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
    """Bytes of a file that must be decoded as a whole."""

    encoding: Encoding
    """"latin1": UTF-8 text with one character for each byte. "deflate": as in a zip archive."""
    offset: int
    size: int


class ArrayRef(msgspec.Struct, frozen=True, array_like=True):
    """Where the values of one clip's array lie."""

    path: str
    """Absolute; empty where `data` holds the values."""
    dtype: str
    """One of `DTYPES`, which are spelt as `numpy.dtype.str` does."""
    shape: tuple[int, ...]
    """With time last."""
    offset: int = 0
    """Of the first value, in bytes: in the file, or in what `packed` decodes to."""
    strides: tuple[int, ...] | None = None
    """In bytes, none negative. By default, those of C order."""
    packed: EncodedSpan | None = None
    checksum: int = 0
    """Any 32 bits that depend on the values. With them, other values give another digest."""
    data: bytes = b""

    @classmethod
    def inline(cls, values: NDArray[Any]) -> "ArrayRef":
        """A few values, such as token ids, which the index itself will hold."""
        return cls("", values.dtype.str, values.shape, data=values.tobytes())

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == BFLOAT16 else int(self.dtype[2:])

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, stated or not."""
        if self.strides is not None:
            return self.strides
        size = self.itemsize
        return tuple(size * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def end(self) -> int:
        """The position after the last value."""
        if 0 in self.shape:
            return self.offset
        reach = sum((count - 1) * step for count, step in zip(self.shape, self.steps, strict=True))
        return self.offset + reach + self.itemsize

    def transposed(self) -> "ArrayRef":
        """The same values with the axes reversed, such as [D, T] of a stored [T, D]."""
        return msgspec.structs.replace(self, shape=self.shape[::-1], strides=self.steps[::-1])


def stored_dtype(dtype: str) -> "np.dtype[Any]":
    return np.dtype("<u2" if dtype == BFLOAT16 else dtype)


def widen_bfloat16(bits: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def served_dtype(dtype: str) -> "np.dtype[Any]":
    """NumPy has no bfloat16, and torch takes only the machine's own byte order."""
    return np.dtype(np.float32) if dtype == BFLOAT16 else np.dtype(dtype).newbyteorder("=")


# MERGED: `ArrayRef`s as the decoders make them, and as readers reshape and inspect them.


_MAX_AXES = 8
_MAX_SIZE = 1 << 40


def view_of(
    path: str,
    blob: Blob,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    start: int = 0,
) -> ArrayRef:
    """An array inside `blob`. `strides` and `start` count bytes. Raises `Damage`."""
    ref = ArrayRef(path, dtype, shape, start, strides, checksum=blob.checksum)
    size = math.prod(filter(None, shape)) * ref.itemsize
    # Strides of 0 could make a huge array of a few bytes, so the values are counted too.
    if size >= _MAX_SIZE or (all(shape) and max(ref.end, size) > blob.size):
        raise PickleError(f"an array of shape {list(shape)} in only {blob.size:,} bytes")
    if blob.stored == blob.size:
        return replace(ref, offset=blob.offset + start)
    return replace(ref, packed=EncodedSpan("latin1", blob.offset, blob.stored))


def checked_sizes(values: Any) -> tuple[int, ...]:
    """A shape or strides, as a file states them. Raises `Damage`."""
    if not isinstance(values, tuple) or len(values) > _MAX_AXES:
        raise PickleError(f"an array whose shape is not a tuple of up to {_MAX_AXES} sizes")
    if not all(type(each) is int and 0 <= each < _MAX_SIZE for each in values):
        raise PickleError("an array with an impossible shape")
    return values


def squeezed(ref: ArrayRef, axis: int) -> ArrayRef:
    """`ref` without `axis` if that has size 1, and is not its only one."""
    if len(ref.shape) <= max(axis, 1) or ref.shape[axis] != 1:
        return ref
    shape, strides = (each[:axis] + each[axis + 1 :] for each in (ref.shape, ref.steps))
    return replace(ref, shape=shape, strides=strides)


def peek(ref: ArrayRef) -> NDArray[Any]:
    """The values of a decoded array, for the few that indexing must look at."""
    dtype = stored_dtype(ref.dtype)
    if 0 in ref.shape:
        values = np.empty(ref.shape, dtype)
    else:
        values = np.ndarray(ref.shape, dtype, _span(ref), strides=ref.steps)
    return widen_bfloat16(values) if ref.dtype == BFLOAT16 else values


def _span(ref: ArrayRef) -> bytes:
    size = ref.end - ref.offset
    try:
        with open(ref.path, "rb") as file:  # noqa: PTH123
            file.seek(ref.packed.offset if ref.packed else ref.offset)
            data = file.read(ref.packed.size if ref.packed else size)
        if ref.packed:
            data = data.decode().encode("latin1")[ref.offset :]
    except (OSError, UnicodeError):
        data = b""
    if len(data) < size:
        raise DataError(f"{ref.path} changed while it was being indexed. Try again.")
    return data

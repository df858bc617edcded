"""`ArrayRef`s as the decoders make them, and as readers reshape and inspect them."""

import math
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from feeder._corpus.stored.opcodes import Blob, Damage
from feeder._corpus.stored.refs import BFLOAT16, ArrayRef, Packed, stored_dtype, widen_bfloat16
from feeder._errors import DataError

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
        raise Damage(f"an array of shape {list(shape)} in only {blob.size:,} bytes")
    if blob.stored == blob.size:
        return replace(ref, offset=blob.offset + start)
    return replace(ref, packed=Packed("latin1", blob.offset, blob.stored))


def checked_sizes(values: Any) -> tuple[int, ...]:
    """A shape or strides, as a file states them. Raises `Damage`."""
    if not isinstance(values, tuple) or len(values) > _MAX_AXES:
        raise Damage(f"an array whose shape is not a tuple of up to {_MAX_AXES} sizes")
    if not all(type(each) is int and 0 <= each < _MAX_SIZE for each in values):
        raise Damage("an array with an impossible shape")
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

"""Loads pickles of plain data and numeric NumPy arrays. Each array comes back as an `ArrayRef`."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from msgspec.structs import replace

from feeder._codecs.array_refs import ArrayRef, EncodedSpan, read_values
from feeder._codecs.pickle_opcodes import (
    AllowedCallable,
    ByteRange,
    PendingObject,
    PickleError,
    RestrictedUnpickler,
)
from feeder._core.errors import DataError
from feeder._io.os_errors import raising_if_passing
from feeder._io.source import BadDataError, open_file

_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]")
_NDARRAY = object()  # what the name `numpy.ndarray` loads as
_MAX_AXES = 8
_MAX_SIZE = 1 << 40


class UnloadableFileError(DataError):
    """A pickle or torch file cannot be loaded. `cause` is the reason, without the file's name."""

    def __init__(self, path: str | Path, cause: str) -> None:
        super().__init__(f"Cannot load {path}: {cause}.")
        self.cause = cause


def load_pickle(path: str | Path) -> Any:
    """Load the value in a pickle file. Raises `DataError`."""
    with open_pickle_file(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        return unpickle(path, file, size)


def unpickle(
    path: str | Path,
    file: BinaryIO,
    end: int,
    names: Mapping[str, Any] = {},
    resolve: Callable[[Any], Any] | None = None,
) -> Any:
    """Load the pickle between the file's position and `end`.

    `names` and `resolve` are as in `RestrictedUnpickler`. NumPy's names are always allowed.
    """
    unpickler = RestrictedUnpickler(file, end, {**_numpy_names(str(path)), **names}, resolve)
    try:
        return unpickler.load()
    except PickleError as error:
        raise damaged_file_error(path, unpickler.offset, str(error)) from None


@contextmanager
def open_pickle_file(path: str | Path) -> Iterator[BinaryIO]:
    """Open a regular file. A lasting failure to open or read it raises `UnloadableFileError`."""
    try:
        with raising_if_passing(path), open_file(path, regular_only=True) as file:
            yield file
    except BadDataError as error:
        raise UnloadableFileError(path, str(error)) from None
    except OSError as error:
        raise UnloadableFileError(path, f"cannot read the file ({error.strerror})") from error


def damaged_file_error(path: str | Path, offset: int, cause: str) -> UnloadableFileError:
    return UnloadableFileError(
        path, f"at offset {offset:,}, {cause}; copy or prepare the file again"
    )


@contextmanager
def as_bad_data() -> Iterator[None]:
    """Turn `UnloadableFileError` into `BadDataError`, so that only this file's clip is skipped."""
    try:
        yield
    except UnloadableFileError as error:
        raise BadDataError(error.cause) from None


def array_in_range(
    path: str,
    data: ByteRange,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    start: int = 0,
) -> ArrayRef:
    """Refer to an array inside `data`. `strides` and `start` count bytes. Raises `PickleError`."""
    ref = ArrayRef(path, dtype, shape, start, strides, checksum=data.checksum)
    size = math.prod(filter(None, shape)) * ref.itemsize
    # Strides of 0 could make a huge array of a few bytes, so the values are counted too.
    if size >= _MAX_SIZE or (all(shape) and max(ref.end, size) > data.size):
        raise PickleError(f"an array of shape {list(shape)} in only {data.size:,} bytes")
    if data.stored_size == data.size:
        return replace(ref, offset=data.offset + start)
    return replace(ref, packed=EncodedSpan("latin1", data.offset, data.stored_size))


def checked_sizes(values: Any) -> tuple[int, ...]:
    """Check a shape or strides that a file states. Raises `PickleError`."""
    if not isinstance(values, tuple) or len(values) > _MAX_AXES:
        raise PickleError(f"an array whose shape is not a tuple of up to {_MAX_AXES} sizes")
    if not all(type(each) is int and 0 <= each < _MAX_SIZE for each in values):
        raise PickleError("an array with an impossible shape")
    return values


def _numpy_names(path: str) -> dict[str, Any]:
    """Replacements for the NumPy functions and classes that pickled arrays name."""
    names = {"numpy.ndarray": _NDARRAY, "numpy.dtype": AllowedCallable(_dtype)}
    for core in ("numpy.core", "numpy._core"):  # of NumPy 1 and 2
        names[f"{core}.multiarray._reconstruct"] = AllowedCallable(partial(_reconstruct, path))
        names[f"{core}.multiarray.scalar"] = AllowedCallable(partial(_scalar, path))
        names[f"{core}.numeric._frombuffer"] = AllowedCallable(partial(_from_buffer, path))
    return names


def _dtype(name: Any, *_: Any) -> PendingObject:
    if not isinstance(name, str) or not _NUMERIC.fullmatch(name):
        raise PickleError("an array of something other than plain numbers")

    def finish(state: Any) -> np.dtype[Any]:
        if not isinstance(state, tuple) or state[1] not in ("<", ">", "|"):
            raise PickleError("an array without a byte order")
        dtype: np.dtype[Any] = np.dtype(state[1] + name)
        return dtype

    return PendingObject(finish)


def _reconstruct(path: str, kind: Any, *_: Any) -> PendingObject:
    if kind is not _NDARRAY:
        raise TypeError

    def finish(state: Any) -> ArrayRef:
        _, shape, dtype, is_fortran, data = state
        return _from_buffer(path, data, dtype, shape, "F" if is_fortran else "C")

    return PendingObject(finish)


def _from_buffer(
    path: str, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None
) -> ArrayRef:
    if not isinstance(data, ByteRange) or not isinstance(dtype, np.dtype):
        raise TypeError
    shape = checked_sizes(shape)
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in range(len(shape))[:: 1 if order == "F" else -1]:
        strides[axis], step = step, step * shape[axis]
    if step != data.size or order not in ("C", "F", "K"):
        raise PickleError(f"an array of shape {list(shape)} in {data.size:,} bytes")
    # Recent NumPy keeps the memory order of any transposed array.
    axes = range(len(shape)) if axes is None else checked_sizes(axes)
    if sorted(axes) != list(range(len(shape))):
        raise ValueError
    shape, steps = tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
    return array_in_range(path, data, dtype.str, shape, steps)


def _scalar(path: str, dtype: Any, data: Any) -> Any:
    return read_values(_from_buffer(path, data, dtype, (), "C")).item()

"""Pickles of plain data and numeric NumPy arrays. Each array comes back as an `ArrayRef`."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from feeder._codecs.array_refs import ArrayRef, checked_sizes, peek, view_of
from feeder._codecs.pickle_opcodes import Blob, Machine, Maker, PickleError, Unfinished
from feeder._core.errors import DataError
from feeder._io.source import READ_ONLY, BadDataError

_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]")
_NDARRAY = object()


class UnloadableFileError(DataError):
    """A file that gives no data. `cause` does without its name."""

    def __init__(self, path: str | Path, cause: str) -> None:
        super().__init__(f"Cannot load {path}: {cause}.")
        self.cause = cause


def load_pickle(path: str | Path) -> Any:
    """The value in a pickle file. Raises `DataError`."""
    with opened(path) as file:
        return run_pickle(path, file, os.fstat(file.fileno()).st_size)


def run_pickle(
    path: str | Path,
    file: BinaryIO,
    end: int,
    names: Mapping[str, Any] = {},
    resolve: Callable[[Any], Any] | None = None,
) -> Any:
    """The pickle at the file's position, which may also use `names` and data outside itself."""
    machine = Machine(file, end, {**_numpy_names(str(path)), **names}, resolve)
    try:
        return machine.run()
    except PickleError as error:
        raise damaged(path, machine.offset, str(error)) from None


@contextmanager
def opened(path: str | Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb", opener=lambda name, _: os.open(name, READ_ONLY)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise UnloadableFileError(path, "not a file but a pipe or a device")
            yield file
    except OSError as error:
        raise UnloadableFileError(path, f"cannot read the file ({error.strerror})") from error


def damaged(path: str | Path, offset: int, cause: str) -> UnloadableFileError:
    return UnloadableFileError(
        path, f"at offset {offset:,}, {cause}; copy or prepare the file again"
    )


@contextmanager
def as_unreadable() -> Iterator[None]:
    """Where a file is one clip of many, its damage leaves out only that clip."""
    try:
        yield
    except UnloadableFileError as error:
        raise BadDataError(error.cause) from None


def _numpy_names(path: str) -> dict[str, Any]:
    names = {"numpy.ndarray": _NDARRAY, "numpy.dtype": Maker(_dtype)}
    for core in ("numpy.core", "numpy._core"):  # of NumPy 1 and 2
        names[f"{core}.multiarray._reconstruct"] = Maker(partial(_reconstruct, path))
        names[f"{core}.multiarray.scalar"] = Maker(partial(_scalar, path))
        names[f"{core}.numeric._frombuffer"] = Maker(partial(_from_buffer, path))
    return names


def _dtype(name: Any, *_: Any) -> Unfinished:
    if not isinstance(name, str) or not _NUMERIC.fullmatch(name):
        raise PickleError("an array of something other than plain numbers")

    def finish(state: Any) -> np.dtype[Any]:
        if not isinstance(state, tuple) or state[1] not in ("<", ">", "|"):
            raise PickleError("an array without a byte order")
        dtype: np.dtype[Any] = np.dtype(state[1] + name)
        return dtype

    return Unfinished(finish)


def _reconstruct(path: str, kind: Any, *_: Any) -> Unfinished:
    if kind is not _NDARRAY:
        raise TypeError

    def finish(state: Any) -> ArrayRef:
        _, shape, dtype, is_fortran, blob = state
        return _from_buffer(path, blob, dtype, shape, "F" if is_fortran else "C")

    return Unfinished(finish)


def _from_buffer(
    path: str, blob: Any, dtype: Any, shape: Any, order: Any, axes: Any = None
) -> ArrayRef:
    if not isinstance(blob, Blob) or not isinstance(dtype, np.dtype):
        raise TypeError
    shape = checked_sizes(shape)
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in range(len(shape))[:: 1 if order == "F" else -1]:
        strides[axis], step = step, step * shape[axis]
    if step != blob.size or order not in ("C", "F", "K"):
        raise PickleError(f"an array of shape {list(shape)} in {blob.size:,} bytes")
    # Recent NumPy keeps the memory order of any transposed array.
    axes = range(len(shape)) if axes is None else checked_sizes(axes)
    if sorted(axes) != list(range(len(shape))):
        raise ValueError
    shape, steps = tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
    return view_of(path, blob, dtype.str, shape, steps)


def _scalar(path: str, dtype: Any, blob: Any) -> Any:
    return peek(_from_buffer(path, blob, dtype, (), "C")).item()

"""A batch's fields <-> a `built` header and flat arrays of bytes."""

import importlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, cast, get_args

import numpy as np
from numpy.typing import NDArray

from feeder._errors import DaemonError, DataError
from feeder._wire import limits
from feeder._wire.codec import Frame
from feeder._wire.messages import Array, Built, DtypeName, Order, Ragged

Values = Mapping[str, NDArray[Any] | list[NDArray[Any]] | list[str]]
Bytes = NDArray[np.uint8]

_BYTE = np.dtype(np.uint8)

DTYPE_NAMES: tuple[DtypeName, ...] = get_args(DtypeName)


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # which teaches NumPy the name
    return np.dtype(name)


def encode_batch(
    ids: list[str],
    values: Values,
    repeated: NDArray[np.bool_],
    order: Order | None = None,
    allocate: Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]] = np.empty,
) -> tuple[Built, list[Bytes]]:
    """A header that lacks only `id` and `seconds`, and the frames to send after it."""
    fields: list[tuple[str, Array | None]] = []
    strings: dict[str, list[str]] = {}
    ragged: dict[str, Ragged] = {}
    frames = []
    for name, value in values.items():
        spec = None
        if not isinstance(value, list):
            spec = Array(_check(name, value.dtype, value.ndim), list(value.shape))
            frames.append(_as_bytes(value))
        elif not value or isinstance(value[0], str):
            strings[name] = cast(list[str], value)
        else:
            rows = [np.asarray(row) for row in value]
            ragged[name] = Ragged(_check_rows(name, rows), [list(row.shape) for row in rows])
            frame = allocate((sum(row.nbytes for row in rows),), _BYTE)
            frames.append(np.concatenate([_as_bytes(row) for row in rows], out=frame))
        fields.append((name, spec))
    built = Built(ids=ids, fields=fields, strings=strings, seconds={}, ragged=ragged, order=order)
    return built, [*frames, _as_bytes(repeated)]


def decode_arrays(built: Built, frames: Sequence[Frame]) -> list[NDArray[Any]]:
    """An array over each frame. Like the frame, it may be read-only or unaligned."""
    specs = []
    for name, spec in built.fields:
        if spec is not None:
            specs.append(spec)
        elif ragged := built.ragged.get(name):
            specs.append(Array(ragged.dtype, [sum(map(_count, ragged.shapes))]))
        elif name not in built.strings:
            raise DaemonError(f"Malformed reply: the field {name!r} has no values.")
    specs.append(Array("bool", [len(built.ids)]))
    if len(frames) != len(specs):
        raise DaemonError(f"Malformed reply: {len(frames)} frames for {len(specs)} arrays.")
    return list(map(_decode_array, specs, frames))


def assemble(built: Built, arrays: Sequence[Any]) -> tuple[dict[str, Any], Any]:
    """The fields and `repeated`, from what `decode_arrays` gave, or from tensors made of that."""
    rest = iter(arrays)
    fields: dict[str, Any] = {}
    for name, spec in built.fields:
        if spec is not None:
            fields[name] = next(rest)
        elif ragged := built.ragged.get(name):
            fields[name] = _split(next(rest), ragged.shapes)
        else:
            fields[name] = built.strings[name]
    return fields, next(rest)


@lru_cache(1024)  # NumPy works out a type's name anew each time, in Python
def _check(field: str, dtype: np.dtype[Any], axes: int) -> DtypeName:
    """The name of the type, if the wire can carry such an array."""
    if dtype.name not in DTYPE_NAMES:
        raise _unfit_types(field, [dtype.name])
    if not 1 <= axes <= limits.MAX_AXES:
        raise DataError(
            f"The field `{field}` holds an array of {axes} axes, which a batch cannot "
            f"carry. Give it from 1 to {limits.MAX_AXES}."
        )
    return dtype.name


def _check_rows(field: str, rows: Sequence[NDArray[Any]]) -> DtypeName:
    names = sorted({_check(field, row.dtype, row.ndim) for row in rows})
    if len(names) > 1:
        raise _unfit_types(field, names)
    return names[0]


def _unfit_types(field: str, names: Sequence[str]) -> DataError:
    return DataError(
        f"The field `{field}` holds {' and '.join(names)}, which a batch cannot carry. "
        f"Give all its rows one of: {', '.join(DTYPE_NAMES)}."
    )


@cache
def _little_endian(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative and np.little_endian else dtype.newbyteorder("<")


def _as_bytes(array: NDArray[Any]) -> Bytes:
    array = np.ascontiguousarray(array, _little_endian(array.dtype))
    return array.ravel().view(_BYTE)


def _count(shape: list[int]) -> int:
    # An axis of size 0 must not hide others that no array can have.
    if math.prod(filter(None, shape)) > limits.MAX_BATCH_BYTES:
        raise DaemonError(f"Malformed reply: no array has the shape {shape}.")
    return math.prod(shape)


def _decode_array(spec: Array, frame: Frame) -> NDArray[Any]:
    dtype = dtype_named(spec.dtype)
    if _count(spec.shape) * dtype.itemsize != len(frame):
        raise DaemonError(f"Malformed reply: {len(frame)} bytes for {spec.dtype} {spec.shape}.")
    array: NDArray[Any] = np.ndarray(spec.shape, _little_endian(dtype), frame)
    return array if np.little_endian else array.astype(dtype)


def _split(flat: Any, shapes: list[list[int]]) -> list[Any]:
    edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [flat[a:b].reshape(shape) for (a, b), shape in zip(edges, shapes, strict=True)]

"""Messages <-> frames. Whatever is wrong with incoming frames, the result is a `DaemonError`."""

import importlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, TypeVar, cast, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Bytes
from feeder._core.errors import DaemonError, DataError, FeederError, MismatchError, SettingsError
from feeder._wire import limits
from feeder._wire.messages import (
    PROTOCOL_VERSION,
    ArrayHeader,
    BatchReply,
    DtypeName,
    ErrorReply,
    Message,
    RaggedHeader,
    Reply,
    Request,
    RequestId,
    TupleOrder,
)

T = TypeVar("T")
Frame = bytes | memoryview

_ERRORS: dict[str, type[FeederError]] = {
    "settings": SettingsError,
    "data": DataError,
    "mismatch": MismatchError,
}


class _Envelope(msgspec.Struct):
    """The keys that every version of the protocol has."""

    version: int
    id: RequestId = 0


_ENVELOPES = msgspec.msgpack.Decoder(_Envelope)
_REQUESTS: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode_request(frames: Sequence[Frame]) -> Request:
    """The header of a request; the caller keeps the frames after it."""
    if not frames:
        raise DaemonError("Malformed request: it has no header.")
    check_request_size(frames)
    return _decode(_REQUESTS, frames[0], "request", "trainer")


def check_request_size(frames: Sequence[Frame]) -> None:
    for unit, count, limit in (
        ("frames", len(frames), limits.MAX_FRAMES),
        ("header bytes", len(frames[0]), limits.MAX_HEADER_BYTES),
        ("bytes", sum(map(len, frames)), limits.MAX_REQUEST_BYTES),
    ):
        if count > limit:
            raise DaemonError(
                f"The request is past the limit of {limit:,} {unit}. Send it in smaller parts."
            )


def decode_reply(header: Frame) -> Reply:
    if len(header) > limits.MAX_REPLY_HEADER_BYTES:
        raise DaemonError(f"Malformed reply: its header has {len(header):,} bytes.")
    return _decode(_REPLIES, header, "reply", "daemon")


def request_id(frames: Sequence[Frame]) -> int:
    """The id to refuse a bad request under; 0 where it has none."""
    try:
        return _ENVELOPES.decode(frames[0]).id
    except (IndexError, ValueError, msgspec.MsgspecError, RecursionError):
        return 0


def sendable(text: str) -> str:
    """File names that are not UTF-8 hold surrogates, which msgpack cannot carry."""
    return text.encode(errors="backslashreplace").decode()


def error_reply(id: int, error: FeederError) -> ErrorReply:
    kind = next((kind for kind, type_ in _ERRORS.items() if isinstance(error, type_)), "daemon")
    return ErrorReply(id=id, kind=kind, message=sendable(str(error)))


def error_of(reply: ErrorReply) -> FeederError:
    return _ERRORS.get(reply.kind, DaemonError)(reply.message)


def _decode(decoder: msgspec.msgpack.Decoder[T], header: Frame, what: str, sender: str) -> T:
    try:
        version = _ENVELOPES.decode(header).version
        if version != PROTOCOL_VERSION:
            raise DaemonError(
                f"The {sender} speaks protocol version {version}, and its peer version "
                f"{PROTOCOL_VERSION}. Install the same release of Feeder on both sides."
            )
        return decoder.decode(header)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise DaemonError(f"Malformed {what}: {str(error)[:300]}.") from None


# MERGED: A batch's fields <-> a `built` header and flat arrays of bytes.


Values = Mapping[str, NDArray[Any] | list[NDArray[Any]] | list[str]]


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
    order: TupleOrder | None = None,
    allocate: Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]] = np.empty,
) -> tuple[BatchReply, list[Bytes]]:
    """A header that lacks only `id` and `seconds`, and the frames to send after it."""
    fields: list[tuple[str, ArrayHeader | None]] = []
    strings: dict[str, list[str]] = {}
    ragged: dict[str, RaggedHeader] = {}
    frames = []
    for name, value in values.items():
        spec = None
        if not isinstance(value, list):
            spec = ArrayHeader(_check(name, value.dtype, value.ndim), list(value.shape))
            frames.append(_as_bytes(value))
        elif not value or isinstance(value[0], str):
            strings[name] = cast(list[str], value)
        else:
            rows = [np.asarray(row) for row in value]
            ragged[name] = RaggedHeader(_check_rows(name, rows), [list(row.shape) for row in rows])
            frame = allocate((sum(row.nbytes for row in rows),), _BYTE)
            frames.append(np.concatenate([_as_bytes(row) for row in rows], out=frame))
        fields.append((name, spec))
    built = BatchReply(
        ids=ids, fields=fields, strings=strings, seconds={}, ragged=ragged, order=order
    )
    return built, [*frames, _as_bytes(repeated)]


def decode_arrays(built: BatchReply, frames: Sequence[Frame]) -> list[NDArray[Any]]:
    """An array over each frame. Like the frame, it may be read-only or unaligned."""
    specs = []
    for name, spec in built.fields:
        if spec is not None:
            specs.append(spec)
        elif ragged := built.ragged.get(name):
            specs.append(ArrayHeader(ragged.dtype, [sum(map(_count, ragged.shapes))]))
        elif name not in built.strings:
            raise DaemonError(f"Malformed reply: the field {name!r} has no values.")
    specs.append(ArrayHeader("bool", [len(built.ids)]))
    if len(frames) != len(specs):
        raise DaemonError(f"Malformed reply: {len(frames)} frames for {len(specs)} arrays.")
    return list(map(_decode_array, specs, frames))


def assemble(built: BatchReply, arrays: Sequence[Any]) -> tuple[dict[str, Any], Any]:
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


def _decode_array(spec: ArrayHeader, frame: Frame) -> NDArray[Any]:
    dtype = dtype_named(spec.dtype)
    if _count(spec.shape) * dtype.itemsize != len(frame):
        raise DaemonError(f"Malformed reply: {len(frame)} bytes for {spec.dtype} {spec.shape}.")
    array: NDArray[Any] = np.ndarray(spec.shape, _little_endian(dtype), frame)
    return array if np.little_endian else array.astype(dtype)


def _split(flat: Any, shapes: list[list[int]]) -> list[Any]:
    edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [flat[a:b].reshape(shape) for (a, b), shape in zip(edges, shapes, strict=True)]

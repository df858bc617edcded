"""Encodes messages and batches as frames of bytes, and decodes them again.

A message is a msgpack header, followed by any number of raw frames. Whatever is wrong with incoming
frames, decoding raises `DaemonError`.
"""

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
_FieldValues = Mapping[str, NDArray[Any] | list[NDArray[Any]] | list[str] | int]

DTYPE_NAMES: tuple[DtypeName, ...] = get_args(DtypeName)
_BYTE = np.dtype(np.uint8)

# The exception for each `ErrorReply.kind`. Any other kind is a `DaemonError`.
_ERRORS: dict[str, type[FeederError]] = {
    "settings": SettingsError,
    "data": DataError,
    "mismatch": MismatchError,
}


class _Envelope(msgspec.Struct):
    """A message's protocol version and request id, which any protocol version can decode."""

    version: int
    id: RequestId = 0


_ENVELOPE_DECODER = msgspec.msgpack.Decoder(_Envelope)
_REQUEST_DECODER: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_REPLY_DECODER: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode_request(frames: Sequence[Frame]) -> Request:
    """Checks a request's size and decodes its header, which is the first frame."""
    if not frames:
        raise DaemonError("Malformed request: it has no header.")
    check_request_size(frames)
    return _decode(_REQUEST_DECODER, frames[0], "request", "trainer")


def check_request_size(frames: Sequence[Frame]) -> None:
    for unit, count, limit in (
        ("frames", len(frames), limits.MAX_FRAMES),
        ("header bytes", len(frames[0]), limits.MAX_HEADER_BYTES),
        ("bytes", sum(map(len, frames)), limits.MAX_REQUEST_BYTES),
    ):
        if count > limit:
            raise DaemonError(
                f"The request exceeds the limit of {limit:,} {unit}. Send it in smaller parts."
            )


def decode_reply(header: Frame) -> Reply:
    if len(header) > limits.MAX_REPLY_HEADER_BYTES:
        raise DaemonError(f"Malformed reply: its header has {len(header):,} bytes.")
    return _decode(_REPLY_DECODER, header, "reply", "daemon")


def request_id(frames: Sequence[Frame]) -> int:
    """Returns the id for the error reply to a malformed request, or 0 if it cannot be read."""
    try:
        return _ENVELOPE_DECODER.decode(frames[0]).id
    except (IndexError, ValueError, msgspec.MsgspecError, RecursionError):
        return 0


def escape_surrogates(text: str) -> str:
    """Escapes the surrogates in file names that are not UTF-8, which msgpack cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def error_reply(id: int, error: FeederError) -> ErrorReply:
    kind = next((kind for kind, type_ in _ERRORS.items() if isinstance(error, type_)), "daemon")
    return ErrorReply(id=id, kind=kind, message=escape_surrogates(str(error)))


def error_from_reply(reply: ErrorReply) -> FeederError:
    return _ERRORS.get(reply.kind, DaemonError)(reply.message)


def _decode(decoder: msgspec.msgpack.Decoder[T], header: Frame, what: str, sender: str) -> T:
    try:
        version = _ENVELOPE_DECODER.decode(header).version
        if version != PROTOCOL_VERSION:
            raise DaemonError(
                f"The {sender} speaks protocol version {version}, but the other side speaks "
                f"version {PROTOCOL_VERSION}. Install the same release of Feeder on both sides."
            )
        return decoder.decode(header)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise DaemonError(f"Malformed {what}: {str(error)[:300]}.") from None


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # importing it registers the type with NumPy
    return np.dtype(name)


def encode_batch(
    ids: list[str],
    values: _FieldValues,
    repeated: NDArray[np.bool_],
    order: TupleOrder | None = None,
    allocate: Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]] = np.empty,
) -> tuple[BatchReply, list[NDArray[Any]]]:
    """Returns a batch's header, still without `id` and `seconds`, and an array for each frame."""
    fields: list[tuple[str, ArrayHeader | None]] = []
    strings: dict[str, list[str]] = {}
    ragged: dict[str, RaggedHeader] = {}
    numbers: dict[str, int] = {}
    arrays = []
    for name, value in values.items():
        if isinstance(value, int):
            numbers[name] = value
            continue
        array_header = None
        if not isinstance(value, list):
            array_header = ArrayHeader(
                _check_array(name, value.dtype, value.ndim), list(value.shape)
            )
            arrays.append(value)
        elif not value or isinstance(value[0], str):
            strings[name] = cast(list[str], value)
        else:
            rows = [np.asarray(row) for row in value]
            ragged[name] = RaggedHeader(_check_rows(name, rows), [list(row.shape) for row in rows])
            frame = allocate((sum(row.nbytes for row in rows),), _BYTE)
            arrays.append(np.concatenate([as_frame(row) for row in rows], out=frame))
        fields.append((name, array_header))
    reply = BatchReply(
        ids=ids,
        fields=fields,
        strings=strings,
        seconds={},
        ragged=ragged,
        order=order,
        numbers=numbers,
    )
    return reply, [*arrays, repeated]


def decode_arrays(reply: BatchReply, frames: Sequence[Frame]) -> list[NDArray[Any]]:
    """Returns an array that views each frame. Like the frame, it may be read-only or unaligned."""
    layouts = []  # the dtype and shape of each frame
    for name, array_header in reply.fields:
        if array_header is not None:
            layouts.append((array_header.dtype, array_header.shape))
        elif ragged := reply.ragged.get(name):
            layouts.append((ragged.dtype, [sum(map(_element_count, ragged.shapes))]))
        elif name not in reply.strings:
            raise DaemonError(f"Malformed reply: the field {name!r} has no values.")
    layouts.append(("bool", [len(reply.ids)]))
    if len(frames) != len(layouts):
        raise DaemonError(f"Malformed reply: {len(frames)} frames for {len(layouts)} arrays.")
    arrays: list[NDArray[Any]] = []
    for (dtype_name, shape), frame in zip(layouts, frames, strict=True):
        dtype = dtype_named(dtype_name)
        if (math.prod(shape) or _element_count(shape)) * dtype.itemsize != len(frame):
            raise DaemonError(f"Malformed reply: {len(frame)} bytes for {dtype_name} {shape}.")
        arrays.append(np.ndarray(shape, dtype, frame))
    return arrays if np.little_endian else [array.byteswap() for array in arrays]


def assemble_fields(reply: BatchReply, arrays: Sequence[Any]) -> tuple[dict[str, Any], Any]:
    """Returns a batch's fields and `repeated`, from the arrays of `decode_arrays` or tensors."""
    rest = iter(arrays)
    fields: dict[str, Any] = {}
    for name, array_header in reply.fields:
        if array_header is not None:
            fields[name] = next(rest)
        elif ragged := reply.ragged.get(name):
            fields[name] = _split_rows(next(rest), ragged.shapes)
        else:
            fields[name] = reply.strings[name]
    return fields | reply.numbers, next(rest)


@lru_cache(1024)  # NumPy computes a dtype's name in Python each time
def _check_array(field: str, dtype: np.dtype[Any], axes: int) -> DtypeName:
    """Returns the name of the dtype, or raises if the protocol cannot carry such an array."""
    if dtype.name not in DTYPE_NAMES:
        raise _dtype_error(field, [dtype.name])
    if not 1 <= axes <= limits.MAX_AXES:
        raise DataError(
            f"The field `{field}` holds an array of {axes} axes, which a batch cannot carry. It "
            f"must have from 1 to {limits.MAX_AXES} axes."
        )
    return dtype.name


def _check_rows(field: str, rows: Sequence[NDArray[Any]]) -> DtypeName:
    names = sorted({_check_array(field, row.dtype, row.ndim) for row in rows})
    if len(names) > 1:
        raise _dtype_error(field, names)
    return names[0]


def _dtype_error(field: str, names: Sequence[str]) -> DataError:
    return DataError(
        f"The field `{field}` holds {' and '.join(names)}, which a batch cannot carry. All its "
        f"rows must have the same type, one of: {', '.join(DTYPE_NAMES)}."
    )


@cache
def little_endian(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative and np.little_endian else dtype.newbyteorder("<")


def as_frame(array: NDArray[Any]) -> Bytes:
    """Returns an array's bytes as they are sent: in C order, and little-endian."""
    array = np.ascontiguousarray(array, little_endian(array.dtype))
    return array.ravel().view(_BYTE)


def _element_count(shape: list[int]) -> int:
    # Ignore axes of size 0 here, or they would hide other axes that are impossibly large.
    if math.prod(filter(None, shape)) > limits.MAX_BATCH_BYTES:
        raise DaemonError(f"Malformed reply: no array has the shape {shape}.")
    return math.prod(shape)


def _split_rows(flat: Any, shapes: list[list[int]]) -> list[Any]:
    edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [flat[a:b].reshape(shape) for (a, b), shape in zip(edges, shapes, strict=True)]

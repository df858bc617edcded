"""Messages <-> frames. Whatever is wrong with incoming frames, the result is a `DaemonError`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from feeder._errors import DaemonError, DataError, FeederError, MismatchError, SettingsError
from feeder._wire import limits
from feeder._wire.messages import (
    PROTOCOL_VERSION,
    Array,
    Built,
    Message,
    Refusal,
    Reply,
    Request,
    RequestId,
)

T = TypeVar("T")
Frame = bytes | memoryview
Values = Mapping[str, NDArray[Any] | list[str]]

_ERRORS: dict[str, type[FeederError]] = {
    "settings": SettingsError,
    "data": DataError,
    "mismatch": MismatchError,
}
_DTYPE_NAMES: dict[np.dtype[Any], Any] = {np.dtype(n): n for n in ("bool", "int64", "float32")}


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


def refusal(id: int, error: FeederError) -> Refusal:
    kind = next((kind for kind, type_ in _ERRORS.items() if isinstance(error, type_)), "daemon")
    return Refusal(id=id, kind=kind, message=sendable(str(error)))


def error_of(refusal: Refusal) -> FeederError:
    return _ERRORS.get(refusal.kind, DaemonError)(refusal.message)


def encode_batch(
    id: int, ids: list[str], values: Values, repeated: NDArray[np.bool_], seconds: dict[str, float]
) -> tuple[bytes, list[NDArray[Any]]]:
    """A header, and the arrays to send after it, which are C-contiguous and little-endian."""
    strings = {name: value for name, value in values.items() if isinstance(value, list)}
    arrays = {name: value for name, value in values.items() if not isinstance(value, list)}
    specs = {name: Array(_DTYPE_NAMES[a.dtype], list(a.shape)) for name, a in arrays.items()}
    fields = [(name, specs.get(name)) for name in values]
    header = encode(Built(id=id, ids=ids, fields=fields, strings=strings, seconds=seconds))
    frames = [np.ascontiguousarray(a, a.dtype.newbyteorder("<")) for a in arrays.values()]
    return header, [*frames, repeated]


def decode_batch(built: Built, frames: Sequence[Frame]) -> tuple[Values, NDArray[np.bool_]]:
    """The fields and `repeated`, as aligned and writable arrays, over `frames` where they allow."""
    specs = [spec for _, spec in built.fields if spec is not None]
    specs.append(Array("bool", [len(built.ids)]))
    if len(frames) != len(specs):
        raise DaemonError(f"Malformed reply: {len(frames)} frames for {len(specs)} arrays.")
    arrays = map(_decode_array, specs, frames)
    values: dict[str, NDArray[Any] | list[str]] = {}
    for name, spec in built.fields:
        if spec is None and name not in built.strings:
            raise DaemonError(f"Malformed reply: the field {name!r} has no values.")
        values[name] = built.strings[name] if spec is None else next(arrays)
    return values, next(arrays)


def _decode_array(spec: Array, frame: Frame) -> NDArray[Any]:
    dtype = np.dtype(spec.dtype)
    plausible = math.prod(max(size, 1) for size in spec.shape) <= limits.MAX_BATCH_BYTES
    if not plausible or math.prod(spec.shape) * dtype.itemsize != len(frame):
        raise DaemonError(f"Malformed reply: {len(frame)} bytes for {spec.dtype} {spec.shape}.")
    array = np.frombuffer(frame, dtype.newbyteorder("<")).reshape(spec.shape)
    return array.astype(dtype, copy=not (array.flags.aligned and array.flags.writeable))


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

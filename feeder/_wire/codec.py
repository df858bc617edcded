"""Messages <-> frames. Whatever is wrong with incoming frames, the result is a `DaemonError`."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec

from feeder._errors import DaemonError, DataError, FeederError, MismatchError, SettingsError
from feeder._wire import limits
from feeder._wire.messages import (
    PROTOCOL_VERSION,
    Message,
    Refusal,
    Reply,
    Request,
    RequestId,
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


def refusal(id: int, error: FeederError) -> Refusal:
    kind = next((kind for kind, type_ in _ERRORS.items() if isinstance(error, type_)), "daemon")
    return Refusal(id=id, kind=kind, message=sendable(str(error)))


def error_of(refusal: Refusal) -> FeederError:
    return _ERRORS.get(refusal.kind, DaemonError)(refusal.message)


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

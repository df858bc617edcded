"""Decodes the protobuf message `tf.train.Example`: named lists of bytes, floats or integers."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

_VARINT, _EIGHT_BYTES, _SIZED, _FOUR_BYTES = 0, 1, 2, 5
_FIXED_SIZES = {_EIGHT_BYTES: 8, _FOUR_BYTES: 4}
_MAX_VARINT_BYTES = 10


@dataclass
class Feature:
    """At most one of the lists has values."""

    strings: list[slice] = field(default_factory=list)
    """Where each lies in the payload, so that it can be read from the file later."""
    floats: list[float] = field(default_factory=list)
    integers: list[int] = field(default_factory=list)


class Malformed(Exception):
    """Why a payload is no Example."""


def parse_example(payload: bytes) -> dict[str, Feature]:
    """As protobuf has it: repeated messages merge, and the last of a repeated key wins."""
    features = {}
    for _, entries in _messages(payload, slice(0, len(payload)), 1):
        for _, entry in _messages(payload, entries, 1):
            key = b""
            lists: list[tuple[int, slice]] = []
            for number, part in _messages(payload, entry, 1, 2):
                if number == 1:
                    key = payload[part]
                else:
                    lists += _messages(payload, part, 1, 2, 3)
            try:
                features[key.decode()] = _feature(payload, lists)
            except UnicodeDecodeError:
                raise Malformed(f"the key at byte {entry.start:,} is not UTF-8") from None
    return features


def _feature(payload: bytes, lists: list[tuple[int, slice]]) -> Feature:
    feature, latest = Feature(), 0
    for kind, values in lists:
        if kind != latest:  # a list of another kind replaces what came before
            feature, latest = Feature(), kind
        for number, wire_type, run in _fields(payload, values):
            if (kind, number, wire_type) == (1, 1, _SIZED):
                feature.strings.append(run)
            elif (kind, number) == (2, 1) and wire_type in (_SIZED, _FOUR_BYTES):
                feature.floats += _floats(payload, run)
            elif (kind, number) == (3, 1) and wire_type in (_SIZED, _VARINT):
                feature.integers += _integers(payload, run)
    return feature


def _floats(payload: bytes, run: slice) -> tuple[float, ...]:
    count, rest = divmod(run.stop - run.start, 4)
    if rest:
        raise Malformed(f"the floats at byte {run.start:,} end inside a value")
    return struct.unpack_from(f"<{count}f", payload, run.start)


def _integers(payload: bytes, run: slice) -> Iterator[int]:
    at = run.start
    while at < run.stop:
        value, at = _varint(payload, at, run.stop)
        yield value - (1 << 64) if value >> 63 else value


def _messages(payload: bytes, message: slice, *numbers: int) -> Iterator[tuple[int, slice]]:
    """The fields that have a length and one of `numbers`. Unknown ones are passed over."""
    for number, wire_type, content in _fields(payload, message):
        if number in numbers and wire_type == _SIZED:
            yield number, content


def _fields(payload: bytes, message: slice) -> Iterator[tuple[int, int, slice]]:
    """The number, wire type and content of each field."""
    at, stop = message.start, message.stop
    while at < stop:
        tag, start = _varint(payload, at, stop)
        number, wire_type = divmod(tag, 8)
        if not number or wire_type not in (_VARINT, _SIZED, *_FIXED_SIZES):
            raise Malformed(f"byte {at:,} begins no field")
        if wire_type == _VARINT:
            _, end = _varint(payload, start, stop)
        elif wire_type == _SIZED:
            length, start = _varint(payload, start, stop)
            end = start + length
        else:
            end = start + _FIXED_SIZES[wire_type]
        if end > stop:
            raise Malformed(f"the field at byte {at:,} is longer than its message")
        yield number, wire_type, slice(start, end)
        at = end


def _varint(payload: bytes, at: int, stop: int) -> tuple[int, int]:
    """The value, and where it ends."""
    value = 0
    for count, byte in enumerate(payload[at : min(stop, at + _MAX_VARINT_BYTES)]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value & 0xFFFF_FFFF_FFFF_FFFF, at + count + 1
    raise Malformed(f"the number at byte {at:,} has no end")

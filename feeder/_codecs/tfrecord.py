"""Reads TFRecord files without TensorFlow.

A record is a length, its checksum, a payload and its checksum. The file as a whole may be
compressed. Each payload is the protobuf message `tf.train.Example`, which holds named lists of
byte strings, floats or integers.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

import google_crc32c

MAX_PAYLOAD_BYTES = (1 << 31) - 1  # protobuf's own limit

_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
_BLOCK_BYTES = 1 << 20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

# Protobuf's wire types
_VARINT, _EIGHT_BYTES, _LENGTH_DELIMITED, _FOUR_BYTES = 0, 1, 2, 5
_FIXED_SIZES = {_EIGHT_BYTES: 8, _FOUR_BYTES: 4}
_MAX_VARINT_BYTES = 10


class Record(NamedTuple):
    """One record of a TFRecord file whose checksums are correct."""

    number: int
    """Its position among the records, from 0."""
    offset: int
    """The byte offset of its header."""
    payload: bytes
    checksum: int

    @property
    def payload_offset(self) -> int:
        return self.offset + _HEADER.size


class DamagedRecord(NamedTuple):
    """A record of a TFRecord file that cannot be used, and the reason."""

    number: int
    offset: int
    cause: str


class DecompressionError(Exception):
    """A compressed TFRecord file is damaged or truncated."""


def read_records(file: BinaryIO) -> Iterator[Record | DamagedRecord]:
    """Yield the records of an uncompressed file.

    A damaged payload loses only its own record. Any other damage also loses all later records.
    """
    size = file.seek(0, os.SEEK_END)
    offset = file.seek(0)
    number = 0
    while offset < size:
        header = file.read(_HEADER.size)
        if cause := _header_error(header, size - offset):
            yield DamagedRecord(number, offset, cause)
            return
        payload = file.read(_HEADER.unpack(header)[0])
        checksum = int.from_bytes(file.read(_FOOTER_BYTES), "little")
        if checksum == _checksum(payload):
            yield Record(number, offset, payload, checksum)
        else:
            yield DamagedRecord(number, offset, "damaged: the payload fails its checksum")
        offset += _HEADER.size + len(payload) + _FOOTER_BYTES
        number += 1


def is_compressed(file: BinaryIO) -> bool:
    """Whether the file is a gzip or zlib stream."""
    file.seek(0)
    head = file.read(_HEADER.size)
    # A record's length can begin like such a stream, so a correct record header is checked first.
    if len(head) < 2 or _is_header(head):
        return False
    is_zlib = head[0] & 0x8F == zlib.DEFLATED and int.from_bytes(head[:2], "big") % 31 == 0
    return is_zlib or head.startswith(b"\x1f\x8b")


def unpack(file: BinaryIO) -> Iterator[bytes]:
    """Decompress a file, in pieces of bounded size. Raises `DecompressionError`."""
    file.seek(0)
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    while data := file.read(_BLOCK_BYTES):
        while data:
            if stream.eof:  # several compressed files were concatenated
                stream = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                yield stream.decompress(data, _BLOCK_BYTES)
            except zlib.error as error:
                raise DecompressionError(
                    f"damaged compressed data between bytes {file.tell() - len(data):,} and "
                    f"{file.tell():,} ({error})"
                ) from None
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
    yield stream.flush()
    if not stream.eof:
        raise DecompressionError(
            f"truncated: the compressed data breaks off at byte {file.tell():,}"
        )


def _header_error(header: bytes, remaining: int) -> str | None:
    if len(header) < _HEADER.size:
        return "truncated: the file ends inside the header"
    if not _is_header(header):
        return "damaged: the length fails its checksum, so the rest of the file is lost"
    length = _HEADER.unpack(header)[0]
    if (missing := _HEADER.size + length + _FOOTER_BYTES - remaining) > 0:
        return f"truncated: the file ends {missing:,} bytes before the record does"
    if length > MAX_PAYLOAD_BYTES:
        return f"a payload of {length:,} bytes is too large, so the rest of the file is not read"
    return None


def _is_header(head: bytes) -> bool:
    return len(head) == _HEADER.size and _HEADER.unpack(head)[1] == _checksum(head[:8])


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@dataclass
class ExampleFeature:
    """The values of one key in a `tf.train.Example`. At most one of the lists is not empty."""

    strings: list[slice] = field(default_factory=list)
    """The position of each string in the payload, so that it can be read from the file later."""
    floats: list[float] = field(default_factory=list)
    integers: list[int] = field(default_factory=list)


class MalformedExampleError(Exception):
    """A record's payload is not a valid `tf.train.Example`."""


def parse_example(payload: bytes) -> dict[str, ExampleFeature]:
    """Parse a `tf.train.Example`. As in protobuf, repeated messages merge and the last key wins."""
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
                raise MalformedExampleError(
                    f"the key at byte {entry.start:,} is not UTF-8"
                ) from None
    return features


def _feature(payload: bytes, lists: list[tuple[int, slice]]) -> ExampleFeature:
    feature, latest = ExampleFeature(), 0
    for kind, values in lists:
        if kind != latest:  # a list of another kind replaces what came before
            feature, latest = ExampleFeature(), kind
        for number, wire_type, content in _fields(payload, values):
            if (kind, number, wire_type) == (1, 1, _LENGTH_DELIMITED):
                feature.strings.append(content)
            elif (kind, number) == (2, 1) and wire_type in (_LENGTH_DELIMITED, _FOUR_BYTES):
                feature.floats += _floats(payload, content)
            elif (kind, number) == (3, 1) and wire_type in (_LENGTH_DELIMITED, _VARINT):
                feature.integers += _integers(payload, content)
    return feature


def _floats(payload: bytes, content: slice) -> tuple[float, ...]:
    count, rest = divmod(content.stop - content.start, 4)
    if rest:
        raise MalformedExampleError(f"the floats at byte {content.start:,} end inside a value")
    return struct.unpack_from(f"<{count}f", payload, content.start)


def _integers(payload: bytes, content: slice) -> Iterator[int]:
    at = content.start
    while at < content.stop:
        value, at = _varint(payload, at, content.stop)
        yield value - (1 << 64) if value >> 63 else value


def _messages(payload: bytes, message: slice, *numbers: int) -> Iterator[tuple[int, slice]]:
    """Yield the length-delimited fields that have one of `numbers`, and skip all others."""
    for number, wire_type, content in _fields(payload, message):
        if number in numbers and wire_type == _LENGTH_DELIMITED:
            yield number, content


def _fields(payload: bytes, message: slice) -> Iterator[tuple[int, int, slice]]:
    """Yield the number, the wire type and the content of each field."""
    at, stop = message.start, message.stop
    while at < stop:
        tag, start = _varint(payload, at, stop)
        number, wire_type = divmod(tag, 8)
        if not number or wire_type not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_SIZES):
            raise MalformedExampleError(f"byte {at:,} begins no field")
        if wire_type == _VARINT:
            _, end = _varint(payload, start, stop)
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _varint(payload, start, stop)
            end = start + length
        else:
            end = start + _FIXED_SIZES[wire_type]
        if end > stop:
            raise MalformedExampleError(f"the field at byte {at:,} is longer than its message")
        yield number, wire_type, slice(start, end)
        at = end


def _varint(payload: bytes, at: int, stop: int) -> tuple[int, int]:
    """Decode a variable-length integer. Also returns the offset after it."""
    value = 0
    for count, byte in enumerate(payload[at : min(stop, at + _MAX_VARINT_BYTES)]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value & 0xFFFF_FFFF_FFFF_FFFF, at + count + 1
    raise MalformedExampleError(f"the number at byte {at:,} has no end")

"""TFRecord framing: length, checksum, payload, checksum; the file as a whole may be compressed."""

import os
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from feeder._corpus.stored.crc32c import crc32c

MAX_PAYLOAD_BYTES = (1 << 31) - 1  # protobuf's own limit

_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
_BLOCK_BYTES = 1 << 20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Record(NamedTuple):
    number: int
    """From 0."""
    offset: int
    """Of its header."""
    payload: bytes
    checksum: int

    @property
    def payload_offset(self) -> int:
        return self.offset + _HEADER.size


class Damage(NamedTuple):
    number: int
    offset: int
    cause: str


class BrokenStream(Exception):
    """Why a compressed file cannot be unpacked to its end."""


def read_records(file: BinaryIO) -> Iterator[Record | Damage]:
    """The records of a plain file. A damaged payload costs one; other damage, all that follow."""
    size = file.seek(0, os.SEEK_END)
    offset = file.seek(0)
    number = 0
    while offset < size:
        header = file.read(_HEADER.size)
        if fault := _header_fault(header, size - offset):
            yield Damage(number, offset, fault)
            return
        payload = file.read(_HEADER.unpack(header)[0])
        checksum = int.from_bytes(file.read(_FOOTER_BYTES), "little")
        if checksum == _checksum(payload):
            yield Record(number, offset, payload, checksum)
        else:
            yield Damage(number, offset, "damaged: the payload fails its checksum")
        offset += _HEADER.size + len(payload) + _FOOTER_BYTES
        number += 1


def is_compressed(file: BinaryIO) -> bool:
    """A record's length can begin like a gzip or zlib stream, so its checksum decides first."""
    file.seek(0)
    head = file.read(_HEADER.size)
    if len(head) < 2 or _is_header(head):
        return False
    is_zlib = head[0] & 0x8F == zlib.DEFLATED and int.from_bytes(head[:2], "big") % 31 == 0
    return is_zlib or head.startswith(b"\x1f\x8b")


def unpack(file: BinaryIO) -> Iterator[bytes]:
    """The plain bytes of a compressed file, in pieces of bounded size. Raises `BrokenStream`."""
    file.seek(0)
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    while data := file.read(_BLOCK_BYTES):
        while data:
            if stream.eof:  # files that were joined
                stream = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                yield stream.decompress(data, _BLOCK_BYTES)
            except zlib.error as error:
                raise BrokenStream(
                    f"damaged compressed data between bytes {file.tell() - len(data):,} and "
                    f"{file.tell():,} ({error})"
                ) from None
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
    yield stream.flush()
    if not stream.eof:
        raise BrokenStream(f"truncated: the compressed data breaks off at byte {file.tell():,}")


def _header_fault(header: bytes, remaining: int) -> str | None:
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
    crc = crc32c(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF

"""The headers of WAV files: RIFF, big-endian RIFX and RF64."""

import re
import struct

from feeder._codecs import pcm
from feeder._codecs.audio_info import AudioHeader
from feeder._io.source import BadDataError, Extent

_INTEGER, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_MAX_CHUNKS = 1000
_MAX_STRAY_BYTES = 4096
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_TRAILER = re.compile(rb"\0?(?:[A-Za-z_][\w ]{3}|ID3|TAG)|\0{64}")


def parse(extent: Extent, start: int) -> AudioHeader | None:
    """The plain samples of the WAV file at `start`, or None if it needs a decoder."""
    order = ">" if extent.read(start, 4) == b"RIFX" else "<"
    description = b""
    long_size = None
    at = start + 12
    for _ in range(_MAX_CHUNKS):
        chunk = extent.read(at, 8)
        if len(chunk) < 8:
            raise BadDataError("truncated before its samples begin")
        name, size = struct.unpack(order + "4sI", chunk)
        at += 8
        if name == b"data":
            size = _data_bytes(extent, at, size if long_size is None else long_size, order)
            return _describe(description, order, at, size)
        if name == b"fmt ":
            description = extent.read(at, min(size, 40))
        elif name == b"ds64":
            long_size = int.from_bytes(extent.read(at + 8, 8), "little")
        at += size
        # A chunk of odd size is padded, though some writers forget.
        if size % 2 and not _CHUNK_NAME.match(extent.read(at, 4)):
            at += 1
    raise BadDataError("damaged WAV header: no samples found")


def _data_bytes(extent: Extent, at: int, stated: int, order: str) -> int:
    available = extent.length - at
    # A program that writes to a pipe leaves the size at 0, or near the largest it can state.
    if stated == 0:
        following = extent.read(at, 8).ljust(8, b"\0")
        name, size = struct.unpack(order + "4sI", following)
        return 0 if _CHUNK_NAME.match(name) and size <= available else available
    if stated > available:
        if min(abs(stated - 2**31), abs(stated - 2**32)) <= 2**16:
            return available
        raise BadDataError(f"truncated: it holds {available:,} of {stated:,} bytes of samples")
    if available - stated > _MAX_STRAY_BYTES and not _TRAILER.match(extent.read(at + stated, 64)):
        raise BadDataError(
            f"damaged WAV header: it states {stated:,} bytes of samples, but {available:,} follow"
        )
    return stated


def _describe(description: bytes, order: str, at: int, size: int) -> AudioHeader | None:
    if len(description) < 16:
        raise BadDataError("damaged WAV header: no sample format")
    tag, channels, sample_rate, _, block, bits = struct.unpack_from(order + "HHIIHH", description)
    if tag == _EXTENSIBLE and len(description) >= 28:
        (tag,) = struct.unpack_from(order + "I", description, 24)
    if tag not in (_INTEGER, _FLOAT):
        return None
    width = (bits + 7) // 8
    if channels == 0 or block != width * channels:
        raise BadDataError(
            f"damaged WAV header: {channels} channels of {bits} bits in frames of {block} bytes"
        )
    kind = "f" if tag == _FLOAT else "u" if width == 1 else "i"
    codec = f"{order}{kind}{width}".encode()
    if codec not in pcm.CODECS:
        raise BadDataError(f"unsupported sample format ({bits} bits); convert it to 16 or 24 bits")
    return AudioHeader(codec, sample_rate, channels, size // block, at)

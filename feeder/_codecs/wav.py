"""The codec for uncompressed WAV files: RIFF, big-endian RIFX and RF64.

This module parses the header, and pcm.py reads the samples.
"""

import re
import struct

from feeder._codecs import containers
from feeder._codecs.audio_info import SAMPLE_BYTES, AudioHeader, AudioInfo
from feeder._codecs.containers import Container
from feeder._io.source import BadDataError, ByteSource, file_changed_error

_INTEGER, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE  # format tags
_MAX_CHUNKS = 1000
_MAX_STRAY_BYTES = 4096
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_TRAILER = re.compile(rb"\0?(?:[A-Za-z_][\w ]{3}|ID3|TAG)|\0{64}")


def probe(source: ByteSource, container: Container) -> AudioHeader | None:
    """Parse the header, or return None if the samples are compressed."""
    return _parse_format(*_find_samples(source, container.start))


def stated_end(source: ByteSource, start: int) -> int:
    """Return where the file's chunks end, as far as it can be told."""
    head = source.read(start, 8)
    end = start + 8 + int.from_bytes(head[4:], "big" if head.startswith(b"RIFX") else "little")
    if 0 <= source.size - end <= containers.ID3V1_BYTES:
        return end
    # That size is often wrong, and RF64 leaves it out.
    at, size = _find_samples(source, start)[2:]
    return max(at + size, end * (end < source.size))


def _find_samples(source: ByteSource, start: int) -> tuple[bytes, str, int, int]:
    """Return the format chunk, the byte order, and the offset and the size of the samples."""
    order = ">" if source.read(start, 4) == b"RIFX" else "<"
    format_chunk = b""
    rf64_size = None
    at = start + 12
    for _ in range(_MAX_CHUNKS):
        chunk = source.read(at, 8)
        if len(chunk) < 8:
            raise BadDataError("truncated before its samples begin")
        name, size = struct.unpack(order + "4sI", chunk)
        at += 8
        if name == b"data":
            size = _data_bytes(source, at, size if rf64_size is None else rf64_size, order)
            return format_chunk, order, at, size
        if name == b"fmt ":
            format_chunk = source.read(at, min(size, 40))
        elif name == b"ds64":
            rf64_size = int.from_bytes(source.read(at + 8, 8), "little")
        at += size
        # A chunk of odd size is padded, though some writers forget.
        if size % 2 and not _CHUNK_NAME.match(source.read(at, 4)):
            at += 1
    raise BadDataError("damaged WAV header: no samples found")


def check_same_header(source: ByteSource, info: AudioInfo) -> None:
    """Check a file with a new time. It is still good if it was only touched or copied."""
    container = containers.identify(source)
    header = probe(source, container) if container.name == "wav" else None
    if not header or header != info[: len(header)]:
        raise file_changed_error("another header")


def _data_bytes(source: ByteSource, at: int, stated: int, order: str) -> int:
    """The real size of the data chunk, whose header says `stated`."""
    available = source.size - at
    # A program that writes to a pipe leaves the size at 0, or near the largest it can state.
    if stated == 0:
        following = source.read(at, 8).ljust(8, b"\0")
        name, size = struct.unpack(order + "4sI", following)
        return 0 if _CHUNK_NAME.match(name) and size <= available else available
    if stated > available:
        if min(abs(stated - 2**31), abs(stated - 2**32)) <= 2**16:
            return available
        raise BadDataError(f"truncated: it holds {available:,} of {stated:,} bytes of samples")
    if available - stated > _MAX_STRAY_BYTES and not _TRAILER.match(source.read(at + stated, 64)):
        raise BadDataError(
            f"damaged WAV header: it states {stated:,} bytes of samples, but {available:,} follow"
        )
    return stated


def _parse_format(format_chunk: bytes, order: str, at: int, size: int) -> AudioHeader | None:
    if len(format_chunk) < 16:
        raise BadDataError("damaged WAV header: no sample format")
    tag, channels, sample_rate, _, block, bits = struct.unpack_from(order + "HHIIHH", format_chunk)
    if tag == _EXTENSIBLE and len(format_chunk) >= 28:
        (tag,) = struct.unpack_from(order + "I", format_chunk, 24)
    if tag not in (_INTEGER, _FLOAT):
        return None
    width = (bits + 7) // 8
    if channels == 0 or block != width * channels:
        raise BadDataError(
            f"damaged WAV header: {channels} channels of {bits} bits in frames of {block} bytes"
        )
    kind = "f" if tag == _FLOAT else "u" if width == 1 else "i"
    codec = f"{order}{kind}{width}".encode()
    if codec not in SAMPLE_BYTES:
        raise BadDataError(f"unsupported sample format ({bits} bits); convert it to 16 or 24 bits")
    return AudioHeader(codec, sample_rate, channels, size // block, at)

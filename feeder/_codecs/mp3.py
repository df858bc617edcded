"""The length header of MP3 files.

libsndfile believes it. Where there is none it guesses the length from the first frame, and
silently drops whatever lies beyond its guess.
"""

from feeder._io.source import BadDataError, Extent

_MPEG1 = 3
_RATE_DIVISORS = {_MPEG1: 1, 2: 2, 0: 4}
_RATES = (44100, 48000, 32000)
_SMALLEST_FRAME = 24
_HAS_FRAMES, _HAS_BYTES = 1, 2


def is_frame(head: bytes) -> bool:
    """Whether `head` begins a frame of MPEG audio, layer III."""
    return (
        len(head) >= 4
        and head[0] == 0xFF
        and head[1] & 0xE6 == 0xE2
        and _version(head) in _RATE_DIVISORS
        and head[2] >> 4 != 15
        and head[2] >> 2 & 3 != 3
    )


def states_length(extent: Extent, start: int) -> bool:
    """Whether the first frame is a length header. Raises if the file falls short of it."""
    frame = extent.read(start, 64).ljust(64, b"\0")
    tag = frame[_tag_offset(frame) :]
    if tag[:4] not in (b"Xing", b"Info") or not tag[7] & _HAS_FRAMES or not any(tag[8:12]):
        return False
    stated = int.from_bytes(tag[12:16], "big") if tag[7] & _HAS_BYTES else 0
    if stated > extent.length:
        raise BadDataError(f"truncated: it holds {extent.length:,} of {stated:,} bytes")
    # Joined files keep the header of the first part.
    return extent.length - start <= stated * 1.01 + 4096


def with_length_header(extent: Extent, start: int) -> bytes:
    """The frames from `start`, behind a header that promises more than they can hold."""
    frames = extent.read(start, extent.length)
    sample_rate = _RATES[frames[2] >> 2 & 3] // _RATE_DIVISORS[_version(frames)]
    # The same kind of frame without checksum or padding, at the ninth bit rate.
    header = bytes([0xFF, frames[1] | 1, 0x90 | frames[2] & 0x0C, frames[3]])
    size = (144 * 128_000 if _version(frames) == _MPEG1 else 72 * 80_000) // sample_rate
    count = len(frames) // _SMALLEST_FRAME + 1
    tag = b"Xing" + _HAS_FRAMES.to_bytes(4, "big") + count.to_bytes(4, "big")
    return (header.ljust(_tag_offset(header), b"\0") + tag).ljust(size, b"\0") + frames


def _version(frame: bytes) -> int:
    return frame[1] >> 3 & 3


def _tag_offset(frame: bytes) -> int:
    mono = frame[3] >> 6 == 3
    if _version(frame) == _MPEG1:
        return 21 if mono else 36
    return 13 if mono else 21

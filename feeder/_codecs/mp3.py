"""The codec for MP3 files that have no correct length header.

libsndfile trusts that header. Without one, it guesses the length from the first frame and silently
drops all audio beyond its guess. So these files get a header that promises too much, and libsndfile
then decodes them to their real end. At each read, mp3_kernel.py adds such a header again.

This module also finds where one file's frames end and another's begin, for joined.py.
"""

import re
from functools import lru_cache

from feeder._codecs import sndfile
from feeder._codecs.audio_info import BARE_MP3, AudioHeader
from feeder._codecs.containers import Container, is_mp3_frame
from feeder._io.source import BadDataError, ByteSource, MemorySource

_MPEG1 = 3
_MPEG1_RATES = (44100, 48000, 32000)
_RATE_DIVISORS = {_MPEG1: 1, 2: 2, 0: 4}  # by version: MPEG 1, 2 and 2.5
_MIN_FRAME_BYTES = 24
_HAS_FRAMES, _HAS_BYTES = 1, 2  # flags of the length header
_KILOBITS = (  # by the index in the header: MPEG 2 and 2.5, and MPEG 1
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
)
_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_LENGTH_TAGS = (b"Xing", b"Info")
_MIN_FRAMES = 3  # Other data, such as a picture in a tag, holds fewer headers in a row by chance.


def probe(source: ByteSource, container: Container) -> AudioHeader | None:
    if _has_length_header(source, container.start):
        return None
    return sndfile.read_header(_with_length_header(source, container.start), BARE_MP3)


def stated_length(source: ByteSource, start: int) -> int:
    """The bytes from `start` on according to the length header, or 0 if it does not say."""
    return _read_length_header(source.read(start, 64))[1]


def find_frames(data: bytes, start: int, stop: int) -> int:
    """Return the first offset in [start, stop) at which MP3 audio begins, or else `stop`."""
    for match in _SYNC.finditer(data, start, stop):
        if _has_frames(data, match.start()):
            return match.start()
    return stop


def frames_end(data: bytes, start: int) -> int:
    """Return where the frames of the file that begins at `start` end.

    Another file begins with a length header, with another format, or after the stated number of
    frames. After a tag or other bytes, it begins if its first frame needs no earlier data.
    """
    stated_frames, stated_bytes = _read_length_header(data[start : start + 64])
    _, own_format, tag_at = _parse(data[start : start + 4])
    at, last, count = start, start, 0
    while at < len(data):
        size, frame_format, _ = _parse(data[at : at + 4])
        if frame_format != own_format or not size:
            following = find_frames(data, last + 4, len(data))
            if _parse(data[following : following + 4])[1] != own_format or not own_format:
                return min(at, following) if count else len(data)
            if _is_independent(data, following):
                return min(at, following)
            at = last = following
            size = _parse(data[at : at + 4])[0]
        elif (count and data[at + tag_at : at + tag_at + 4] in _LENGTH_TAGS) or (
            0 < stated_frames == count - 1
            and _has_frames(data, at)
            # If the header is far off, the file is read to its end without it.
            and (_is_independent(data, at) or _is_near(len(data) - start, stated_bytes))
        ):
            return at
        at, last, count = at + size, at, count + 1
    return len(data)


def _has_length_header(source: ByteSource, start: int) -> bool:
    """Whether the first frame is a correct length header. Raises if the file is shorter."""
    frames, stated = _read_length_header(source.read(start, 64))
    if stated > source.size:
        raise BadDataError(f"truncated: it holds {source.size:,} of {stated:,} bytes")
    # A recording that was continued may keep the header of its beginning.
    return frames > 0 and _is_near(source.size - start, stated)


def _is_near(size: int, stated: int) -> bool:
    return size <= stated * 1.01 + 4096


def _read_length_header(frame: bytes) -> tuple[int, int]:
    """Return the frames and the bytes that a first frame states. Each is 0 if it is not stated."""
    frame = frame.ljust(64, b"\0")
    tag = frame[_tag_offset(frame) :]
    if tag[:4] not in _LENGTH_TAGS or not tag[7] & _HAS_FRAMES or not any(tag[8:12]):
        return 0, 0
    stated = int.from_bytes(tag[12:16], "big") if tag[7] & _HAS_BYTES else 0
    return int.from_bytes(tag[8:12], "big"), stated


@lru_cache(maxsize=1024)
def _parse(header: bytes) -> tuple[int, int, int]:
    """Return a frame's size, a number for its rate and channels, and its `_tag_offset`.

    They are 0 if this is no header, or if it has the free bit rate, which gives no size.
    """
    if not is_mp3_frame(header) or not header[2] >> 4:
        return 0, 0, 0
    is_mpeg1, rate = _version(header) == _MPEG1, _sample_rate(header)
    size = (144_000 if is_mpeg1 else 72_000) * _KILOBITS[is_mpeg1][header[2] >> 4] // rate
    return size + (header[2] >> 1 & 1), 2 * rate + (header[3] >> 6 == 3), _tag_offset(header)


def _has_frames(data: bytes, at: int) -> bool:
    first_format = _parse(data[at : at + 4])[1]
    for _ in range(_MIN_FRAMES):
        size, frame_format, _ = _parse(data[at : at + 4])
        if not size or frame_format != first_format:
            return False
        at += size
    return True


def _is_independent(data: bytes, at: int) -> bool:
    """Whether this frame takes nothing from the bit reservoir, like the first frame of a file."""
    side_info = at + (4 if data[at + 1] & 1 else 6)
    bits = 9 if _version(data[at : at + 4]) == _MPEG1 else 8
    return not int.from_bytes(data[side_info : side_info + 2], "big") >> 16 - bits


def _with_length_header(source: ByteSource, start: int) -> ByteSource:
    """Copy the frames from `start` behind a header that states more frames than there can be."""
    frames = source.read(start, source.size)
    # The header is a frame like the first, without checksum or padding, at the ninth bit rate.
    header = bytes([0xFF, frames[1] | 1, 0x90 | frames[2] & 0x0C, frames[3]])
    size = _parse(header)[0]
    count = len(frames) // _MIN_FRAME_BYTES + 1
    tag = b"Xing" + _HAS_FRAMES.to_bytes(4, "big") + count.to_bytes(4, "big")
    first_frame = (header.ljust(_tag_offset(header), b"\0") + tag).ljust(size, b"\0")
    return MemorySource(first_frame + frames)


def _sample_rate(frame: bytes) -> int:
    return _MPEG1_RATES[frame[2] >> 2 & 3] // _RATE_DIVISORS[_version(frame)]


def _version(frame: bytes) -> int:
    return frame[1] >> 3 & 3


def _tag_offset(frame: bytes) -> int:
    is_mono = frame[3] >> 6 == 3
    if _version(frame) == _MPEG1:
        return 21 if is_mono else 36
    return 13 if is_mono else 21

"""The codec for MP3 files that have no correct length header.

libsndfile trusts that header. Without one, it guesses the length from the first frame and silently
drops all audio beyond its guess. So these files get a header that promises too much, and libsndfile
then decodes them to their real end. At each read, mp3_kernel.py adds such a header again.
"""

from feeder._codecs import sndfile
from feeder._codecs.audio_info import BARE_MP3, AudioHeader
from feeder._codecs.containers import Container
from feeder._io.source import BadDataError, ByteSource, MemorySource

_MPEG1 = 3
_MPEG1_RATES = (44100, 48000, 32000)
_RATE_DIVISORS = {_MPEG1: 1, 2: 2, 0: 4}  # by version: MPEG 1, 2 and 2.5
_MIN_FRAME_BYTES = 24
_HAS_FRAMES, _HAS_BYTES = 1, 2  # flags of the length header


def probe(source: ByteSource, container: Container) -> AudioHeader | None:
    if _has_length_header(source, container.start):
        return None
    return sndfile.read_header(_with_length_header(source, container.start), BARE_MP3)


def _has_length_header(source: ByteSource, start: int) -> bool:
    """Whether the first frame is a correct length header. Raises if the file is shorter."""
    frame = source.read(start, 64).ljust(64, b"\0")
    tag = frame[_tag_offset(frame) :]
    if tag[:4] not in (b"Xing", b"Info") or not tag[7] & _HAS_FRAMES or not any(tag[8:12]):
        return False
    stated = int.from_bytes(tag[12:16], "big") if tag[7] & _HAS_BYTES else 0
    if stated > source.size:
        raise BadDataError(f"truncated: it holds {source.size:,} of {stated:,} bytes")
    # A file that was joined from several keeps the header of its first part.
    return source.size - start <= stated * 1.01 + 4096


def _with_length_header(source: ByteSource, start: int) -> ByteSource:
    """Copy the frames from `start` behind a header that states more frames than there can be."""
    frames = source.read(start, source.size)
    sample_rate = _MPEG1_RATES[frames[2] >> 2 & 3] // _RATE_DIVISORS[_version(frames)]
    # The header is a frame like the first, without checksum or padding, at the ninth bit rate.
    header = bytes([0xFF, frames[1] | 1, 0x90 | frames[2] & 0x0C, frames[3]])
    size = (144 * 128_000 if _version(frames) == _MPEG1 else 72 * 80_000) // sample_rate
    count = len(frames) // _MIN_FRAME_BYTES + 1
    tag = b"Xing" + _HAS_FRAMES.to_bytes(4, "big") + count.to_bytes(4, "big")
    first_frame = (header.ljust(_tag_offset(header), b"\0") + tag).ljust(size, b"\0")
    return MemorySource(first_frame + frames)


def _version(frame: bytes) -> int:
    return frame[1] >> 3 & 3


def _tag_offset(frame: bytes) -> int:
    is_mono = frame[3] >> 6 == 3
    if _version(frame) == _MPEG1:
        return 21 if is_mono else 36
    return 13 if is_mono else 21

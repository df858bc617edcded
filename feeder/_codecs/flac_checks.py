"""Checks of a FLAC file that libsndfile does not make: how it ends, and its MD5."""

import re

from feeder._codecs.containers import ID3V1_BYTES
from feeder._codecs.flac_frames import FORMAT_AT, block_size, is_frame, read_header
from feeder._io.source import BadDataError, ByteSource

_SYNC_CODE = re.compile(rb"\xff[\xf8\xf9]")
_TAIL_BYTES = (1 << 14, 1 << 18)  # The first holds the last frame of nearly every file.
_FRAMES_TO_TRY = 4
_MD5_AT, _MD5_BYTES = 26, 16
_BLOCK_SIZE_AT, _LARGEST_FRAME_AT, _SAMPLES_AT = 10, 15, 21
_MAX_METADATA_BLOCKS = 1000
_OTHER_AUDIO = (b"OggS", b"WAVE", b"Xing", b"Info")  # A short part may pass for the last frame.


def ends_as_stated(source: ByteSource, start: int) -> bool:
    """Whether the last frame, and the size of the file, are those that its header leads to."""
    head = source.read(start, _MD5_AT)
    block = int.from_bytes(head[_BLOCK_SIZE_AT:][:2], "big")
    largest = int.from_bytes(head[_LARGEST_FRAME_AT:][:3], "big")
    samples = int.from_bytes(head[_SAMPLES_AT:], "big") % (1 << 36)
    stream_format, found = read_format(source, start), 0
    for count in _TAIL_BYTES:
        tail = source.read(max(source.size - count, start + 1), count)
        at = len(tail)
        while not found and (at := tail.rfind(b"\xff", 0, at)) >= 0:
            if _SYNC_CODE.match(tail, at):
                found, number, following = read_header(tail, at, stream_format)
        if found:
            break
    if found != stream_format or not found or b"fLaC" in tail:
        return False
    if any(tail.find(mark, at) > 0 for mark in _OTHER_AUDIO):
        return False
    # With variable block sizes, the numbers count samples.
    is_variable = tail[at + 1] & 1
    if samples != (following if is_variable else number * block + block_size(tail, at)):
        return False
    if not largest or is_variable:
        return True
    # Parts of equal length end in the right frame too, but they take too many bytes.
    excess = source.size - len(tail) + at - number * largest
    is_small = excess <= start + _MD5_AT or excess <= metadata_end(source, start)
    return is_small and len(tail) - at <= largest + ID3V1_BYTES


def metadata_end(source: ByteSource, start: int) -> int:
    at = start + 4
    for _ in range(_MAX_METADATA_BLOCKS):
        block = source.read(at, 4)
        at += 4 + int.from_bytes(block[1:], "big")
        if not block or block[0] & 0x80:
            break
    return at


def more_streams_error() -> BadDataError:
    return BadDataError(
        "joined from several FLAC files, of which only the first was indexed; "
        "convert the parts to one file, or list them as files of their own"
    )


def check_last_frames(source: ByteSource, start: int) -> None:
    """Refuse a file that ends in another format than it begins with."""
    stream_format = read_format(source, start)
    for count in _TAIL_BYTES:
        tail = source.read(max(source.size - count, 0), count)
        others: list[tuple[int, int]] = []
        for match in reversed(list(_SYNC_CODE.finditer(tail))):
            found = read_header(tail, match.start(), stream_format)[0]
            if found == stream_format and not others:
                return
            if found:
                others.append((match.start(), found))
        for at, found in others[:_FRAMES_TO_TRY]:
            if found != stream_format and is_frame(tail, at, stream_format, True):
                raise format_change_error(stream_format, found)


def read_format(source: ByteSource, start: int) -> int:
    return int.from_bytes(source.read(start + FORMAT_AT, 4), "big") >> 4


def read_md5(source: ByteSource, start: int) -> bytes | None:
    """Return the MD5 of the samples, if the encoder has stated one."""
    md5 = source.read(start + _MD5_AT, _MD5_BYTES)
    return md5 if any(md5) else None


def bit_depth(format: int) -> int:
    return (format & 31) + 1


def format_change_error(stream_format: int, frame_format: int) -> BadDataError:
    def describe(format: int) -> dict[str, str]:
        return {
            "sample rate": f"{format >> 8:,} Hz",
            "channel count": str((format >> 5 & 7) + 1),
            "bit depth": str(bit_depth(format)),
        }

    old, new = describe(stream_format), describe(frame_format)
    name = next(name for name in old if old[name] != new[name])
    return BadDataError(
        f"its {name} changes midway, from {old[name]} to {new[name]}; "
        "encode each part as a file of its own"
    )

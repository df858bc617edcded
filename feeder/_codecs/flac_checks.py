"""Checks of a FLAC file that libsndfile does not make: its last frames' format, and its MD5."""

import re

from feeder._codecs.flac_frames import FORMAT_AT, is_frame, read_header
from feeder._io.source import BadDataError, ByteSource

_SYNC_CODE = re.compile(rb"\xff[\xf8\xf9]")
_TAIL_BYTES = (1 << 14, 1 << 18)  # The first holds the last frame of nearly every file.
_FRAMES_TO_TRY = 4
_MD5_AT, _MD5_BYTES = 26, 16


def check_last_frames(source: ByteSource, start: int) -> None:
    """Refuse a file that ends in another format than it begins with, as two joined files may."""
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

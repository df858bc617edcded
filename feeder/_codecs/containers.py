"""Identifies an audio file's container from its first bytes, and checks that it is complete."""

import re
from typing import NamedTuple

from feeder._io.source import BadDataError, ByteSource

ID3V1_BYTES = 128

_SIGNATURES = {
    "wav": rb"(?:RIFF|RIFX|RF64|BW64)....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "aiff": rb"FORM....AIF[FC]",
    "w64": rb"riff\x2e\x91",
    "sphere": rb"NIST_1A",
    "au": rb"\.snd",
    "caf": rb"caff",
    "mp4": rb"....ftyp",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "asf": rb"\x30\x26\xb2\x75",
    "amr": rb"#!AMR",
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), magic) for name, magic in _SIGNATURES.items()),
    re.DOTALL,
)
_USUAL_OGG_PAGE_BYTES, _MAX_OGG_PAGE_BYTES = 8192, 65307
_MAX_TAGS = 16
_MAX_BOXES = 100_000


class Container(NamedTuple):
    """The file format of an audio file, such as "wav", and the offset at which it begins."""

    name: str
    start: int
    """In bytes. It is 0 unless ID3 tags come first."""


def identify(source: ByteSource) -> Container:
    """Find the container, or raise `BadDataError` if the file is not audio."""
    start = 0
    head = source.read(0, 512)
    for _ in range(_MAX_TAGS):
        if not head.startswith(b"ID3"):
            break
        head = head.ljust(10, b"\0")
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[9:5:-1]))
        start += size + (20 if head[5] & 0x10 else 10)
        padded = source.read(start, 4096)
        head = padded.lstrip(b"\0")
        start += len(padded) - len(head)
    if match := _SIGNATURE.match(head):
        return Container(str(match.lastgroup), start)
    if is_mp3_frame(head):
        return Container("mp3", start)
    if start and not head:
        raise BadDataError("truncated before its samples begin")
    if head.startswith(b"version https://git-lfs"):
        raise BadDataError("not audio but a Git LFS pointer; run `git lfs pull`")
    raise BadDataError(f"not audio in a known format: it begins with {head[:16]!r}")


def check_complete(source: ByteSource, container: Container) -> None:
    """Reject a truncated file, which a decoder would mistake for a shorter clip."""
    # The last padding byte is often missing.
    if (stated := stated_length(source, container.name)) > source.size + 1:
        raise BadDataError(f"truncated: it holds {source.size:,} of at least {stated:,} bytes")


def stated_length(source: ByteSource, container: str) -> int:
    """The size in bytes that a file's own structure states, or 0 if it states none."""
    return _STATED_LENGTHS[container](source) if container in _STATED_LENGTHS else 0


def is_mp3_frame(head: bytes) -> bool:
    """Whether `head` begins a frame of MPEG audio, layer III."""
    return (
        len(head) >= 4
        and head[0] == 0xFF
        and head[1] & 0xE6 == 0xE2
        # The version, the bit rate and the sample rate each have one invalid value.
        and head[1] >> 3 & 3 != 1
        and head[2] >> 4 != 15
        and head[2] >> 2 & 3 != 3
    )


def _aiff_length(source: ByteSource) -> int:
    return 8 + int.from_bytes(source.read(4, 4), "big")


def _w64_length(source: ByteSource) -> int:
    stated = int.from_bytes(source.read(16, 8), "little")
    return stated if stated < 2**63 - 1 else 0


def _au_length(source: ByteSource) -> int:
    header, samples = (int.from_bytes(source.read(at, 4), "big") for at in (4, 8))
    return header + samples if samples != 0xFFFFFFFF else 0


def _sphere_length(source: ByteSource) -> int:
    header = source.read(0, 1024)
    if b"shorten" in header:
        raise BadDataError("unsupported sample format (shorten); convert it with sph2pipe")
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -i (\d+)", header)}
    frame_bytes = fields.get(b"channel_count", 1) * fields.get(b"sample_n_bytes", 1)
    return len(header) + fields.get(b"sample_count", 0) * frame_bytes


def _ogg_length(source: ByteSource) -> int:
    for count in (_USUAL_OGG_PAGE_BYTES, _MAX_OGG_PAGE_BYTES):
        start = max(0, source.size - count)
        if b"OggS\0" in (tail := source.read(start, count)):
            break
    at = max(0, tail.rfind(b"OggS\0"))
    page = tail[at:].ljust(27, b"\0")
    if not page[5] & 4:
        raise BadDataError("truncated: the Ogg stream has no last page")
    segments = page[26]
    return start + at + 27 + segments + sum(page[27 : 27 + segments])


def _mp4_length(source: ByteSource) -> int:
    at = 0
    for _ in range(_MAX_BOXES):
        box = source.read(at, 16)
        size = int.from_bytes(box[:4], "big")
        if size == 0 and box[4:8].isalnum():  # It reaches to the end.
            return source.size
        if size == 1:
            size = int.from_bytes(box[8:], "big")
        if size < 8 or not box[4:8].isalnum() or (at and box[4:8] == b"ftyp"):
            break
        at += size
    return at


def _caf_length(source: ByteSource) -> int:
    at = 8
    for _ in range(_MAX_BOXES):
        chunk = source.read(at, 12)
        size = int.from_bytes(chunk[4:], "big", signed=True)
        if size == -1:  # It reaches to the end.
            return source.size
        if len(chunk) < 12 or size < 0 or chunk.startswith(b"caff"):
            break
        at += 12 + size
    return at


def _matroska_length(source: ByteSource) -> int:
    head = source.read(0, 256)
    at = head.find(b"\x18\x53\x80\x67") + 4  # the Segment element, which holds everything
    if not 4 <= at < len(head):
        return 0
    width = 9 - head[at].bit_length()
    unknown = (1 << 7 * width) - 1  # live recorders write this size
    size = int.from_bytes(head[at : at + width], "big") & unknown
    return at + width + size if size != unknown else 0


_STATED_LENGTHS = {
    "aiff": _aiff_length,
    "w64": _w64_length,
    "au": _au_length,
    "caf": _caf_length,
    "sphere": _sphere_length,
    "ogg": _ogg_length,
    "mp4": _mp4_length,
    "matroska": _matroska_length,
}

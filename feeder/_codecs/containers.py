"""Which container a file's first bytes announce, and whether all of it is there."""

import re

from feeder._codecs import mp3
from feeder._io.source import BadDataError, Extent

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
_LARGEST_OGG_PAGE = 65307
_MAX_TAGS = 16
_MAX_BOXES = 100_000


def identify(extent: Extent) -> tuple[str, int]:
    """The container's name and its start, which is after any ID3 tags."""
    start = 0
    head = extent.read(0, 512)
    for _ in range(_MAX_TAGS):
        if not head.startswith(b"ID3"):
            break
        head = head.ljust(10, b"\0")
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[9:5:-1]))
        start += size + (20 if head[5] & 0x10 else 10)
        padded = extent.read(start, 4096)
        head = padded.lstrip(b"\0")
        start += len(padded) - len(head)
    if match := _SIGNATURE.match(head):
        return str(match.lastgroup), start
    if mp3.is_frame(head):
        return "mp3", start
    if start and not head:
        raise BadDataError("truncated before its samples begin")
    if head.startswith(b"version https://git-lfs"):
        raise BadDataError("not audio but a Git LFS pointer; run `git lfs pull`")
    raise BadDataError(f"not audio in a known format: it begins with {head[:16]!r}")


def check_whole(extent: Extent, container: str) -> None:
    """Refuse a file that was cut short, which decoders would take for a shorter clip."""
    measure = _STATED_LENGTHS.get(container)
    # A last pad byte is often missing.
    if measure and (stated := measure(extent)) > extent.length + 1:
        raise BadDataError(f"truncated: it holds {extent.length:,} of at least {stated:,} bytes")


def _aiff_length(extent: Extent) -> int:
    return 8 + int.from_bytes(extent.read(4, 4), "big")


def _w64_length(extent: Extent) -> int:
    stated = int.from_bytes(extent.read(16, 8), "little")
    return stated if stated < 2**63 - 1 else 0


def _au_length(extent: Extent) -> int:
    header, samples = (int.from_bytes(extent.read(at, 4), "big") for at in (4, 8))
    return header + samples if samples != 0xFFFFFFFF else 0


def _sphere_length(extent: Extent) -> int:
    header = extent.read(0, 1024)
    if b"shorten" in header:
        raise BadDataError("unsupported sample format (shorten); convert it with sph2pipe")
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -i (\d+)", header)}
    frame_bytes = fields.get(b"channel_count", 1) * fields.get(b"sample_n_bytes", 1)
    return len(header) + fields.get(b"sample_count", 0) * frame_bytes


def _ogg_length(extent: Extent) -> int:
    start = max(0, extent.length - _LARGEST_OGG_PAGE)
    tail = extent.read(start, _LARGEST_OGG_PAGE)
    at = max(0, tail.rfind(b"OggS\0"))
    page = tail[at:].ljust(27, b"\0")
    if not page[5] & 4:
        raise BadDataError("truncated: the Ogg stream has no last page")
    segments = page[26]
    return start + at + 27 + segments + sum(page[27 : 27 + segments])


def _mp4_length(extent: Extent) -> int:
    at = 0
    for _ in range(_MAX_BOXES):
        box = extent.read(at, 16)
        size = int.from_bytes(box[:4], "big")
        if size == 1:
            size = int.from_bytes(box[8:], "big")
        if size < 8 or not box[4:8].isalnum():
            break
        at += size
    return at


def _caf_length(extent: Extent) -> int:
    at = 8
    for _ in range(_MAX_BOXES):
        chunk = extent.read(at, 12)
        size = int.from_bytes(chunk[4:], "big", signed=True)
        if len(chunk) < 12 or size < 0:
            break
        at += 12 + size
    return at


def _matroska_length(extent: Extent) -> int:
    head = extent.read(0, 256)
    at = head.find(b"\x18\x53\x80\x67") + 4  # the segment, which holds all else
    if not 4 <= at < len(head):
        return 0
    width = 9 - head[at].bit_length()
    unknown = (1 << 7 * width) - 1  # as live recorders leave it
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

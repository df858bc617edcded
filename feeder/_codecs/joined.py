"""Finds the parts of a file that was made by joining audio files, as `cat` does.

Decoders stop at the end of the first part. So audio.py probes and reads each part by itself, like a
member of an archive. Only a file that fails the cheap test in `ends_as_stated` is searched.
"""

import hashlib
import re
import threading
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from feeder._codecs import containers, flac_checks, mp3, ogg, wav
from feeder._codecs.audio_info import JOINED, AudioHeader
from feeder._codecs.containers import ID3V1_BYTES, Container
from feeder._io.source import BadDataError, ByteSource, MemorySource

# These are longer than the signatures in containers.py, so that samples do not hold one by chance.
# One pattern for all would be many times slower.
_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"R(?:IFF|IFX|F64)....WAVE",
        rb"fLaC[\0\x80]\0\0\x22",
        ogg.FIRST_PAGE,
        rb"FORM....AIF[FC]",
        rb"riff\x2e\x91\xcf\x11",
        rb"NIST_1A\n",
        rb"\.snd\0\0...{4}\0\0\0",
        rb"caff\0\x01\0\0",
        rb"\0\0\0.ftyp",
        rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81",
        rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
        rb"#!AMR(?:-WB)?\n",
    )
]
_ID3V2 = re.compile(rb"ID3[\x02-\x04]\0")
_ADTS = re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
# Files of these kinds may state no length. They are decoded in full at indexing anyway.
_SEARCHED_WITHOUT_LENGTH = ("mp3", "aac", "matroska", "asf", "amr")
_MAX_CLIP_BYTES, _MAX_TRAILER_BYTES = 1 << 20, 1 << 24
_READ_BYTES = 1 << 30  # One system call reads less than 2 GiB.
_MAX_REMEMBERED_FILES = 4096


class Part(NamedTuple):
    """One of the files that were joined: its header and its range of bytes."""

    header: AudioHeader
    offset: int
    length: int


def ends_as_stated(source: ByteSource, container: Container) -> bool:
    """Whether the audio is complete, and no other follows it. False means that this is not sure."""
    name, start = container
    if name == "flac":
        return flac_checks.ends_as_stated(source, start)
    if name == "ogg":
        return ogg.is_one_stream(source, start)
    end = _stated_end(source, container)
    if not end:
        return name not in _SEARCHED_WITHOUT_LENGTH
    if (rest := source.size - end) <= ID3V1_BYTES:
        return rest >= 0
    if rest > _MAX_TRAILER_BYTES:
        return False
    # The probe fetches all of a remote MP3 file, so one request from its start serves both.
    first = 0 if name == "mp3" and source.size <= _MAX_CLIP_BYTES else end
    trailer = source.read(first, source.size - first)[end - first :]
    return _Search(trailer).next_start(0) == len(trailer)


def read_all(source: ByteSource) -> bytes:
    return b"".join(source.read(at, _READ_BYTES) for at in range(0, source.size, _READ_BYTES))


def split(data: bytes) -> list[tuple[int, int]]:
    """Return the offset and the length of each part. An ordinary file has one."""
    search, ranges, at = _Search(data), [], 0
    while at < len(data):
        try:
            stop, following = _find_part_end(data, at, search)
        except BadDataError:  # The probe of this part says what is wrong with it.
            stop = following = len(data)
        ranges.append((at, stop - at))
        at = following
    return ranges


def join_headers(parts: Sequence[Part]) -> AudioHeader:
    """Return the header of the whole file, by which `recall` then finds the parts."""

    def describe(header: AudioHeader) -> str:
        return f"{header.channels} channel(s) at {header.sample_rate:,} Hz"

    first = parts[0].header
    for part in parts:
        if describe(part.header) != describe(first):
            raise BadDataError(
                f"joined from files that differ: it begins with {describe(first)}, and has "
                f"{describe(part.header)} from byte {part.offset:,} on; list the parts as files of "
                "their own, or convert them to one sample rate and channel count"
            )
    values = repr([(*part.header, part.offset, part.length) for part in parts]).encode()
    key = int.from_bytes(hashlib.blake2b(values, digest_size=7).digest(), "little")
    with _lock:
        _remembered[key] = parts
        if len(_remembered) > _MAX_REMEMBERED_FILES:
            del _remembered[next(iter(_remembered))]
    frames = sum(part.header.frames for part in parts)
    return AudioHeader(JOINED, first.sample_rate, first.channels, frames, key)


def recall(key: int) -> Sequence[Part] | None:
    """Return the parts with this hash, if this process has found them lately."""
    return _remembered.get(key)


# The index has no room for the parts, and a crop should not search its whole file again.
_remembered: dict[int, Sequence[Part]] = {}
_lock = threading.Lock()


class _Search:
    """Finds the places in some bytes where an audio file begins."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._starts: list[int] = []

    def next_start(self, at: int, magic: bytes = b"") -> int:
        """Return the first such place from `at` on, or else the end. `at` may only grow.

        With `magic`, only a file that begins with these bytes counts.
        """
        data = self._data
        if not self._starts:
            found = (match.start() for each in _SIGNATURES for match in each.finditer(data, at))
            self._starts = [*sorted(found), len(data)]
        starts = self._starts[bisect_left(self._starts, min(at, len(data))) :]
        if magic:
            return next((each for each in starts if data.startswith(magic, each)), len(data))
        return mp3.find_frames(data, at, starts[0])


def _find_part_end(data: bytes, at: int, search: _Search) -> tuple[int, int]:
    """Return where the part that begins at `at` ends, and where the next begins."""
    rest = MemorySource(data).slice(at, len(data) - at)
    name, tags = container = containers.identify(rest)
    start, magic = at + tags, b""
    if name == "aac":
        return _find_adts_end(data, start, search)
    if name == "mp3":
        end = mp3.frames_end(data, start)
    elif name == "ogg":
        end = ogg.first_pages_end(data, start)
    elif name == "flac":
        end = at + flac_checks.metadata_end(rest, tags)
    elif stated := _stated_end(rest, container):
        end = at + stated - 1  # A padding byte may be missing.
    else:  # Such a container may hold MP3 frames or a FLAC header of its own.
        end, magic = start, data[start : start + 4]
    end = max(end, start + 1)
    following = _tags_start(data, end, search.next_start(end, magic))
    if name == "mp3":  # A long tag would make its length header look wrong.
        return min(following, end + ID3V1_BYTES * data.startswith(b"TAG", end)), following
    return following, following


def _find_adts_end(data: bytes, at: int, search: _Search) -> tuple[int, int]:
    """AAC frames need no header, so FFmpeg reads on into the next file, unless ID3v1 ends one."""
    while True:
        while _ADTS.match(data, at) and (size := _adts_frame_bytes(data[at : at + 6])):
            at += size
        tag = ID3V1_BYTES * data.startswith(b"TAG", at)
        try:
            name, start = containers.identify(MemorySource(memoryview(data)[at + tag :]))
        except BadDataError:
            following = search.next_start(at)
            return following, following
        if tag or name != "aac":
            return at + tag, at + tag
        at += max(start, 1)


def _adts_frame_bytes(header: bytes) -> int:
    return int.from_bytes(header[3:], "big") >> 5 & 0x1FFF


def _stated_end(source: ByteSource, container: Container) -> int:
    """Return where the audio ends according to its header, or 0 if that does not say."""
    name, start = container
    if name == "wav":
        return wav.stated_end(source, start)
    if name == "mp3":
        length = mp3.stated_length(source, start)
    else:
        untagged = source.slice(start, source.size - start) if start else source
        length = containers.stated_length(untagged, name)
    return length and start + length


def _tags_start(data: bytes, end: int, start: int) -> int:
    """Move `start` back over the tags that belong to it. The part before it reaches to `end`."""
    for match in _ID3V2.finditer(data, end, start):
        at = match.start()
        with suppress(BadDataError):
            if at + containers.identify(MemorySource(memoryview(data)[at:])).start == start:
                return at
    return start

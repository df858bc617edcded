"""Lists the members of an uncompressed tar file in one pass, and reads little else.

`tarfile` is several times slower, and takes a damaged header for the end of the archive.
"""

import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any, NamedTuple

from numpy.typing import NDArray

from feeder._codecs.array_refs import ArrayRef
from feeder._codecs.audio import is_audio_name, probe_source
from feeder._codecs.audio_info import AudioHeader
from feeder._codecs.numpy_files import scan_npy_range
from feeder._corpus.entry import SkippedClip
from feeder._io.source import BadDataError, ByteSource, FileSource, MemorySource, Stamp, open_source
from feeder._io.text import MAX_LINE_CHARACTERS

_BLOCK = 512
_END_MARKER = bytes(_BLOCK)
_FILE_TYPES = b"0\x007"
_TYPES_WITHOUT_DATA = b"123456"  # links, devices, folders and pipes
_EXTENSION_TYPES = b"LKxXg"  # these hold values for the members that follow
_LONG_NAME, _SPARSE = b"LS"
_PAX_TYPES = b"xX"
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")
_MAX_EXTENSION_BYTES = 1 << 24
_REMOTE_READ_BYTES = 4 << 20


class TarMember(NamedTuple):
    """A file in a tar archive."""

    name: str
    offset: int
    size: int
    data: bytes | None = None
    """The content, if it was asked for and has at most `MAX_LINE_CHARACTERS` bytes."""
    header: AudioHeader | None = None
    """For `ClipEntry.header`. It is None for bad audio too: the index then finds the cause."""
    array: ArrayRef | str | None = None
    """The array of an `.npy` member, with its axes as they were saved, or what is wrong with it."""


def scan_tar(
    path: str,
    read: Callable[[str], bool] = lambda _: False,
    probe: Callable[[str], bool] = is_audio_name,
    arrays: bool = False,
) -> tuple[list[TarMember], SkippedClip | None]:
    """Returns the files before any damage, without hidden ones, and a report of that damage.

    `read` and `probe` choose by name which members get `data` and a `header`. Raises `OSError`.
    """
    members = []
    with closing(open_source(path)) as file:
        source = file if isinstance(file, FileSource) else _BufferedSource(file)
        try:
            for name, offset, size in _walk(source):
                if name.rpartition("/")[2].startswith("."):
                    continue
                data = header = array = None
                if size <= MAX_LINE_CHARACTERS and read(name):
                    data = source.read(offset, size)
                elif arrays and name.lower().endswith(".npy"):
                    array = scan_npy_range(source, path, offset, size)
                elif probe(name):
                    with suppress(BadDataError):
                        header = AudioHeader(*probe_source(source, offset, size)[:5])
                members.append(TarMember(name, offset, size, data, header, array))
        except BadDataError as error:
            cause = f"truncated or damaged archive, from here on ({error})"
            return members, SkippedClip(path, 0, cause)
    return members, None


def _walk(source: ByteSource) -> Iterator[tuple[str, int, int]]:
    """Yields the name, offset and size of each regular file. Raises `BadDataError` at damage."""
    end, _ = source.stamp()
    at = 0
    extended: dict[bytes, bytes] = {}
    while (block := source.read(at, _BLOCK)) != _END_MARKER:
        try:
            _check_header(block)
            kind, size = block[156], _number(block[124:136])
            if b"size" in extended and kind not in _EXTENSION_TYPES:
                size = int(extended[b"size"])
            if size < 0 or (kind in _EXTENSION_TYPES and size > _MAX_EXTENSION_BYTES):
                raise ValueError("invalid header")
        except ValueError as error:
            raise BadDataError("no end marker" if at else str(error)) from None
        at += _BLOCK
        if kind in _EXTENSION_TYPES:
            if kind == _LONG_NAME:
                extended.setdefault(b"path", source.read(at, size).partition(b"\0")[0])
            elif kind in _PAX_TYPES:
                extended = _pax_records(source.read(at, size)) | extended
        else:
            name = extended.get(b"path") or _name(block)
            is_sparse = kind == _SPARSE or any(key.startswith(b"GNU.sparse") for key in extended)
            has_more_map = kind == _SPARSE and block[482]
            while has_more_map:
                has_more_map, at = any(source.read(at + 504, 1)), at + _BLOCK
            extended = {}
            if kind in _TYPES_WITHOUT_DATA or (kind == 0 and name.endswith(b"/")):
                continue
            if kind in _FILE_TYPES and not is_sparse and at + size <= end:
                yield os.fsdecode(name), at, size
        at = min(at + size + -size % _BLOCK, end)


def _check_header(block: bytes) -> None:
    if len(block) < _BLOCK:
        raise ValueError("truncated header" if block else "empty file")
    stated = _number(block[148:156])
    summed = block[:148] + b" " * 8 + block[156:]
    # Adler-32 holds 1 + the sum of the bytes, which for half a block is below its modulus.
    total = (zlib.adler32(summed[:256]) & 0xFFFF) + (zlib.adler32(summed[256:]) & 0xFFFF) - 2
    # Some old programs add the bytes as signed numbers.
    if stated != total and stated != sum(memoryview(summed).cast("b")):
        raise ValueError("bad checksum")


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        raise ValueError("invalid header") from None


def _name(block: bytes) -> bytes:
    name = block[:100].partition(b"\0")[0]
    return block[345:500].partition(b"\0")[0] + b"/" + name if block[345] else name


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records = {}
    at = 0
    while (record := _PAX_RECORD.match(data, at)) and (length := int(record[1])):
        at += length
        records[record[2]] = data[record.end() : at - 1]
    return records


class _BufferedSource(ByteSource):
    """Reads a remote file in large parts, since a request for each member would take longer."""

    __slots__ = ("_file", "_part", "_stamp")

    def __init__(self, file: ByteSource) -> None:
        self._file = file
        self._stamp = file.stamp()
        self._part = lru_cache(maxsize=2)(
            lambda number: file.read(number * _REMOTE_READ_BYTES, _REMOTE_READ_BYTES)
        )

    @property
    def size(self) -> int:
        return self._stamp[0]

    def stamp(self) -> Stamp:
        return self._stamp

    def read(self, offset: int, count: int) -> bytes:
        pieces = []
        stop = min(offset + count, self.size)
        while offset < stop:
            number, start = divmod(offset, _REMOTE_READ_BYTES)
            pieces.append(self._part(number)[start : start + stop - offset])
            offset += _REMOTE_READ_BYTES - start
        return b"".join(pieces)

    def read_into(self, array: NDArray[Any], offset: int) -> None:
        MemorySource(self.read(offset, array.nbytes)).read_into(array, 0)

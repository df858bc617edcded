"""Reads the page headers of an Ogg file, to tell one stream from a chain of streams."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from feeder._io.source import ByteSource

FIRST_PAGE = rb"OggS\0\x02\0{8}....\0{4}"
"""The start of a stream: a page with that flag, and with 0 as its position and its number."""

_HEADER = struct.Struct("<5xB8xII4xB")
_MAGIC = re.compile(rb"OggS\0")
_IS_FIRST, _IS_LAST = 2, 4
# A request to a store fetches this much anyway, and the tail holds the largest possible page.
_HEAD_BYTES, _TAIL_BYTES = 1 << 15, 1 << 16


class _Page(NamedTuple):
    """The header of a page."""

    flags: int
    stream: int
    number: int
    size: int


def is_one_stream(source: ByteSource, start: int) -> bool:
    """Whether both ends of the file show one whole stream, and nothing after it."""
    size = source.size - start
    if size <= _HEAD_BYTES + _TAIL_BYTES:
        head = tail = source.read(start, size)
    else:
        head = source.read(start, _HEAD_BYTES)
        tail = source.read(source.size - _TAIL_BYTES, _TAIL_BYTES)
    if _has_later_start(head) or (tail is not head and _has_later_start(tail)):
        return False
    at = tail.rfind(b"OggS\0")
    first, last = _read_page(head, 0), _read_page(tail, max(at, 0))
    if last.stream != first.stream or not last.flags & _IS_LAST or at + last.size != len(tail):
        return False
    # Some encoders give every stream the same serial number. Then the last has too few pages.
    return head is tail or any(size <= (last.number + 1) * page.size for page in _pages(tail))


def first_pages_end(data: bytes, start: int) -> int:
    """Skip the first pages. Streams that play at the same time have theirs in a row."""
    while data.startswith(b"OggS", start) and (page := _read_page(data, start)).flags & _IS_FIRST:
        start += page.size
    return start


def _has_later_start(data: bytes) -> bool:
    # Stepping from page to page is much faster than a search of all bytes.
    at = data.find(b"OggS\0")
    while 0 <= at < len(data) - _HEADER.size:
        if at and data[at + 5] & _IS_FIRST:
            return True
        body = at + _HEADER.size
        lengths = data[body : body + data[body - 1]]
        at = data.find(b"OggS\0", body + len(lengths) + sum(lengths))
    return False


def _pages(data: bytes) -> Iterator[_Page]:
    return (_read_page(data, match.start()) for match in _MAGIC.finditer(data))


def _read_page(data: bytes, at: int) -> _Page:
    body = at + _HEADER.size
    flags, stream, number, segments = _HEADER.unpack(data[at:body].ljust(_HEADER.size, b"\0"))
    return _Page(flags, stream, number, _HEADER.size + segments + sum(data[body : body + segments]))

"""Reads the pages of an Ogg file, as RFC 3533 describes them.

A page's *granule position* counts the samples up to the last packet that ends on it. It is -1 if
no packet does.
"""

from typing import NamedTuple

import numpy as np

from feeder._codecs.file_kernel import SIZE, File, fetch, little_endian
from feeder._jit.compiler import native
from feeder._jit.foreign import bytes_at

HEADER_BYTES = 27
MAX_PAGE_BYTES = 65307

_MAGIC = int.from_bytes(b"OggS\0", "little")
_CHECKSUM_AT = 22
_CLOSE_BYTES = 1 << 14  # A search stops this near to its goal, because reading on costs no more.


def _crc_table() -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
    crc = np.arange(256, dtype=np.int64) << 24
    for _ in range(8):
        crc = crc << 1 ^ (crc >> 31) * 0x104C11DB7
    return crc


_CRC_TABLE = _crc_table()


class Page(NamedTuple):
    """The header of an Ogg page. Its `size` is 0 if no intact page is there."""

    offset: int
    size: int
    segments: int
    granule: int
    stream: int
    number: int
    is_last: bool


@native
def read_page(file: File, offset: int) -> Page:
    """Read the page at `offset`, and check its checksum."""
    if little_endian(file, offset, 5) != _MAGIC:
        return Page(offset, 0, 0, -1, 0, 0, False)
    segments = little_endian(file, offset + HEADER_BYTES - 1, 1)
    size, address = HEADER_BYTES + segments, fetch(file, offset, HEADER_BYTES + segments)
    for length in bytes_at(address + HEADER_BYTES, segments if address else 0):
        size += length
    address, crc = fetch(file, offset, size), 0
    for i, byte in enumerate(bytes_at(address, size if address else 0)):
        value = 0 if _CHECKSUM_AT <= i < _CHECKSUM_AT + 4 else np.int64(byte)
        crc = crc << 8 & 0xFFFFFFFF ^ _CRC_TABLE[np.uint64(crc >> 24 ^ value)]
    is_intact = address != 0 and crc == little_endian(file, offset + _CHECKSUM_AT, 4)
    granule, stream = little_endian(file, offset + 6, 8), little_endian(file, offset + 14, 4)
    number, flags = little_endian(file, offset + 18, 4), little_endian(file, offset + 5, 1)
    return Page(offset, size if is_intact else 0, segments, granule, stream, number, flags & 4 != 0)


@native
def find_page(file: File, offset: int, stop: int, stream: int) -> Page:
    """Find the first page of `stream` with a granule position that begins in [offset, stop)."""
    while offset < stop:
        page = read_page(file, offset)
        if page.size and page.granule >= 0 and page.stream == stream:
            return page
        offset += max(page.size, 1)
    return Page(offset, 0, 0, -1, 0, 0, False)


@native
def page_before(file: File, low: Page, granule: int, last_granule: int) -> Page:
    """Search from `low` on for a page that ends shortly before the position `granule`."""
    high, high_granule = file[SIZE], last_granule
    while high - low.offset > 2 * _CLOSE_BYTES + low.size:
        share = (granule - low.granule) / max(high_granule - low.granule, 1)
        width = high - low.offset
        ahead = int(min(share, 1) * width) - _CLOSE_BYTES
        if ahead < _CLOSE_BYTES:
            break
        # The limits bound the number of steps where the bit rate is uneven.
        guess = low.offset + min(max(ahead, width // 64), width - width // 64)
        page = find_page(file, guess, min(high, guess + MAX_PAGE_BYTES), low.stream)
        if page.size and page.granule < granule:
            low = page
        else:
            high, high_granule = guess, page.granule if page.size else high_granule
    return low


@native
def vorbis_seek_limit(file: File, offset: int, frames: int) -> int:
    """Return the last frame to which libsndfile seeks exactly, or -1 if it may never do so.

    A seek into the last page goes to the wrong sample, if that page is cut short, as is usual.
    """
    stream, before, granule = read_page(file, offset).stream, -1, -1
    for reach in (_CLOSE_BYTES, 2 * MAX_PAGE_BYTES):
        page = find_page(file, max(file[SIZE] - reach, offset), file[SIZE], stream)
        before = granule = -1
        while page.size:
            before, granule = granule, page.granule
            page = find_page(file, page.offset + page.size, file[SIZE], stream)
        if before >= 0:
            break
    # Blocks have multiples of 64 samples. Other positions were rounded by another container.
    return frames - (granule - before) if before >= 0 and before % 64 == 0 else -1

"""A compressed file as the decoding kernels read it, and as libsndfile's virtual I/O does.

The file is either in memory as a whole, or a *reader* fetches blocks of it into a buffer. A reader
is a C function like `pread`: `read(address, count, offset)` returns `count` on success.

libsndfile sees a *view* of the file: some bytes that a kernel has made, followed by the file from
some offset on. That hides tags, adds a missing header, or makes an MP3 begin in its middle.
"""

from feeder._codecs import flac_frames
from feeder._codecs.flac_frames import MAX_HEADER_BYTES, is_frame, read_header
from feeder._codecs.jobs import DecodeJob
from feeder._core.arrays import Bytes, Ints
from feeder._jit.compiler import native
from feeder._jit.foreign import address_of, bytes_at, call, ints_at, move

File = Ints
"""The state of an open file, by the indexes below. C passes its address to the callbacks."""
SIZE, HAS_FAILED, _READER, _BUFFER, _BUFFER_OFFSET, _BUFFERED = range(6)
_PREFIX, _PREFIX_BYTES, _BODY_OFFSET, _POSITION = range(6, 10)
# For FLAC: the stream's format, any other that a frame has had, and how many were false alarms.
FLAC_FORMAT, OTHER_FLAC_FORMAT, _FALSE_HEADERS, FILE_INTEGERS = range(10, 14)

BUFFER_BYTES = 1 << 17
_FIRST_BLOCK_BYTES = 1 << 15  # Blocks grow from this size for as long as reads are sequential.
_MAX_TAGS, _MAX_TAG_PADDING = 16, 4096  # as in containers.py
_MAX_FALSE_HEADERS = 64  # Each takes a millisecond to rule out, and a damaged file may be all such.

for _function in (
    read_header,
    is_frame,
    flac_frames.block_size,
    flac_frames.leading_ones,
    flac_frames.add_to_crc,
    flac_frames.byte_at,
):
    native(_function)


@native
def open_file(file: File, job: DecodeJob, memory: Bytes, buffer: Bytes) -> None:
    file[SIZE], file[HAS_FAILED], file[_READER] = job.size, 0, job.reader
    file[_BUFFER] = address_of(buffer) if job.reader else address_of(memory) + job.data_at
    file[_BUFFER_OFFSET], file[_BUFFERED] = 0, 0 if job.reader else job.size
    file[FLAC_FORMAT] = file[OTHER_FLAC_FORMAT] = file[_FALSE_HEADERS] = 0


@native
def fetch(file: File, offset: int, count: int) -> int:
    """Return the address of `count` bytes, which is valid until the next fetch, or 0 if none."""
    at: int = offset - file[_BUFFER_OFFSET]
    if at < 0 or at + count > file[_BUFFERED]:
        if offset < 0 or offset + count > file[SIZE] or count > BUFFER_BYTES or file[HAS_FAILED]:
            return 0
        block = 2 * file[_BUFFERED] if 0 <= at <= file[_BUFFERED] else 0
        block = min(max(block, count, _FIRST_BLOCK_BYTES), BUFFER_BYTES, file[SIZE] - offset)
        if call(file[_READER], (file[_BUFFER], block, offset)) != block:
            file[HAS_FAILED], file[_BUFFERED] = 1, 0
            return 0
        file[_BUFFER_OFFSET], file[_BUFFERED], at = offset, block, 0
    address: int = file[_BUFFER] + at
    return address


@native
def big_endian(file: File, offset: int, count: int) -> int:
    """Return the number that these bytes hold, or 0 if they cannot be read."""
    address, number = fetch(file, offset, count), 0
    for byte in bytes_at(address, count if address else 0):
        number = number << 8 | byte
    return number


@native
def little_endian(file: File, offset: int, count: int) -> int:
    address, number = fetch(file, offset, count), 0
    for byte in bytes_at(address, count if address else 0)[::-1]:
        number = number << 8 | byte
    return number


@native
def skip_tags(file: File) -> int:
    """Return the offset of the first byte after any ID3 tags and the zeros that pad them."""
    offset = 0
    for _ in range(_MAX_TAGS):
        if big_endian(file, offset, 3) != 0x494433:  # "ID3"
            break
        size = 0
        for place in range(6, 10):
            size = size << 7 | big_endian(file, offset + place, 1) & 0x7F
        offset += size + (20 if big_endian(file, offset + 5, 1) & 0x10 else 10)
        limit = min(offset + _MAX_TAG_PADDING, file[SIZE])
        while offset < limit and not big_endian(file, offset, 1):
            offset += 1
    return offset


@native
def set_view(file: File, prefix: Bytes, offset: int) -> None:
    """Show libsndfile `prefix`, and then the file from `offset` on."""
    file[_PREFIX], file[_PREFIX_BYTES] = address_of(prefix), len(prefix)
    file[_BODY_OFFSET], file[_POSITION] = offset, 0


@native
def _view_size(file: File) -> int:
    size: int = file[_PREFIX_BYTES] + max(file[SIZE] - file[_BODY_OFFSET], 0)
    return size


@native
def _check_flac_frames(file: File, data: Bytes, offset: int) -> None:
    """Note any frame of another format that begins in `data`, a copy of the bytes at `offset`."""
    stream_format = file[FLAC_FORMAT]
    for i in range(len(data)):
        if data[i] != 0xFF or (i + 1 < len(data) and data[i + 1] & 0xFE != 0xF8):
            continue
        address, count = _fetch_up_to(file, offset + i, MAX_HEADER_BYTES)
        found = read_header(bytes_at(address, count), 0, stream_format)[0]
        if found and found != stream_format and file[_FALSE_HEADERS] < _MAX_FALSE_HEADERS:
            address, count = _fetch_up_to(file, offset + i, BUFFER_BYTES)
            ends_file = offset + i + count == file[SIZE]
            if is_frame(bytes_at(address, count), 0, stream_format, ends_file):
                file[OTHER_FLAC_FORMAT], file[FLAC_FORMAT] = found, 0
                return
            file[_FALSE_HEADERS] += 1


@native
def _fetch_up_to(file: File, offset: int, limit: int) -> tuple[int, int]:
    count = min(limit, file[SIZE] - offset)
    address = fetch(file, offset, count)
    return address, count if address else 0


# These are the callbacks of libsndfile's SF_VIRTUAL_IO.


def view_size(address: int) -> int:
    return _view_size(ints_at(address, FILE_INTEGERS))


def view_seek(offset: int, whence: int, address: int) -> int:
    file = ints_at(address, FILE_INTEGERS)
    whence &= 3  # C passes only 32 bits, so the others are undefined.
    offset += 0 if whence == 0 else file[_POSITION] if whence == 1 else _view_size(file)
    if offset < 0:
        return -1
    file[_POSITION] = offset
    return offset


def view_read(out: int, count: int, address: int) -> int:
    file = ints_at(address, FILE_INTEGERS)
    count, done = min(count, _view_size(file) - file[_POSITION]), 0
    while done < count:
        at = file[_POSITION] - file[_PREFIX_BYTES]
        if at < 0:
            part = min(count - done, -at)
            source = file[_PREFIX] + file[_POSITION]
        else:
            part = min(count - done, _FIRST_BLOCK_BYTES)
            source = fetch(file, file[_BODY_OFFSET] + at, part)
            if not source:
                break
        move(out + done, source, part)
        if file[FLAC_FORMAT]:
            _check_flac_frames(file, bytes_at(out + done, part), file[_BODY_OFFSET] + at)
        file[_POSITION] += part
        done += part
    return done


def view_tell(address: int) -> int:
    position: int = ints_at(address, FILE_INTEGERS)[_POSITION]
    return position

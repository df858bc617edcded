"""Finds FLAC frames whose sample rate, channel count or bit depth is not that of their stream.

libsndfile would return such frames as if they had the stream's rate. These functions are plain
Python, so that indexing needs no compiler, and file_kernel.py also compiles them.

A *format* is a number laid out as in STREAMINFO: the rate, then 3 bits for the channels and 5 for
the bit depth, each minus one.
"""

from typing import Any

MAX_HEADER_BYTES = 16
FORMAT_AT = 18  # in the file; the format is the first 28 bits there

_SYNC_CODE = 0x7FFC
RATES = (0, 88_200, 176_400, 192_000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000)
_DEPTHS = (0, 8, 12, 0, 16, 20, 24, 32)


def read_header(data: Any, at: int, stream_format: int) -> tuple[int, int, int]:
    """Return the format, the number and the next frame's number of the frame that begins at `at`.

    The format is 0 if no valid header begins there.
    """
    if at + 6 > len(data):
        return 0, 0, 0
    codes = 0
    for i in range(at, at + 4):
        codes = codes << 8 | byte_at(data, i)
    if codes >> 17 != _SYNC_CODE:
        return 0, 0, 0
    size, rate, channels, depth = codes >> 12 & 15, codes >> 8 & 15, codes >> 4 & 15, codes >> 1 & 7
    ones = leading_ones(byte_at(data, at + 4))
    size_at = at + 4 + max(ones, 1)
    rate_at = size_at + (size - 5 if size in (6, 7) else 0)
    end = rate_at + (1 if rate == 12 else 2 if rate > 12 else 0) + 1
    is_reserved = size == 0 or rate == 15 or channels > 10 or depth == 3 or codes & 1 == 1
    if is_reserved or ones in (1, 8) or end > len(data):
        return 0, 0, 0
    crc = 0
    for i in range(at, end):
        crc = add_to_crc(crc, byte_at(data, i), 0x107, 8)
    if crc:
        return 0, 0, 0

    number = byte_at(data, at + 4) & 0x7F >> ones
    for i in range(at + 5, size_at):
        number = number << 6 | byte_at(data, i) & 0x3F
    if rate == 12:
        rate = byte_at(data, rate_at) * 1000
    elif rate > 12:
        rate = ((byte_at(data, rate_at) << 8) + byte_at(data, rate_at + 1)) * (
            10 if rate == 14 else 1
        )
    else:
        rate = RATES[rate] if rate else stream_format >> 8
    depth = _DEPTHS[depth] - 1 if depth else stream_format & 31
    # The codes above 7 are kinds of stereo. With variable block sizes, the numbers count samples.
    frame_format = rate << 8 | (channels if channels < 8 else 1) << 5 | depth
    return frame_format, number, number + (block_size(data, at) if codes >> 16 & 1 else 1)


def block_size(data: Any, at: int) -> int:
    """The number of samples in the frame whose valid header begins at `at`."""
    code = byte_at(data, at + 2) >> 4
    if code not in (6, 7):
        return 192 if code == 1 else 144 << code if code < 6 else 1 << code
    at += 4 + max(leading_ones(byte_at(data, at + 4)), 1)
    return (byte_at(data, at) << 8 if code == 7 else 0) + byte_at(data, at + code - 6) + 1


def leading_ones(byte: int) -> int:
    """A frame's number is coded as in UTF-8, so its first byte says how many bytes it has."""
    ones = 0
    while ones < 8 and byte << ones & 0x80:
        ones += 1
    return ones


def is_frame(data: Any, at: int, stream_format: int, ends_file: bool) -> bool:
    """Whether a whole frame begins at `at`, with its checksum and then its successor or the end.

    A valid header alone proves little: compressed samples hold one in about every 100 MB.
    """
    next_number, crc = read_header(data, at, stream_format)[2], 0
    for end in range(at + 1, len(data) + 1):
        crc = add_to_crc(crc, byte_at(data, end - 1), 0x18005, 16)
        if not crc:
            found, number, _ = read_header(data, end, stream_format)
            if (found != 0 and number == next_number) or (ends_file and end == len(data)):
                return True
    return False


def add_to_crc(crc: int, byte: int, polynomial: int, bits: int) -> int:
    crc ^= byte << bits - 8
    for _ in range(8):
        crc = crc << 1 ^ (crc >> bits - 1) * polynomial
    return crc


def byte_at(data: Any, at: int) -> int:
    byte: int = data[at] & 0xFF  # Compiled, this makes it signed, as all the other numbers are.
    return byte

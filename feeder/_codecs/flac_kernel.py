"""The kernel of flac.py: it decodes 16-bit mono FLAC as RFC 9639 describes.

Within a stream, positions such as `at` and `end` count bits. Each `_read` function returns the
position after what it has read, or `_INVALID`. None starts past `end`, and none reads more than
`SLACK_BYTES` before it checks the position again.

Each sample is predicted from those before it, but frames are independent. So the residuals of
`LANES` frames are read one frame after another, and then all are predicted at once.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.flac_frames import RATES
from feeder._codecs.jobs import (
    INT16,
    MORE_STREAMS,
    PENDING,
    SLACK_BYTES,
    SOUNDFILE_CODEC,
    STATUS,
    DecodeJob,
)
from feeder._core.arrays import Bytes, Floats, Ints, Ints2D, Shorts
from feeder._dsp.arrays import aligned_zeros
from feeder._jit.bits import leading_zeros, load_big_endian
from feeder._jit.compiler import native
from feeder._jit.foreign import as_record
from feeder._jit.transpose import transpose_tile
from feeder._jit.vectors import LANES, Int, IntVector, Pointer, loop, switch, vector_code

_Int32s = NDArray[np.int32]

_INVALID = 2**62
_VALID_BITS = 57  # `_peek_64` returns at least this many of the stream's bits.
_MAGIC = int.from_bytes(b"fLaC", "big")
_INFO_BYTES = 34  # the size of the first block of metadata
_LARGEST_FRAME_AT, _RATE_AT = 80, 144  # These positions are in the first block of metadata.
# The limit of FLAC's streamable subset. Each reading thread keeps memory for `LANES` such frames.
_LARGEST_FRAME = 2**14
_SAMPLE_BITS = 16
_MAX_ORDER = 32
_CHUNK = 256  # Predicting this many samples of each frame at a time fits the level 1 cache.
# The rows of `FlacBuffers.frames` that follow the weights.
_SHIFT, _ORDER, _SIZE, _WASTED = range(_MAX_ORDER, _MAX_ORDER + 4)
_FIXED_WEIGHTS = np.array(
    [[0, 0, 0, 0], [1, 0, 0, 0], [2, -1, 0, 0], [3, -3, 1, 0], [4, -6, 4, -1]]
)

_CRC_POLYNOMIAL = 0x18005
_CRC_BYTES = 2
_CRC_STEP = 16  # Each of the bytes in a step has its own table, so that the look-ups overlap.


class FlacBuffers(NamedTuple):
    """One thread's scratch memory for decoding FLAC. The kernel views the arrays as int32."""

    rows: Floats  # [LANES, stride]: each frame's residuals, and later its samples
    columns: Floats  # [_MAX_ORDER + _CHUNK, LANES]: the preceding samples, then a chunk of `rows`
    frames: Floats  # [_WASTED + 1, LANES]: each frame's predictor weights and header values


def make_buffers() -> FlacBuffers:
    sizes = _row_stride(_LARGEST_FRAME), _MAX_ORDER + _CHUNK, _WASTED + 1
    return FlacBuffers(*(aligned_zeros(LANES * n) for n in sizes))


def make_crc_table() -> Ints:
    """Return [_CRC_STEP * 256]: row k is what each byte adds to a CRC-16 if k bytes follow it.

    The remainders have their bytes swapped, so the low byte is the one that meets the next data.
    """
    crc = np.arange(256, dtype=np.int64) << 8
    for _ in range(8):
        crc = crc << 1 ^ (crc >> 15) * _CRC_POLYNOMIAL
    rows = [crc.astype(np.uint16).byteswap().astype(np.int64)]
    while len(rows) < _CRC_STEP:
        rows.append(rows[0][rows[-1] & 0xFF] ^ rows[-1] >> 8)
    return np.concatenate(rows)


def decode_all(memory: Bytes, jobs: Ints2D, crc_table: Ints, buffers: FlacBuffers) -> None:
    """Decode the jobs that ask for all of a file that is intact and as expected."""
    for i in range(len(jobs)):
        job = as_record(DecodeJob, jobs[i])
        is_whole = job.frames == job.file_frames and job.channels == 1 and not job.reader
        if job.status != PENDING or job.codec != SOUNDFILE_CODEC or not is_whole:
            continue
        stream = memory[job.data_at :][: job.size + SLACK_BYTES]
        out = memory[job.out_at :][: 2 * job.frames]
        if len(stream) != job.size + SLACK_BYTES or len(out) != 2 * job.frames:
            continue
        for position in range(job.size, len(stream)):
            stream[position] = 0
        if _has_expected_header(stream, job.sample_rate, job.frames):
            jobs[i, STATUS] = _decode_stream(stream, crc_table, buffers, out.view(np.int16))


@native
def _row_stride(largest_frame: int) -> int:
    """Round up to an odd number of cache lines, so that the rows use every set of the cache."""
    return (-(-largest_frame // 16) | 1) * 16


@native
def _has_expected_header(data: Bytes, rate: int, frames: int) -> bool:
    """Check that the stream is 16-bit mono FLAC with this rate and number of samples.

    The 8 bits after the rate hold the number of channels and the bits per sample, each minus one.
    """
    return (
        _peek(data, 0, 32) == _MAGIC
        and _peek(data, _RATE_AT, 20) == rate
        and _peek(data, _RATE_AT + 20, 8) == _SAMPLE_BITS - 1
        and _peek(data, _RATE_AT + 28, 36) == frames
    )


@native
def _decode_stream(data: Bytes, crc_table: Ints, buffers: FlacBuffers, out: Shorts) -> int:
    """Return the job's new status."""
    end = 8 * (len(data) - SLACK_BYTES)
    stride = _row_stride(min(_peek(data, _LARGEST_FRAME_AT, 16), _LARGEST_FRAME))
    rows, frames = buffers.rows[: LANES * stride].view(np.int32), buffers.frames.view(np.int32)
    at, is_last, rate = 32, 0, _peek(data, _RATE_AT, 20)
    while not is_last and at < end:  # Skip the metadata.
        is_last = _peek(data, at, 1)
        at += 32 + 8 * _peek(data, at + 8, 24)
    while len(out):
        count, left = 0, len(out)
        while count < LANES and left:
            first = at
            if at >= end:
                return PENDING
            at, size = _read_frame_header(data, at, rate)
            if at >= end or size > min(left, stride):
                return PENDING
            at = _read_subframe(data, at, end, rows[count * stride :][:size], frames[count::LANES])
            at = (at + 7) // 8 * 8 + 16
            # A frame that ends in its own checksum leaves no remainder.
            if at > end or _crc16(data[first // 8 : at // 8], crc_table):
                return PENDING
            count, left = count + 1, left - size
        _predict(rows, buffers.columns.view(np.int32), frames, count)
        for lane in range(count):
            size, wasted = frames[_SIZE * LANES + lane], frames[_WASTED * LANES + lane]
            if not _write_int16(rows[lane * stride :], wasted, out[:size]):
                return PENDING
            out = out[size:]
    for position in range(at, end, 8):  # Nothing is left of an ordinary file, or only a tag.
        if _peek(data, position, 32) == _MAGIC and _peek(data, position + 40, 24) == _INFO_BYTES:
            return MORE_STREAMS
    return INT16


@native
def _read_frame_header(data: Bytes, at: int, stream_rate: int) -> tuple[int, int]:
    """Return the position after the header, and the number of samples in the frame."""
    size, rate = _peek(data, at + 16, 4), _peek(data, at + 20, 4)
    sample_format = _peek(data, at + 24, 8)  # 0 and 8 mean mono, with 16 bits or the default.
    if (
        _peek(data, at, 15) != 0x7FFC
        or (sample_format != 0 and sample_format != 8)
        or not size
        or rate == 15
    ):
        return _INVALID, 0
    at += 32
    # Skip the frame's number, whose length is coded as in UTF-8.
    at += 8 * max(leading_zeros(~(_peek(data, at, 8) << 56)), 1)
    if size == 6 or size == 7:
        width = 8 * (size - 5)
        size, at = _peek(data, at, width) + 1, at + width
    else:
        size = 192 if size == 1 else 144 << size if size < 6 else 1 << size
    if rate < 12:
        rate = RATES[rate] if rate else stream_rate
    else:
        width, unit = (8, 1000) if rate == 12 else (16, 1 if rate == 13 else 10)
        rate, at = _peek(data, at, width) * unit, at + width
    return at + 8 if rate == stream_rate else _INVALID, size


@native
def _read_subframe(data: Bytes, at: int, end: int, samples: _Int32s, frame: _Int32s) -> int:
    """Fill `samples` with the stored samples and residuals, and `frame` with the predictor."""
    kind, has_wasted = _peek(data, at, 7), _peek(data, at + 7, 1)
    # Wasted bits are low bits that are zero in every sample, and so are not stored.
    wasted = has_wasted * (leading_zeros(_peek_64(data, at + 8)) + 1)
    at, width, size = at + 8 + wasted, _SAMPLE_BITS - wasted, len(samples)
    is_fixed, is_linear = 8 <= kind <= 12, 32 <= kind < 64
    order = kind - 8 if is_fixed else kind - 31 if is_linear else 0
    if width < 1 or order > size or not (is_fixed or is_linear or kind <= 1):
        return _INVALID
    for i in range(_MAX_ORDER):
        frame[i] = _FIXED_WEIGHTS[order, i] if is_fixed and i < order else 0
    frame[_SHIFT], frame[_ORDER], frame[_SIZE], frame[_WASTED] = 0, order, size, wasted
    if kind <= 1:
        stored = size if kind else 1
        at = _read_fixed_width(data, at, end, width, samples[:stored])
        for i in range(stored, size):
            samples[i] = samples[0]
        return at
    at = _read_fixed_width(data, at, end, width, samples[:order])
    if at >= end:
        return _INVALID
    if is_linear:
        precision, frame[_SHIFT] = _peek(data, at, 4) + 1, _peek(data, at + 4, 5)
        if precision == 16 or frame[_SHIFT] >= 16:
            return _INVALID
        at = _read_fixed_width(data, at + 9, end, precision, frame[:order])
    return _read_residuals(data, at, end, samples, order)


@native
def _read_residuals(data: Bytes, at: int, end: int, samples: _Int32s, order: int) -> int:
    if at >= end:
        return _INVALID
    method, levels = _peek(data, at, 2), _peek(data, at + 2, 4)
    partition_size, width = len(samples) >> levels, 4 + method
    if method > 1 or partition_size << levels != len(samples) or partition_size < order:
        return _INVALID
    at += 6
    for partition in range(1 << levels):
        if at >= end:
            return _INVALID
        out = samples[max(partition * partition_size, order) : (partition + 1) * partition_size]
        parameter = _peek(data, at, width)
        if parameter == (1 << width) - 1:
            at = _read_fixed_width(data, at + width + 5, end, _peek(data, at + width, 5), out)
        else:
            at = _read_rice(data, at + width, end, parameter, out)
    return at


@native
def _read_fixed_width(data: Bytes, at: int, end: int, width: int, out: _Int32s) -> int:
    """Fill `out` with signed integers of `width` bits each."""
    if at + width * len(out) > end:
        return _INVALID
    for i in range(len(out)):
        out[i] = _peek_64(data, at + width * i) >> (64 - width) if width else 0
    return at + width * len(out)


@native
def _read_rice(data: Bytes, at: int, end: int, k: int, out: _Int32s) -> int:
    """Fill `out` with residuals that are Rice-coded with parameter `k`."""
    i = 0
    while i < len(out):
        if at >= end:
            return _INVALID
        bits = _peek_64(data, at) | _top_bits(_peek_64(data, at + 32), 32)
        while i + 3 <= len(out) and at < end:
            # Take three codes at a time, and refill from a load that need not wait for them.
            following = _peek_64(data, at + 64)
            a, first, bits = _take_rice_code(bits, k)
            b, second, bits = _take_rice_code(bits, k)
            c, third, bits = _take_rice_code(bits, k)
            used = first + second + third
            if used > _VALID_BITS:
                break
            out[np.uint64(i)], out[np.uint64(i + 1)], out[np.uint64(i + 2)] = a, b, c
            at, i, bits = at + used, i + 3, bits | _top_bits(following, used)
        if i < len(out):
            start = at
            while leading_zeros(_peek_64(data, at)) >= _VALID_BITS:
                at += _VALID_BITS
                if at >= end:
                    return _INVALID
            at += leading_zeros(_peek_64(data, at))
            if (at - start) << k >= 2**32:  # The format forbids this, and it would not fit.
                return _INVALID
            out[i] = ((at - start) << k) + _peek(data, at, k + 1)
            at, i = at + k + 1, i + 1
    # The bit that ends the zeros was read with the remainder. Signs alternate: 0, -1, 1, -2.
    for i in range(len(out)):
        folded = np.uint32(out[i] - (1 << k))
        out[i] = (folded >> 1) ^ -(folded & 1)
    return at


@native
def _take_rice_code(bits: int, k: int) -> tuple[int, int, int]:
    """Return the first code in `bits`, its length, and the bits after it.

    The code is valid only if all of it lies within `bits`.
    """
    zeros = leading_zeros(bits)
    length = zeros + (k + 1)
    rest = bits << (k + 1 & 63) << (zeros & 63)  # The first shift need not wait for `zeros`.
    return (zeros << k) + _top_bits(bits, length), length, rest


@native
def _predict(rows: _Int32s, columns: _Int32s, frames: _Int32s, count: int) -> None:
    """Turn the residuals of `count` frames into samples. Unused lanes work on leftover data."""
    size = order = 0
    for lane in range(count):
        size = max(size, frames[_SIZE * LANES + lane])
        order = max(order, frames[_ORDER * LANES + lane])
    taps = 8 if order <= 8 else 12 if order <= 12 else _MAX_ORDER
    chunk, stride = columns[_MAX_ORDER * LANES :], len(rows) // LANES
    for first in range(0, size, _CHUNK):
        length = min(_CHUNK, size - first)
        for i in range(0, length, LANES):
            transpose_tile(rows, False, first + i, stride, chunk[i * LANES :], LANES)
        _predict_chunk(chunk, first, length, frames, taps)
        for i in range(0, length, LANES):
            transpose_tile(chunk, False, i * LANES, LANES, rows[first + i :], stride)
        for i in range(_MAX_ORDER * LANES):
            columns[i] = columns[_CHUNK * LANES + i]


@vector_code
def _predict_chunk(chunk: Pointer, first: Int, length: Int, frames: Pointer, any_taps: Int) -> None:
    """Add the prediction to each residual in `chunk` [length, LANES], from sample `first` on.

    A sum that wraps at 32 bits moves its sample by 2**17 or more, so `_write_int16` rejects it.
    """

    def row(array: Pointer, index: Int | int) -> IntVector:
        return (array + index * LANES).load_ints()

    for taps in switch(any_taps, (8, 12, _MAX_ORDER)):
        weights = [row(frames, tap) for tap in range(taps)]  # Those past the order are zero.
        shift, order = row(frames, _SHIFT), row(frames, _ORDER)
        for i in loop(0, length):
            products = (weights[tap] * row(chunk, i - 1 - tap) for tap in reversed(range(taps)))
            total = sum(products, next(products))
            # The first `order` samples of a frame are stored as they are.
            prediction = (total >> shift).zero_where_less(first + i, order)
            (chunk + i * LANES).store_ints(row(chunk, i) + prediction)


@native
def _write_int16(samples: _Int32s, wasted: int, out: Shorts) -> bool:
    """Restore the wasted bits and copy the samples. Return False unless all fit in int16."""
    half, combined = 1 << (_SAMPLE_BITS - 1 - wasted), np.uint32(0)
    for i in range(len(out)):
        combined = np.uint32(combined | np.uint32(samples[i] + half))
        out[i] = samples[i] << wasted
    return bool(combined < 2 * half)


@native
def _crc16(data: Bytes, table: Ints) -> int:
    """Return the CRC-16 of `data`, with its two bytes swapped."""
    crc, whole = 0, len(data) - len(data) % _CRC_STEP
    for start in range(0, whole, _CRC_STEP):
        following = 0
        # With unsigned indices, Numba does not test for negative ones.
        for i in range(_CRC_BYTES, _CRC_STEP):
            following ^= table[256 * (_CRC_STEP - 1 - i) + data[np.uint64(start + i)]]
        for i in range(_CRC_BYTES):
            byte = (data[np.uint64(start + i)] ^ (crc >> 8 * i)) & 0xFF
            following ^= table[256 * (_CRC_STEP - 1 - i) + byte]
        crc = following
    for at in range(whole, len(data)):
        crc = table[(crc ^ data[at]) & 0xFF] ^ (crc >> 8)
    return crc


@native
def _top_bits(bits: int, count: int) -> int:
    """Return the highest `count` bits, for a count from 1 to 63."""
    return np.int64(np.uint64(bits) >> np.uint64(-count & 63))  # type: ignore[return-value]


@native
def _peek(data: Bytes, at: int, count: int) -> int:
    """Return the `count` bits at position `at` as an unsigned integer."""
    return (_peek_64(data, at) >> (64 - count)) & ((1 << count) - 1)


@native
def _peek_64(data: Bytes, at: int) -> int:
    """Return 64 bits from position `at`. Only the first `_VALID_BITS` are sure to be valid."""
    return load_big_endian(data, at >> 3) << (at & 7)

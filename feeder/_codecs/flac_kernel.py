"""The native side of flac.py, after RFC 9639.

Positions count bits. Each step returns the next one, or `_BAD`. No step starts past `end`, and none
reads more than `SLACK_BYTES` before it checks that again.

Each sample is predicted from those before it, but frames are independent. So the residuals of
`LANES` frames are read one frame after another, and then all are predicted at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from feeder._codecs.audio_info import FLAC_SLACK_BYTES
from feeder._core.arrays import Bytes, Floats, Ints, Ints2D, Shorts
from feeder._dsp.kernel import crc
from feeder._dsp.kernel.tables import aligned_zeros
from feeder._dsp.kernel.transposing import turn_tile
from feeder._jit.compiler import native
from feeder._jit.vectors import LANES, Int, Pointer, loop, switch, vector_code

_Int32s = NDArray[np.int32]

_BAD = 2**62
_WORD = ir.IntType(64)
_SURE_BITS = 57  # of a word that is loaded at any bit
_MARK = int.from_bytes(b"fLaC", "big")
_LARGEST_FRAME_AT, _RATE_AT = 80, 144  # in the stream's first block of metadata
_LARGEST_FRAME = 2**14  # of the streamable subset. Each reading thread keeps room for `LANES`
_SAMPLE_BITS = 16
_MAX_ORDER = 32
_RUN = 256  # samples of each frame that are predicted at a time, within the level 1 cache
# The rows of `Work.frames` that follow the weights.
_SHIFT, _ORDER, _SIZE, _WASTED = range(_MAX_ORDER, _MAX_ORDER + 4)
_FIXED_WEIGHTS = np.array(
    [[0, 0, 0, 0], [1, 0, 0, 0], [2, -1, 0, 0], [3, -3, 1, 0], [4, -6, 4, -1]]
)


class Work(NamedTuple):
    """One thread's working memory, which native code views as int32."""

    rows: Floats  # [LANES, pitch]: each frame's residuals, and then its samples
    columns: Floats  # [_MAX_ORDER + _RUN, LANES]: a run of them, after the samples that precede it
    frames: Floats  # [_WASTED + 1, LANES]: what each frame says of itself


def work() -> Work:
    sizes = _pitch(_LARGEST_FRAME), _MAX_ORDER + _RUN, _WASTED + 1
    return Work(*(aligned_zeros(LANES * n) for n in sizes))


def decode_streams(data: Bytes, streams: Ints2D, crcs: Ints, work: Work, out: Shorts) -> bool:
    for i in range(len(streams)):
        start, length, rate, frames, at = streams[i]
        stream, samples = data[start:][: length + FLAC_SLACK_BYTES], out[at:][:frames]
        if length < 0 or len(stream) != length + FLAC_SLACK_BYTES or len(samples) != frames:
            return False
        for place in range(length, len(stream)):
            stream[place] = 0
        if not (_is_as_expected(stream, rate, frames) and _decode(stream, crcs, work, samples)):
            return False
    return True


@native
def _pitch(largest_frame: int) -> int:
    return (-(-largest_frame // 16) | 1) * 16  # an odd number of cache lines, to use all sets


@native
def _is_as_expected(data: Bytes, rate: int, frames: int) -> bool:
    """The bits between the rate and the length hold the channels and a sample's bits, less one."""
    return (
        _bits(data, 0, 32) == _MARK
        and _bits(data, _RATE_AT, 20) == rate
        and _bits(data, _RATE_AT + 20, 8) == _SAMPLE_BITS - 1
        and _bits(data, _RATE_AT + 28, 36) == frames
    )


@native
def _decode(data: Bytes, crcs: Ints, work: Work, out: Shorts) -> bool:
    end = 8 * (len(data) - FLAC_SLACK_BYTES)
    pitch = _pitch(min(_bits(data, _LARGEST_FRAME_AT, 16), _LARGEST_FRAME))
    rows, frames = work.rows[: LANES * pitch].view(np.int32), work.frames.view(np.int32)
    at, is_last = 32, 0
    while not is_last and at < end:  # metadata
        is_last = _bits(data, at, 1)
        at += 32 + 8 * _bits(data, at + 8, 24)
    while len(out):
        count, left = 0, len(out)
        while count < LANES and left:
            first = at
            if at >= end:
                return False
            at, size = _frame_header(data, at)
            if at >= end or size > min(left, pitch):
                return False
            at = _subframe(data, at, end, rows[count * pitch :][:size], frames[count::LANES])
            at = (at + 7) // 8 * 8 + 16
            # A frame that ends in its own checksum leaves no remainder.
            if at > end or crc.update(0, data[first // 8 : at // 8], crcs):
                return False
            count, left = count + 1, left - size
        _predict(rows, work.columns.view(np.int32), frames, count)
        for lane in range(count):
            size, wasted = frames[_SIZE * LANES + lane], frames[_WASTED * LANES + lane]
            if not _narrow(rows[lane * pitch :], wasted, out[:size]):
                return False
            out = out[size:]
    return True


@native
def _frame_header(data: Bytes, at: int) -> tuple[int, int]:
    """And the frame's number of samples."""
    size, rate = _bits(data, at + 16, 4), _bits(data, at + 20, 4)
    form = _bits(data, at + 24, 8)  # mono, and 16 bits or as the stream says
    if _bits(data, at, 15) != 0x7FFC or (form != 0 and form != 8) or not size or rate == 15:
        return _BAD, 0
    at += 32
    at += 8 * max(_leading_zeros(~(_bits(data, at, 8) << 56)), 1)  # its number, as in UTF-8
    if size == 6 or size == 7:
        width = 8 * (size - 5)
        size, at = _bits(data, at, width) + 1, at + width
    else:
        size = 192 if size == 1 else 144 << size if size < 6 else 1 << size
    return at + (8 if rate == 12 else 16 if rate > 12 else 0) + 8, size


@native
def _subframe(data: Bytes, at: int, end: int, samples: _Int32s, frame: _Int32s) -> int:
    """Fill `samples` with all that is stored, and `frame` with how to predict the rest."""
    kind, has_wasted = _bits(data, at, 7), _bits(data, at + 7, 1)
    wasted = has_wasted * (_leading_zeros(_word(data, at + 8)) + 1)  # zero bits that all lack
    at, width, size = at + 8 + wasted, _SAMPLE_BITS - wasted, len(samples)
    is_fixed, is_linear = 8 <= kind <= 12, 32 <= kind < 64
    order = kind - 8 if is_fixed else kind - 31 if is_linear else 0
    if width < 1 or order > size or not (is_fixed or is_linear or kind <= 1):
        return _BAD
    for i in range(_MAX_ORDER):
        frame[i] = _FIXED_WEIGHTS[order, i] if is_fixed and i < order else 0
    frame[_SHIFT], frame[_ORDER], frame[_SIZE], frame[_WASTED] = 0, order, size, wasted
    if kind <= 1:
        stored = size if kind else 1
        at = _plain(data, at, end, width, samples[:stored])
        for i in range(stored, size):
            samples[i] = samples[0]
        return at
    at = _plain(data, at, end, width, samples[:order])
    if at >= end:
        return _BAD
    if is_linear:
        precision, frame[_SHIFT] = _bits(data, at, 4) + 1, _bits(data, at + 4, 5)
        if precision == 16 or frame[_SHIFT] >= 16:
            return _BAD
        at = _plain(data, at + 9, end, precision, frame[:order])
    return _residuals(data, at, end, samples, order)


@native
def _residuals(data: Bytes, at: int, end: int, samples: _Int32s, order: int) -> int:
    if at >= end:
        return _BAD
    method, levels = _bits(data, at, 2), _bits(data, at + 2, 4)
    each, width = len(samples) >> levels, 4 + method
    if method > 1 or each << levels != len(samples) or each < order:
        return _BAD
    at += 6
    for partition in range(1 << levels):
        if at >= end:
            return _BAD
        out = samples[max(partition * each, order) : (partition + 1) * each]
        parameter = _bits(data, at, width)
        if parameter == (1 << width) - 1:
            at = _plain(data, at + width + 5, end, _bits(data, at + width, 5), out)
        else:
            at = _rice(data, at + width, end, parameter, out)
    return at


@native
def _plain(data: Bytes, at: int, end: int, width: int, out: _Int32s) -> int:
    if at + width * len(out) > end:
        return _BAD
    for i in range(len(out)):
        out[i] = _word(data, at + width * i) >> (64 - width) if width else 0
    return at + width * len(out)


@native
def _rice(data: Bytes, at: int, end: int, k: int, out: _Int32s) -> int:
    i = 0
    while i < len(out):
        if at >= end:
            return _BAD
        word = _word(data, at) | _top(_word(data, at + 32), 32)
        while i + 3 <= len(out) and at < end:
            # Three codes at a time, topped up from a load that does not wait for them.
            following = _word(data, at + 64)
            a, first, word = _rice_code(word, k)
            b, second, word = _rice_code(word, k)
            c, third, word = _rice_code(word, k)
            used = first + second + third
            if used > _SURE_BITS:
                break
            out[np.uint64(i)], out[np.uint64(i + 1)], out[np.uint64(i + 2)] = a, b, c
            at, i, word = at + used, i + 3, word | _top(following, used)
        if i < len(out):
            start = at
            while _leading_zeros(_word(data, at)) >= _SURE_BITS:
                at += _SURE_BITS
                if at >= end:
                    return _BAD
            at += _leading_zeros(_word(data, at))
            if (at - start) << k >= 2**32:  # the format forbids it, and it would not fit
                return _BAD
            out[i] = ((at - start) << k) + _bits(data, at, k + 1)
            at, i = at + k + 1, i + 1
    # The bit that ends the zeros was read with the remainder. Signs alternate: 0, -1, 1, -2.
    for i in range(len(out)):
        folded = np.uint32(out[i] - (1 << k))
        out[i] = (folded >> 1) ^ -(folded & 1)
    return at


@native
def _rice_code(word: int, k: int) -> tuple[int, int, int]:
    """The code at the top of `word` if it lies whole in it, its length, and the bits after it."""
    zeros = _leading_zeros(word)
    length = zeros + (k + 1)
    rest = word << (k + 1 & 63) << (zeros & 63)  # the first shift need not wait for the count
    return (zeros << k) + _top(word, length), length, rest


@native
def _predict(rows: _Int32s, columns: _Int32s, frames: _Int32s, count: int) -> None:
    """Turn the residuals of `count` frames into samples. Other lanes work on what is left there."""
    size = order = 0
    for lane in range(count):
        size = max(size, frames[_SIZE * LANES + lane])
        order = max(order, frames[_ORDER * LANES + lane])
    taps = 8 if order <= 8 else 12 if order <= 12 else _MAX_ORDER
    run, pitch = columns[_MAX_ORDER * LANES :], len(rows) // LANES
    for first in range(0, size, _RUN):
        length = min(_RUN, size - first)
        for i in range(0, length, LANES):
            turn_tile(rows, False, first + i, pitch, run[i * LANES :], LANES)
        _predict_run(run, first, length, frames, taps)
        for i in range(0, length, LANES):
            turn_tile(run, False, i * LANES, LANES, rows[first + i :], pitch)
        for i in range(_MAX_ORDER * LANES):
            columns[i] = columns[_RUN * LANES + i]


@vector_code
def _predict_run(run: Pointer, first: Int, length: Int, frames: Pointer, any_taps: Int) -> None:
    """A sum that wraps at 32 bits moves its sample by 2**17 or more, so `_narrow` refuses it."""
    builder, vector = run.builder, ir.VectorType(run.element, LANES)

    def row(array: Pointer, index: Int | int) -> Any:
        return (array + index * LANES).of(vector).pointer

    def load(array: Pointer, index: Int | int) -> Any:
        return builder.load(row(array, index), align=4)

    for taps in switch(any_taps, (8, 12, _MAX_ORDER)):
        weights = [load(frames, tap) for tap in range(taps)]  # those past the order are zero
        shift, order = load(frames, _SHIFT), load(frames, _ORDER)
        for i in loop(0, length):
            total = vector(None)
            for tap in reversed(range(taps)):
                total = builder.add(total, builder.mul(weights[tap], load(run, i - 1 - tap)))
            place = builder.insert_element(
                vector(None), builder.trunc((first + i).value, run.element), run.element(0)
            )
            is_stored = builder.icmp_signed(
                "<", builder.shuffle_vector(place, place, vector(None)), order
            )
            guess = builder.select(is_stored, vector(None), builder.ashr(total, shift))
            builder.store(builder.add(load(run, i), guess), row(run, i), align=4)


@native
def _narrow(samples: _Int32s, wasted: int, out: Shorts) -> bool:
    """False unless all of them fit."""
    half, beyond = 1 << (_SAMPLE_BITS - 1 - wasted), np.uint32(0)
    for i in range(len(out)):
        beyond = np.uint32(beyond | np.uint32(samples[i] + half))
        out[i] = samples[i] << wasted
    return bool(beyond < 2 * half)


@native
def _top(word: int, count: int) -> int:
    """The first 1 to 63 bits."""
    return np.int64(np.uint64(word) >> np.uint64(-count & 63))  # type: ignore[return-value]


@native
def _bits(data: Bytes, at: int, count: int) -> int:
    return (_word(data, at) >> (64 - count)) & ((1 << count) - 1)


@native
def _word(data: Bytes, at: int) -> int:
    """64 bits, of which `_SURE_BITS` at least are the stream's."""
    return _load_big_endian(data, at >> 3) << (at & 7)


def _type_load(context: Any, data: Any, byte: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = context.make_array(data)(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(start, [values[1]]), _WORD.as_pointer())
        return builder.bswap(builder.load(address, align=1))

    return types.int64(data, types.int64), generate


def _type_zeros(context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ctlz(values[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


_load_big_endian: Callable[[Bytes, int], int] = intrinsic(_type_load)
_leading_zeros: Callable[[int], int] = intrinsic(_type_zeros)

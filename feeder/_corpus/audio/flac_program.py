"""The native side of flac.py, after RFC 9639.

Positions count bits. Each step returns the next one, or `_BAD`. No step starts past `end`, and none
reads more than `SLACK_BYTES` before it checks that again.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feeder._corpus.audio.flac import MAX_ORDER, SLACK_BYTES
from feeder._dsp.arrays import Bytes, Ints, Shorts
from feeder._dsp.kernel.compiler import native

_BAD = 2**62
_WORD = ir.IntType(64)
_SURE_BITS = 57  # of a word that is loaded at any bit
_SAMPLE_BITS = 16
_FIXED_WEIGHTS = np.array(
    [[0, 0, 0, 0], [1, 0, 0, 0], [2, -1, 0, 0], [3, -3, 1, 0], [4, -6, 4, -1]]
)


def decode_stream(
    data: Bytes, crcs: Ints, block: Ints, weights: Ints, out: Shorts, is_decoded: Ints
) -> None:
    end = 8 * (len(data) - SLACK_BYTES)
    at, is_last = 32, 0
    while not is_last and at < end:  # metadata
        is_last = _bits(data, at, 1)
        at += 32 + 8 * _bits(data, at + 8, 24)
    done = 0
    while done < len(out):
        first = at
        if at >= end:
            return
        at, size = _frame_header(data, at)
        if at >= end or size > len(out) - done:
            return
        at, wasted = _subframe(data, at, end, block, size, weights)
        at = (at + 7) // 8 * 8 + 16
        if at > end or _crc(data[first // 8 : at // 8], crcs):
            return
        samples, target, beyond = block[MAX_ORDER:], out[done:], 0
        for i in range(size):
            sample = samples[i] << wasted
            beyond |= (sample + 32768) >> _SAMPLE_BITS
            target[i] = sample
        if beyond:
            return
        done += size
    is_decoded[0] = 1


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
def _subframe(
    data: Bytes, at: int, end: int, block: Ints, size: int, weights: Ints
) -> tuple[int, int]:
    """Samples into `block` from `MAX_ORDER` on. Also returns the zero bits that they all lack."""
    kind, has_wasted = _bits(data, at, 7), _bits(data, at + 7, 1)
    wasted = has_wasted * (_leading_zeros(_word(data, at + 8)) + 1)
    at, width, samples = at + 8 + wasted, _SAMPLE_BITS - wasted, block[MAX_ORDER:]
    is_fixed, is_linear = 8 <= kind <= 12, 32 <= kind < 64
    order = kind - 8 if is_fixed else kind - 31 if is_linear else size if kind else 1
    if width < 1 or order > size or not (is_fixed or is_linear or kind <= 1):
        return _BAD, 0
    at = _plain(data, at, end, width, samples[:order])
    if kind <= 1:
        for i in range(order, size):
            samples[i] = samples[0]
        return at, wasted
    if at >= end:
        return _BAD, 0
    shift = 0
    for i in range(MAX_ORDER):
        weights[i] = _FIXED_WEIGHTS[order, i] if is_fixed and i < order else 0
    if is_linear:
        precision, shift = _bits(data, at, 4) + 1, _bits(data, at + 4, 5)
        if precision == 16 or shift >= 16:
            return _BAD, 0
        at = _plain(data, at + 9, end, precision, weights[:order])
    at = _residuals(data, at, end, samples[:size], order)
    if order <= 8:
        _predict_8(block, order, size, weights, shift)
    elif order <= 12:
        _predict_12(block, order, size, weights, shift)
    else:
        _predict_32(block, order, size, weights, shift)
    return at, wasted


@native
def _residuals(data: Bytes, at: int, end: int, samples: Ints, order: int) -> int:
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
def _plain(data: Bytes, at: int, end: int, width: int, out: Ints) -> int:
    if at + width * len(out) > end:
        return _BAD
    for i in range(len(out)):
        out[i] = _word(data, at + width * i) >> (64 - width) if width else 0
    return at + width * len(out)


@native
def _rice(data: Bytes, at: int, end: int, k: int, out: Ints) -> int:
    i = 0
    while i < len(out):
        if at >= end:
            return _BAD
        word = _word(data, at)
        # Three codes from one load, which is what each would otherwise wait for.
        a, first = _rice_code(word, k)
        b, second = _rice_code(word << (first & 63), k)
        c, third = _rice_code(word << ((first + second) & 63), k)
        if first + second + third <= _SURE_BITS and i + 3 <= len(out):
            out[np.uint64(i)], out[np.uint64(i + 1)], out[np.uint64(i + 2)] = a, b, c
            at, i = at + first + second + third, i + 3
            continue
        start = at
        while _leading_zeros(_word(data, at)) >= _SURE_BITS:
            at += _SURE_BITS
            if at >= end:
                return _BAD
        at += _leading_zeros(_word(data, at))
        out[i] = _unfold(((at - start - 1) << k) + _bits(data, at, k + 1))
        at, i = at + k + 1, i + 1
    return at


@native
def _rice_code(word: int, k: int) -> tuple[int, int]:
    """The value and the length of the code at the top of `word`, if it lies whole in it."""
    zeros = _leading_zeros(word)
    length = zeros + k + 1
    # The bit that ends the zeros is read with the remainder, and counts as one of them.
    low: Any = np.int64(np.uint64(word) >> np.uint64(-length & 63))
    return _unfold(((zeros - 1) << k) + low), length


@native
def _unfold(value: int) -> int:
    return (value >> 1) ^ -(value & 1)


def _predictor(taps: int) -> Callable[[Ints, int, int, Ints, int], None]:
    """With a fixed number of taps the inner loop unrolls. Those past the order weigh nothing."""

    def predict(block: Ints, order: int, size: int, weights: Ints, shift: int) -> None:
        last = block[MAX_ORDER + order - 1]
        for i in range(MAX_ORDER + order, MAX_ORDER + size):
            total = 0
            for tap in range(taps - 1, 0, -1):
                total += weights[tap] * block[np.uint64(i - 1 - tap)]
            last = block[np.uint64(i)] + ((total + weights[0] * last) >> shift)
            block[np.uint64(i)] = last

    return native(predict)


_predict_8, _predict_12, _predict_32 = map(_predictor, (8, 12, MAX_ORDER))


@native
def _crc(frame: Bytes, tables: Ints) -> int:
    """Zero for a frame that ends in its own checksum."""
    crc, words = 0, len(frame) // 8
    for i in range(words):
        word, crc = _word(frame, 64 * i) ^ (crc << 48), 0
        for byte in range(8):
            crc ^= tables[256 * byte + ((word >> 8 * byte) & 255)]
    for i in range(8 * words, len(frame)):
        crc = (crc << 8 & 0xFFFF) ^ tables[(crc >> 8) ^ frame[i]]
    return crc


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

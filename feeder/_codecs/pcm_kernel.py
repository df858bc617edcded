"""The kernel of pcm.py: it converts interleaved samples of any format to mono."""

import numpy as np

from feeder._codecs.audio_info import SAMPLE_BYTES
from feeder._core.arrays import Bytes, Floats, Ints, Ints2D
from feeder._jit.compiler import native
from feeder._jit.vectors import (
    LANES,
    FloatVector,
    Int,
    Pointer,
    VectorVariable,
    loop,
    switch,
    vector_code,
)

_FORMATS = [each.decode() for each in SAMPLE_BYTES]
_SIZES = tuple(SAMPLE_BYTES.values())
_IS_FLOAT = tuple("f" in each for each in _FORMATS)
_LITTLE_INT16, _BIG_INT16 = _FORMATS.index("<i2"), _FORMATS.index(">i2")


def decode_all(memory: Bytes, jobs: Ints2D, block: Floats, sizes: Ints) -> None:
    """Decode each job, and write the size of its samples. `block` is scratch memory."""
    for i in range(len(jobs)):
        data_at, out_at, _, frames, _, channels, channel, format_ = jobs[i]
        data, channel = memory[data_at:], 0 if channels == 1 else channel
        if channel >= 0 and format_ in (_LITTLE_INT16, _BIG_INT16):
            if data_at != out_at:
                out = memory[out_at : out_at + 2 * frames]
                _pick_int16(data[2 * channel :], channels, int(format_ == _BIG_INT16), out)
            sizes[i] = 2
        else:
            floats = memory[out_at : out_at + 4 * frames].view(np.float32)
            _convert_and_mix(data, format_, channels, channel, block, floats)
            is_finite = not _IS_FLOAT[format_] or _zero_if_finite(floats, frames) == 0
            sizes[i] = 4 if is_finite else 0


@native
def _pick_int16(data: Bytes, channels: int, low_byte: int, out: Bytes) -> None:
    for i in range(len(out) // 2):
        out[2 * i] = data[2 * i * channels + low_byte]
        out[2 * i + 1] = data[2 * i * channels + 1 - low_byte]


@native
def _convert_and_mix(
    data: Bytes, format_: int, channels: int, channel: int, block: Floats, out: Floats
) -> None:
    if channels == 1:
        _convert(data, format_, out, len(out))
        return
    step = (len(block) - 2 * LANES) // channels
    first, count = (0, channels) if channel < 0 else (channel, 1)
    for start in range(0, len(out), step):
        mono = out[start : start + step]
        _convert(data[start * channels * _SIZES[format_] :], format_, block, len(mono) * channels)
        if count == 2:
            _mix_stereo(block, mono, len(mono))
            continue
        for frame in range(len(mono)):
            total = block[frame * channels + first]
            for other in range(1, count):
                total += block[frame * channels + other]
            mono[frame] = total / np.float32(count)


@vector_code
def _convert(data: Pointer, any_format: Int, out: Pointer, count: Int) -> None:
    """Convert `count` samples to float32 with full scale at 1."""
    for number in switch(any_format, range(len(_FORMATS))):
        order, kind, size = _FORMATS[number][0], _FORMATS[number][1], _SIZES[number]
        scale = 1 if kind == "f" else 2.0 ** (1 - 8 * max(size, 4))
        for i in loop(0, count, LANES):
            values = (data + i * size).load_packed(size, kind == "f", order == ">")
            (out + i).store_first(count - i, values * scale)


@vector_code
def _mix_stereo(pairs: Pointer, out: Pointer, count: Int) -> None:
    for i in loop(0, count, LANES):
        low, high = (pairs + i * 2).load(), (pairs + i * 2 + LANES).load()
        left, right = (low.shuffle(high, range(side, 2 * LANES, 2)) for side in (0, 1))
        (out + i).store_first(count - i, (left + right) * 0.5)


@vector_code
def _zero_if_finite(samples: Pointer, count: Int) -> FloatVector:
    total = VectorVariable(samples)
    for i in loop(0, count, LANES):
        values = (samples + i).load_first(count - i)
        total.set(total.get() + (values - values))
    return total.get().reduce(FloatVector.__add__)

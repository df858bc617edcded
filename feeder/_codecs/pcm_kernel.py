"""The kernel of pcm.py: it converts interleaved samples of any format to mono.

The other decoders use its functions too, on the samples that they have decoded.
"""

import numpy as np

from feeder._codecs.audio_info import SAMPLE_BYTES
from feeder._codecs.jobs import FLOAT32, INT16, NOT_FINITE, PCM_CODECS, PENDING, STATUS, DecodeJob
from feeder._core.arrays import Bytes, Floats, Ints2D
from feeder._jit.compiler import native
from feeder._jit.foreign import as_record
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


MIX_SLACK = 2 * LANES
"""`mix_down` may read this many floats after the samples."""


def decode_all(memory: Bytes, jobs: Ints2D, block: Floats) -> None:
    """Decode the uncompressed jobs. `block` is scratch memory."""
    for i in range(len(jobs)):
        job = as_record(DecodeJob, jobs[i])
        if job.status != PENDING or job.codec >= PCM_CODECS:
            continue
        data, out = memory[job.data_at :], memory[job.out_at :]
        if is_one_channel(job) and job.codec in (_LITTLE_INT16, _BIG_INT16):
            if job.data_at != job.out_at:
                pick_int16(data, job, int(job.codec == _BIG_INT16), out[: 2 * job.frames])
            jobs[i, STATUS] = INT16
        else:
            floats = out[: 4 * job.frames].view(np.float32)
            _convert_and_mix(data, job, block, floats)
            is_good = not _IS_FLOAT[job.codec] or is_finite(floats)
            jobs[i, STATUS] = FLOAT32 if is_good else NOT_FINITE


@native
def is_one_channel(job: DecodeJob) -> bool:
    """Whether the job needs no mean, so that 16-bit samples can stay as they are."""
    return job.channels == 1 or job.channel >= 0


@native
def pick_int16(data: Bytes, job: DecodeJob, low_byte: int, out: Bytes) -> None:
    """Fill `out` with the job's channel of interleaved 16-bit samples."""
    own = data[2 * max(job.channel, 0) :]
    for i in range(len(out) // 2):
        out[2 * i] = own[2 * i * job.channels + low_byte]
        out[2 * i + 1] = own[2 * i * job.channels + 1 - low_byte]


@native
def mix_down(block: Floats, job: DecodeJob, out: Floats) -> None:
    """Fill `out` with the job's channel of interleaved samples, or with the mean of all."""
    first, count = (0, job.channels) if job.channel < 0 else (job.channel, 1)
    if job.channels == 1:
        for frame in range(len(out)):
            out[frame] = block[frame]
    elif count == 2:
        _mix_stereo(block, out, len(out))
    else:
        for frame in range(len(out)):
            total = block[frame * job.channels + first]
            for other in range(1, count):
                total += block[frame * job.channels + other]
            out[frame] = total / np.float32(count)


@native
def is_finite(samples: Floats) -> bool:
    return bool(_zero_if_finite(samples, len(samples)) == 0)


@native
def _convert_and_mix(data: Bytes, job: DecodeJob, block: Floats, out: Floats) -> None:
    if job.channels == 1:
        _convert(data, job.codec, out, len(out))
        return
    step, frame_bytes = (len(block) - MIX_SLACK) // job.channels, job.channels * _SIZES[job.codec]
    for start in range(0, len(out), step):
        mono = out[start : start + step]
        _convert(data[start * frame_bytes :], job.codec, block, len(mono) * job.channels)
        mix_down(block, job, mono)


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

"""The decoder for uncompressed (PCM) samples. The compiled code is in pcm_kernel.py."""

from collections.abc import Callable

import numpy as np

from feeder._codecs.audio_info import AudioHeader
from feeder._codecs.jobs import (
    CODEC,
    CODEC_IDS,
    NOT_FINITE,
    PCM_CODECS,
    SLACK_BYTES,
    STATUS,
    DecodeJob,
)
from feeder._core.arrays import Audio, Bytes, Floats, Ints2D
from feeder._core.once import once
from feeder._io.source import BadDataError, ByteSource

INT16 = b"<i2"
FLOAT_IDS = frozenset({b"<f4", b">f4", b"<f8", b">f8"})

_CHECK_BLOCK_SAMPLES = 1 << 20
_BLOCK_FLOATS = 4096  # The kernel converts this many samples at a time, within the level 1 cache.


def decode_all(memory: Bytes, jobs: Ints2D) -> None:
    """Convert and mix down the samples of the uncompressed jobs."""
    if min(jobs[:, CODEC].tolist()) < PCM_CODECS:
        _load_kernel()(memory, jobs, np.empty(_BLOCK_FLOATS, np.float32))


@once
def _load_kernel() -> Callable[[Bytes, Ints2D, Floats], None]:
    from feeder._codecs import pcm_kernel
    from feeder._jit.compiler import compile_kernel

    return compile_kernel(pcm_kernel.decode_all)


def to_mono(samples: Audio, channel: int) -> Audio:
    """Take one channel of float32 [frames, channels], or with -1 their mean, and check it."""
    frames, channels = samples.shape
    out, slack = np.empty(frames, np.float32), np.empty(SLACK_BYTES // 4, np.float32)
    memory, codec = np.concatenate([out, samples, slack], axis=None), CODEC_IDS.index(b"<f4")
    job = DecodeJob(out.nbytes, samples.nbytes, 0, frames, 0, channels, channel, codec, 0, frames)
    decode_all(memory.view(np.uint8), jobs := np.array([job], np.int64))
    if jobs[0, STATUS] == NOT_FINITE:
        raise not_finite_error()
    return memory[:frames]


def to_float(values: Audio) -> Audio:
    """Convert samples of any type to float32, with full scale at 1."""
    with np.errstate(over="ignore", invalid="ignore"):
        samples = values.astype(np.float32, copy=False)
    if values.dtype.kind == "u":
        samples -= 128
    if values.dtype.kind != "f":
        samples *= np.float32(2.0 ** (1 - 8 * values.itemsize))
    return samples


def not_finite_error() -> BadDataError:
    return BadDataError("non-finite samples (NaN or infinity)")


def check_finite(samples: Audio) -> None:
    if not np.isfinite(samples).all():
        raise not_finite_error()


def check_all_finite(source: ByteSource, header: AudioHeader) -> None:
    """Find NaN at indexing, while the clip can still be skipped, and not in the middle of a run."""
    total = header.frames * header.channels
    for start in range(0, total, _CHECK_BLOCK_SAMPLES):
        values = np.empty(min(_CHECK_BLOCK_SAMPLES, total - start), header.codec.decode())
        source.read_into(values.view(np.uint8), header.header_bytes + start * values.itemsize)
        check_finite(to_float(values))

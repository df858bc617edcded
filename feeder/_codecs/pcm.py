"""Reads uncompressed (PCM) samples straight from their offset in a file."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.audio_info import SAMPLE_BYTES, AudioInfo
from feeder._core.arrays import Audio, Bytes, Ints, Ints2D
from feeder._core.once import once
from feeder._core.stopwatch import Stopwatch
from feeder._dsp.arrays import MAX_LANES
from feeder._io.source import BadDataError, ByteSource

INT16 = b"<i2"
FLOAT_IDS = frozenset({b"<f4", b">f4", b"<f8", b">f8"})
FORMAT_BYTES = np.array(list(SAMPLE_BYTES.values()))
SLACK_BYTES = 128
"""Room after the bytes of a job, which the kernel reads in whole vectors."""

_FORMAT_IDS = np.array(list(SAMPLE_BYTES))
_CHECK_BLOCK_SAMPLES = 1 << 20
_BLOCK_FLOATS = 4096  # The kernel converts this many samples at a time, within the level 1 cache.


def format_numbers(codec_ids: NDArray[np.bytes_]) -> Ints:
    """Return the position of each id in `SAMPLE_BYTES`, or -1 if the audio is compressed."""
    numbers = _FORMAT_IDS[:-1].searchsorted(codec_ids)
    return np.where(_FORMAT_IDS[numbers] == codec_ids, numbers, -1)


def decode_all(memory: Bytes, jobs: Ints2D) -> Ints:
    """Convert and mix down the samples of many clips. batch.py describes the arguments."""
    sizes = np.zeros(len(jobs), np.int64)
    _load_kernel()(memory, jobs, np.empty(_BLOCK_FLOATS + 2 * MAX_LANES, np.float32), sizes)
    return sizes


@once
def _load_kernel() -> Callable[..., None]:
    from feeder._codecs import pcm_kernel
    from feeder._jit.compiler import compile_kernel

    return compile_kernel(pcm_kernel.decode_all)


def decode(
    source: ByteSource, info: AudioInfo, start: int, frames: int, stopwatch: Stopwatch | None
) -> Audio:
    frame_bytes = SAMPLE_BYTES[info.codec] * info.channels
    raw = np.empty(frames * frame_bytes, np.uint8)
    source.read_into(raw, info.header_bytes + start * frame_bytes)
    if stopwatch:
        stopwatch.lap("disk")
    return _to_samples(raw, info)


def to_float(values: Audio) -> Audio:
    """Convert samples of any type to float32, with full scale at 1."""
    with np.errstate(over="ignore", invalid="ignore"):
        samples = values.astype(np.float32, copy=False)
    if values.dtype.kind == "u":
        samples -= 128
    if values.dtype.kind != "f":
        samples *= np.float32(2.0 ** (1 - 8 * values.itemsize))
    return samples


def check_finite(samples: Audio) -> None:
    if not np.isfinite(samples).all():
        raise BadDataError("non-finite samples (NaN or infinity)")


def check_all_finite(source: ByteSource, info: AudioInfo) -> None:
    """Find NaN at indexing, while the clip can still be skipped, and not in the middle of a run."""
    step = _CHECK_BLOCK_SAMPLES // info.channels
    for start in range(0, info.frames, step):
        check_finite(decode(source, info, start, min(step, info.frames - start), None))


def _to_samples(raw: Bytes, info: AudioInfo) -> Audio:
    """Convert bytes to [frames, channels]: int16 for 16-bit audio, and float32 for all other."""
    order, kind, width = map(chr, info.codec)
    if width == "3":
        widened = np.zeros((len(raw) // 3, 4), np.uint8)
        widened[:, slice(1, 4) if order == "<" else slice(0, 3)] = raw.reshape(-1, 3)
        raw, width = widened, "4"
    values = raw.view(order + kind + width).reshape(-1, info.channels)
    return values.astype(np.int16, copy=False) if width == "2" else to_float(values)

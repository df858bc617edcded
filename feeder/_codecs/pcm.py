"""Reads uncompressed (PCM) samples straight from their offset in a file."""

import numpy as np

from feeder._codecs.audio_info import AudioInfo
from feeder._core.arrays import Audio, Bytes
from feeder._core.stopwatch import Stopwatch
from feeder._io.source import BadDataError, ByteSource

INT16 = b"<i2"
SAMPLE_BYTES = {
    order + kind: int(kind[1:])
    for order in (b"<", b">")
    for kind in (b"u1", b"i2", b"i3", b"i4", b"i8", b"f4", b"f8")
}
"""The size of one sample, for each codec id of uncompressed audio."""
FLOAT_IDS = frozenset({b"<f4", b">f4", b"<f8", b">f8"})

_CHECK_BLOCK_SAMPLES = 1 << 20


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

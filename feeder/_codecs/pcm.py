"""Plain samples, read straight from their place in a file."""

import numpy as np

from feeder._codecs.audio_info import AudioInfo
from feeder._core.arrays import Audio
from feeder._io.source import BadDataError, read_into

INT16 = b"<i2"
CODECS = {
    order + kind: int(kind[1:])
    for order in (b"<", b">")
    for kind in (b"u1", b"i2", b"i3", b"i4", b"i8", b"f4", b"f8")
}
"""Bytes per sample."""


def fetch(descriptor: int, layout: AudioInfo, start: int, frames: int) -> Audio:
    """The bytes of `frames` frames."""
    frame_bytes = CODECS[layout.codec] * layout.channels
    raw = np.empty(frames * frame_bytes, np.uint8)
    read_into(descriptor, raw, layout.offset + layout.header + start * frame_bytes)
    return raw


def convert(raw: Audio, layout: AudioInfo) -> Audio:
    """Bytes to samples [frames, channels]."""
    order, kind, width = map(chr, layout.codec)
    if width == "3":
        widened = np.zeros((len(raw) // 3, 4), np.uint8)
        widened[:, slice(1, 4) if order == "<" else slice(0, 3)] = raw.reshape(-1, 3)
        raw, width = widened, "4"
    values = raw.view(order + kind + width).reshape(-1, layout.channels)
    return values.astype(np.int16, copy=False) if width == "2" else to_float(values)


def to_float(values: Audio) -> Audio:
    """Samples of any type as float32, with full scale at 1."""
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

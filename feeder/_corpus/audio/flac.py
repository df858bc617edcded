"""Whole files of 16-bit mono FLAC, as speech corpora have them, faster than libsndfile reads them.

It gives samples only for a stream whose every checksum holds. Anything else is left to libsndfile,
which also says what is wrong.
"""

import functools
import threading
from collections.abc import Callable

import numpy as np

from feeder._corpus.audio.files import Extent
from feeder._corpus.audio.layout import Layout, Samples
from feeder._dsp.arrays import Ints
from feeder._once import once
from feeder._stopwatch import Stopwatch

MAX_ORDER = 32
MAX_BLOCK = 2**16
SLACK_BYTES = 64  # zeros after the stream, which a read of bits may touch before it is checked

_MAX_BYTES = 2**26
_STREAM_INFO = slice(18, 26)

_of_thread = threading.local()


def decode(extent: Extent, layout: Layout, stopwatch: Stopwatch | None) -> Samples | None:
    """[frames, 1], or None."""
    if layout.channels != 1 or extent.length > _MAX_BYTES:
        return None
    head = extent.read(0, _STREAM_INFO.stop)
    # Rate, channels less one, bits less one, and the number of samples.
    stated = (layout.sample_rate << 44 | 15 << 36 | layout.frames).to_bytes(8, "big")
    if head[:4] != b"fLaC" or head[_STREAM_INFO] != stated:
        return None
    data = np.empty(extent.length + SLACK_BYTES, np.uint8)
    data[extent.length :] = 0
    extent.read_all_into(data[: extent.length])
    if stopwatch:
        stopwatch.lap("disk")
    if not hasattr(_of_thread, "block"):
        _of_thread.block = np.zeros(MAX_ORDER + MAX_BLOCK, np.int64)
    samples = np.empty((layout.frames, 1), np.int16)
    is_decoded, weights = np.zeros(1, np.int64), np.empty(MAX_ORDER, np.int64)
    _program()(data, _crc_tables(), _of_thread.block, weights, samples.reshape(-1), is_decoded)
    return samples if is_decoded[0] else None


@once
def _program() -> Callable[..., None]:
    from feeder._corpus.audio import flac_program
    from feeder._dsp.kernel.compiler import compile_program

    return compile_program(flac_program.decode_stream)


@functools.cache
def _crc_tables() -> Ints:
    """CRC-16 of each byte followed by 0 to 7 zero bytes."""
    tables, crc = [], np.arange(256, dtype=np.int64) << 8
    for _ in range(8):
        for _ in range(8):
            crc = (crc << 1 ^ (crc >> 15) * 0x8005) & 0xFFFF
        tables.append(crc)
    return np.concatenate(tables)

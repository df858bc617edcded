"""Whole files of 16-bit mono FLAC, as speech corpora have them, faster than libsndfile reads them.

It gives samples only for a stream whose every checksum holds. Anything else is left to libsndfile,
which also says what is wrong.
"""

import threading
from collections.abc import Callable

import numpy as np

from feeder._corpus.audio.files import Extent
from feeder._corpus.audio.layout import Layout, Samples
from feeder._dsp.arrays import Bytes, Shorts
from feeder._once import once
from feeder._stopwatch import Stopwatch

SLACK_BYTES = 64  # zeros after the stream, which a read of bits may touch before it is checked

_MAX_BYTES = 2**26
_LARGEST_FRAME, _STREAM_INFO = slice(10, 12), slice(18, 26)
_POLYNOMIAL = 0x8005

_of_thread = threading.local()


def decode(extent: Extent, layout: Layout, stopwatch: Stopwatch | None) -> Samples | None:
    """[frames, 1], or None."""
    if layout.channels != 1 or extent.length > _MAX_BYTES:
        return None
    # All of it is needed whatever it holds, and a look at the head first would be two more calls.
    data = np.empty(extent.length + SLACK_BYTES, np.uint8)
    extent.read_all_into(data[: extent.length])
    if stopwatch:
        stopwatch.lap("disk")
    samples = decode_bytes(data, layout.sample_rate, layout.frames)
    return None if samples is None else samples[:, None]


def decode_bytes(data: Bytes, sample_rate: int, frames: int) -> Shorts | None:
    """`data` is a file and `SLACK_BYTES` more. None unless it holds just such samples."""
    data[-SLACK_BYTES:] = 0
    # Rate, channels less one, bits less one, and the number of samples.
    stated = (sample_rate << 44 | 15 << 36 | frames).to_bytes(8, "big")
    head = data[: _STREAM_INFO.stop].tobytes()
    if head[:4] != b"fLaC" or head[_STREAM_INFO] != stated:
        return None
    samples = np.empty(frames, np.int16)
    return samples if _decoder()(data, samples) else None


@once
def _decoder() -> Callable[[Bytes, Shorts], bool]:
    from feeder._corpus.audio import flac_program
    from feeder._dsp.kernel import compiler, crc

    program = compiler.compile_program(flac_program.decode_stream)
    tables = crc.tables(_POLYNOMIAL, 16, lowest_first=False)

    def run(data: Bytes, out: Shorts) -> bool:
        largest = int.from_bytes(data.data[_LARGEST_FRAME], "big")
        if largest > getattr(_of_thread, "largest", -1):
            _of_thread.work, _of_thread.largest = flac_program.work(largest), largest
        is_decoded = np.zeros(1, np.int64)
        program(data, tables, _of_thread.work, out, is_decoded)
        return bool(is_decoded[0])

    return run

"""Whole files of 16-bit mono FLAC, as speech corpora have them, faster than libsndfile reads them.

It gives samples only for a stream whose every checksum holds. Anything else is left to libsndfile,
which also says what is wrong.
"""

import threading
from collections.abc import Callable

import numpy as np

from feeder._codecs.audio_info import FLAC_SLACK_BYTES, AudioInfo
from feeder._core.arrays import Audio, Bytes, Ints2D, Shorts
from feeder._core.once import once
from feeder._core.stopwatch import Stopwatch
from feeder._io.source import Extent

_MAX_BYTES = 2**26
_POLYNOMIAL = 0x8005

_of_thread = threading.local()


def decode(extent: Extent, layout: AudioInfo, stopwatch: Stopwatch | None) -> Audio | None:
    """[frames, 1], or None."""
    if layout.channels != 1 or extent.length > _MAX_BYTES:
        return None
    # All of it is needed whatever it holds, and a look at the head first would be two more calls.
    data = np.empty(extent.length + FLAC_SLACK_BYTES, np.uint8)
    extent.read_all_into(data[: extent.length])
    if stopwatch:
        stopwatch.lap("disk")
    samples = np.empty(layout.frames, np.int16)
    stream = np.array([(0, extent.length, layout.sample_rate, layout.frames, 0)], np.int64)
    return samples[:, None] if decode_all(data, stream, samples) else None


def decode_all(data: Bytes, streams: Ints2D, out: Shorts) -> bool:
    """Whether each stream held just the samples that were expected.

    A row of `streams` is a file's start and length in `data`, where `SLACK_BYTES` after it are
    overwritten; its rate and number of samples; and their place in `out`.
    """
    return _decoder()(data, streams, out)


@once
def _decoder() -> Callable[[Bytes, Ints2D, Shorts], bool]:
    from feeder._codecs import flac_kernel
    from feeder._dsp.kernel import crc
    from feeder._jit import compiler

    program = compiler.compile_program(flac_kernel.decode_streams)
    tables = crc.tables(_POLYNOMIAL, 16, lowest_first=False)

    def run(data: Bytes, streams: Ints2D, out: Shorts) -> bool:
        if not hasattr(_of_thread, "work"):
            _of_thread.work = flac_kernel.work()
        return program(data, streams, tables, _of_thread.work, out)

    return run

"""Decodes whole 16-bit mono FLAC files, the usual kind in speech corpora, faster than libsndfile.

It gives samples only if every checksum of the stream is correct. Any other file is left to
libsndfile, which can also say what is wrong. The compiled code is in flac_kernel.py.
"""

import threading
from collections.abc import Callable

import numpy as np

from feeder._codecs.audio_info import FLAC_SLACK_BYTES, AudioInfo
from feeder._core.arrays import Audio, Bytes, Ints, Ints2D, Shorts
from feeder._core.once import once
from feeder._core.stopwatch import Stopwatch
from feeder._io.source import ByteSource

_MAX_FILE_BYTES = 2**26

_thread_local = threading.local()


def decode_whole(source: ByteSource, info: AudioInfo, stopwatch: Stopwatch | None) -> Audio | None:
    """Decode a file into [frames, 1], or return None if it is not intact 16-bit mono FLAC."""
    size = source.size
    if info.channels != 1 or size > _MAX_FILE_BYTES:
        return None
    # Any decoder needs all of the file, and reading the header first would add two system calls.
    data = np.empty(size + FLAC_SLACK_BYTES, np.uint8)
    source.read_into(data[:size], 0)
    if stopwatch:
        stopwatch.lap("disk")
    samples = np.empty(info.frames, np.int16)
    streams = stream_table(0, size, info.sample_rate, info.frames, 0)
    return samples[:, None] if decode_all(data, streams, samples) else None


def stream_table(
    data_starts: Ints | int,
    data_lengths: Ints | int,
    sample_rates: Ints | int,
    frames: Ints | int,
    out_starts: Ints | int,
) -> Ints2D:
    """Build the [files, 5] table for `decode_all`, from five arrays or, for one file, five numbers.

    A file has `data_lengths` bytes at `data_starts` in the input. It must hold `frames` samples at
    `sample_rates`, which go to `out_starts` in the output.
    """
    columns = np.array((data_starts, data_lengths, sample_rates, frames, out_starts), np.int64)
    return np.ascontiguousarray(columns.reshape(5, -1).T)


def decode_all(data: Bytes, streams: Ints2D, out: Shorts) -> bool:
    """Decode the files of a `stream_table` into `out`. Returns whether all were as it says.

    The `FLAC_SLACK_BYTES` that follow each file in `data` are overwritten.
    """
    return _load_decoder()(data, streams, out)


@once
def _load_decoder() -> Callable[[Bytes, Ints2D, Shorts], bool]:
    from feeder._codecs import flac_kernel
    from feeder._jit import compiler

    kernel = compiler.compile_kernel(flac_kernel.decode_streams)
    crc_table = flac_kernel.make_crc_table()

    def decode(data: Bytes, streams: Ints2D, out: Shorts) -> bool:
        if not hasattr(_thread_local, "scratch"):
            _thread_local.scratch = flac_kernel.make_buffers()
        return kernel(data, streams, crc_table, _thread_local.scratch, out)

    return decode

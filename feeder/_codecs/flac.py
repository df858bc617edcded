"""Decodes whole 16-bit mono FLAC files, the usual kind in speech corpora, faster than libsndfile.

It gives samples only if every checksum of the stream is correct. Any other file is left to
libsndfile, which can also say what is wrong. The compiled code is in flac_kernel.py.
"""

import threading
from collections.abc import Callable

import numpy as np

from feeder._codecs.audio_info import FLAC_SLACK_BYTES, AudioInfo
from feeder._core.arrays import Audio, Bytes, Ints, Ints2D, Mask, Shorts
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
    streams = np.array([[0, size, info.sample_rate, info.frames, 0]])
    return samples[:, None] if _load_decoder()(data, streams, samples).all() else None


def decode_all(memory: Bytes, jobs: Ints2D) -> Ints:
    """Decode those of many files that are intact 16-bit mono FLAC. batch.py has the arguments."""
    data_at, out_at, nbytes, frames, rates = jobs.T[:5]
    streams = np.column_stack([data_at, nbytes, rates, frames, out_at // 2])
    return 2 * _load_decoder()(memory, streams, memory.view(np.int16))


@once
def _load_decoder() -> Callable[[Bytes, Ints2D, Shorts], Mask]:
    from feeder._codecs import flac_kernel
    from feeder._jit import compiler

    kernel = compiler.compile_kernel(flac_kernel.decode_streams)
    crc_table = flac_kernel.make_crc_table()

    def decode(data: Bytes, streams: Ints2D, out: Shorts) -> Mask:
        if not hasattr(_thread_local, "scratch"):
            _thread_local.scratch = flac_kernel.make_buffers()
        is_decoded = np.zeros(len(streams), bool)
        kernel(data, streams, crc_table, _thread_local.scratch, out, is_decoded)
        return is_decoded

    return decode

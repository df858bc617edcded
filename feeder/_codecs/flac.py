"""Decodes whole 16-bit mono FLAC files, the usual kind in speech corpora, faster than libsndfile.

It gives samples only if every checksum of the stream is correct. Any other file is left to
libsndfile, which can also say what is wrong. The compiled code is in flac_kernel.py.
"""

import threading
from collections.abc import Callable

from feeder._codecs.jobs import DATA_AT
from feeder._core.arrays import Bytes, Ints2D
from feeder._core.once import once

_FIRST_BYTE = ord("f")

_thread_local = threading.local()


def decode_all(memory: Bytes, jobs: Ints2D) -> None:
    """Decode the jobs that ask for all of an intact 16-bit mono FLAC file."""
    # The index does not tell FLAC from Opus. A corpus without FLAC should not compile the kernel.
    if _FIRST_BYTE in memory.take(jobs[:, DATA_AT], mode="clip").tolist():
        _load_kernel()(memory, jobs)


@once
def _load_kernel() -> Callable[[Bytes, Ints2D], None]:
    from feeder._codecs import flac_kernel
    from feeder._jit import compiler

    kernel = compiler.compile_kernel(flac_kernel.decode_all)
    crc_table = flac_kernel.make_crc_table()

    def run(memory: Bytes, jobs: Ints2D) -> None:
        if not hasattr(_thread_local, "buffers"):
            _thread_local.buffers = flac_kernel.make_buffers()
        kernel(memory, jobs, crc_table, _thread_local.buffers)

    return run

"""The fused spectrogram kernel: native code that runs without the GIL.

It computes several frames at once, one in each lane of a vector, so the FFT is the textbook's and
needs no shuffles. One compiled function serves every size and convention, steered by tables.

    tables.py       settings -> the tables that steer it
    programs.py     the entry points, and the order of work
    samples.py      audio -> padded float samples, with consecutive frames side by side
    fft.py          samples -> magnitudes
    butterflies.py  the small DFTs that the FFT is made of
    rows.py         magnitudes -> mel sums, logarithms and padding in the batch row
    polyphase.py    samples -> samples at another rate, by a short filter from periodic.py
    overlap_save.py the same by a long filter from blocks.py
    transposing.py  frame after frame -> bin after bin
    crc.py          checksums, for the readers of FLAC and TFRecord
    vectors.py      the vector language that the inner loops are written in
    compiler.py     compiling and caching

Native code checks only the spans of clips: callers pass arrays that `arrays.py` has checked.
"""

from collections.abc import Callable
from typing import NamedTuple

from feeder._core.once import once


class Programs(NamedTuple):
    """The functions of programs.py, compiled."""

    write_spectrograms: Callable[..., bool]
    write_waveforms: Callable[..., bool]
    write_columns: Callable[..., None]
    write_emphasised: Callable[..., None]
    finish_rows: Callable[..., None]


@once
def load() -> Programs:
    """Compile the kernel or read it from the cache. Numba is not imported until now."""
    from feeder._dsp.kernel import programs
    from feeder._jit import compiler

    return Programs(*(compiler.compile_program(getattr(programs, n)) for n in Programs._fields))

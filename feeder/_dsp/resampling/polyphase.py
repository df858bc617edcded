"""Resamples with a polyphase filter, whose weights repeat periodically.

swresample.py and hann_sinc.py supply the weights, and polyphase_kernel.py applies them.
"""

from collections.abc import Callable

import numpy as np

from feeder._core.arrays import Audio, Floats
from feeder._core.once import once
from feeder._dsp.arrays import to_bytes
from feeder._dsp.resampling.polyphase_tables import MAX_PERIODS, PolyphaseFilter


def apply_filter(table: PolyphaseFilter, audio: Audio, count: int) -> Floats:
    """Return the first `count` outputs for a clip that is not empty."""
    segment = np.empty(MAX_PERIODS * table.inputs + table.span, np.float32)
    out = np.empty(count + MAX_PERIODS * table.outputs, np.float32)
    _load_kernel()(*to_bytes(audio), table, count, segment, out)
    return out[:count]


@once
def _load_kernel() -> Callable[..., None]:
    from feeder._dsp.resampling import polyphase_kernel
    from feeder._jit.compiler import compile_kernel

    return compile_kernel(polyphase_kernel.filter_clip)

"""Resamples with a polyphase filter, whose weights repeat periodically.

swresample.py and hann_sinc.py supply the weights, and polyphase_kernel.py applies them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feeder._core.arrays import Audio, Doubles, Floats
from feeder._core.once import once
from feeder._dsp.arrays import aligned_zeros, to_bytes

GROUP_SIZE = 16  # This many outputs share their loads of samples.
# At most this many periods are computed side by side. Each SIMD width's own number divides it.
MAX_PERIODS = 8
_MIN_OUTPUTS = 96  # Periods with fewer outputs are joined, to leave few lanes idle.


class PolyphaseFilter(NamedTuple):
    """The weights of one period of a resampling filter, in groups of `GROUP_SIZE` outputs."""

    inputs: int
    outputs: int
    before: int  # how many samples before a clip its first output reads
    mirrored: int  # how many samples after a clip mirror it; with 0, silence lies on both sides
    span: int  # how many samples a group reads
    weights: Floats  # [groups, span, GROUP]


def make_filter(
    inputs: int, outputs: int, weights: Callable[[int], Doubles], *, before: int, mirrored: int
) -> PolyphaseFilter:
    """Build the kernel's tables for a filter.

    Output j is `weights(j)` times the samples from `j * inputs // outputs - before` on.
    """
    fewest = -(-_MIN_OUTPUTS // outputs)
    repeats = min(range(fewest, 2 * fewest), key=lambda n: -n * outputs % GROUP_SIZE / n)
    inputs, outputs, taps = inputs * repeats, outputs * repeats, len(weights(0))
    span = taps + -(-(GROUP_SIZE - 1) * inputs // outputs)
    table = aligned_zeros(-(-outputs // GROUP_SIZE) * span * GROUP_SIZE)
    groups = table.reshape(-1, span, GROUP_SIZE)
    for output in range(outputs):
        group, lane = divmod(output, GROUP_SIZE)
        start = output * inputs // outputs - (output - lane) * inputs // outputs
        groups[group, start : start + taps, lane] = weights(output)
    return PolyphaseFilter(inputs, outputs, before, mirrored, span, table)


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

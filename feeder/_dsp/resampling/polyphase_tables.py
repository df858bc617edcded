"""Lays out the weights of a polyphase filter for polyphase_kernel.py."""

from collections.abc import Callable
from typing import NamedTuple

from feeder._core.arrays import Doubles, Floats
from feeder._dsp.arrays import aligned_zeros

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

"""Resampling filters whose weights repeat with some period, laid out for polyphase.py."""

from collections.abc import Callable
from typing import NamedTuple

from feeder._dsp import filters
from feeder._dsp.arrays import Floats
from feeder._dsp.kernel.tables import MAX_LANES, _aligned_zeros
from feeder._once import once

PERIODS_AT_ONCE = 8  # independent sums hide the latency of addition
_PERIOD_OUTPUTS = 128  # short periods are joined, to leave few lanes idle


class Polyphase(NamedTuple):
    """One period of a resampling filter, in groups of `MAX_LANES` outputs. See polyphase.py."""

    inputs: int
    outputs: int
    span: int  # how many inputs a group reads
    weights: Floats  # [groups, span, MAX_LANES]


def polyphase(
    inputs: int, outputs: int, taps: int, weights: Callable[[int], filters.Doubles]
) -> Polyphase:
    """The filter whose output j is `weights(j)` times the samples from j * inputs // outputs on."""
    repeats = max(_PERIOD_OUTPUTS // outputs, 1)
    inputs, outputs = inputs * repeats, outputs * repeats
    span = taps + (MAX_LANES - 1) * inputs // outputs + 1
    table = _aligned_zeros(-(-outputs // MAX_LANES) * span * MAX_LANES)
    groups = table.reshape(-1, span, MAX_LANES)
    for output in range(outputs):
        group, lane = divmod(output, MAX_LANES)
        start = output * inputs // outputs - (output - lane) * inputs // outputs
        groups[group, start : start + taps, lane] = weights(output)
    return Polyphase(inputs, outputs, span, table)


@once
def program() -> Callable[..., None]:
    from feeder._dsp.kernel import compiler, polyphase

    return compiler.compile_program(polyphase.filter_periods)

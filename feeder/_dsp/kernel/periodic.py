"""Resampling filters whose weights repeat with some period, laid out for polyphase.py."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feeder._core.arrays import Audio, Doubles, Floats
from feeder._core.once import once
from feeder._dsp.arrays import to_bytes
from feeder._dsp.kernel.tables import aligned_zeros

GROUP = 16  # outputs that share their loads of samples
MAX_PERIODS = 8  # computed side by side; a multiple of the number for every vector width
_LEAST_OUTPUTS = 96  # of a period: shorter ones are joined, to leave few lanes idle


class Filter(NamedTuple):
    """One period of a filter, in groups of `GROUP` outputs."""

    inputs: int
    outputs: int
    before: int  # how many samples before a clip its first output reads
    mirrored: int  # how many samples after a clip mirror it
    span: int  # how many samples a group reads
    weights: Floats  # [groups, span, GROUP]


def lay_out(
    inputs: int, outputs: int, weights: Callable[[int], Doubles], *, before: int, mirrored: int
) -> Filter:
    """Output j is `weights(j)` times the samples from `j * inputs // outputs - before` on."""
    fewest = -(-_LEAST_OUTPUTS // outputs)
    repeats = min(range(fewest, 2 * fewest), key=lambda n: -n * outputs % GROUP / n)
    inputs, outputs, taps = inputs * repeats, outputs * repeats, len(weights(0))
    span = taps + -(-(GROUP - 1) * inputs // outputs)
    table = aligned_zeros(-(-outputs // GROUP) * span * GROUP)
    groups = table.reshape(-1, span, GROUP)
    for output in range(outputs):
        group, lane = divmod(output, GROUP)
        start = output * inputs // outputs - (output - lane) * inputs // outputs
        groups[group, start : start + taps, lane] = weights(output)
    return Filter(inputs, outputs, before, mirrored, span, table)


def apply(table: Filter, audio: Audio, count: int) -> Floats:
    """The first `count` outputs for a clip that is not empty, in one native call."""
    data, is_int16 = to_bytes(audio)
    strip = np.empty(MAX_PERIODS * table.inputs + table.span, np.float32)
    out = np.empty(count + MAX_PERIODS * table.outputs, np.float32)
    _program()(data, is_int16, table, count, strip, out)
    return out[:count]


@once
def _program() -> Callable[..., None]:
    from feeder._dsp.kernel import polyphase
    from feeder._jit import compiler

    return compiler.compile_program(polyphase.filter_clip)

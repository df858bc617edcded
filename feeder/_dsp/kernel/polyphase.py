"""Samples -> samples at another rate, through a filter whose weights repeat with some period.

Each lane computes one output, so an input sample is broadcast and the weights are the vector.
"""

from feeder._dsp.arrays import Floats
from feeder._dsp.kernel.periodic import PERIODS_AT_ONCE, Polyphase
from feeder._dsp.kernel.tables import MAX_LANES
from feeder._dsp.kernel.vectors import LANES, Array, Int, Variable, loop, vector_code, when


def filter_periods(samples: Floats, table: Polyphase, out: Floats) -> None:
    """`out` holds a multiple of `PERIODS_AT_ONCE` periods, and `samples` as many plus a span."""
    inputs, outputs, span, weights = table
    for period in range(0, len(out) // outputs, PERIODS_AT_ONCE):
        for first in range(0, outputs, MAX_LANES):
            source = samples[period * inputs + first * inputs // outputs :]
            target = out[period * outputs + first :]
            own = weights[first * span :]
            filter_group(source, inputs, own, span, target, outputs, outputs - first)


@vector_code
def filter_group(
    samples: Array, inputs: Int, weights: Array, span: Int, out: Array, outputs: Int, count: Int
) -> None:
    """Write the same `count` outputs, `MAX_LANES` at most, of `PERIODS_AT_ONCE` periods."""
    for lane in range(0, MAX_LANES, LANES):
        with when(count > lane):
            sums = [Variable(out.builder) for _ in range(PERIODS_AT_ONCE)]
            for i in loop(0, span):
                weight = (weights + lane + i * MAX_LANES).load()
                for period, total in enumerate(sums):
                    total.set(total.get() + (samples + inputs * period).broadcast(i) * weight)
            for period, total in enumerate(sums):
                (out + lane + outputs * period).store_first(count - lane, total.get())

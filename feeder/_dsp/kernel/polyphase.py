"""Samples -> samples at another rate, through a filter whose weights repeat with some period.

Each lane computes one output, so an input sample is broadcast and the weights are the vector.
"""

from feeder._dsp.kernel.tables import MAX_LANES, PERIODS_AT_ONCE
from feeder._dsp.kernel.vectors import LANES, Array, Int, Variable, loop, vector_code, when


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

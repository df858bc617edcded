"""Samples -> samples at another rate, through a filter whose weights repeat with some period.

Each lane computes one output, so an input sample is broadcast and the weights are the vector.
"""

from feeder._core.arrays import Bytes, Floats
from feeder._dsp.kernel.periodic import GROUP, MAX_PERIODS, Filter
from feeder._dsp.kernel.rows import fill
from feeder._dsp.kernel.samples import convert, sample_bytes
from feeder._jit.compiler import native
from feeder._jit.vectors import LANES, Int, Pointer, Variable, loop, vector_code

# Eight independent sums hide the latency of addition.
_VECTORS = GROUP // LANES
_PERIODS = MAX_PERIODS // _VECTORS


def filter_clip(
    audio: Bytes, is_int16: bool, table: Filter, count: int, strip: Floats, out: Floats
) -> None:
    """Write `count` outputs, and more to the end of the last block of `_PERIODS` periods."""
    inputs, outputs, before, mirrored, span, weights = table
    strip = strip[: _PERIODS * inputs + span]
    for period in range(0, -(-count // outputs), _PERIODS):
        fill_strip(audio, is_int16, period * inputs - before, strip)
        _mirror(audio, is_int16, period * inputs - before, mirrored, strip)
        for first in range(0, outputs, GROUP):
            source, target = strip[first * inputs // outputs :], out[period * outputs + first :]
            own = weights[first * span :]
            _filter_group(source, inputs, own, span, target, outputs, outputs - first)


@native
def fill_strip(audio: Bytes, is_int16: bool, first: int, strip: Floats) -> None:
    """Fill `strip` with the samples from `first` on, and with silence beyond the clip's ends."""
    start = max(-first, 0)
    stop = min(max(len(audio) // sample_bytes(is_int16) - first, start), len(strip))
    fill(strip, 0, start, 0.0)
    convert(audio, is_int16, first + start, strip[start:stop])
    fill(strip, stop, len(strip), 0.0)


@native
def _mirror(audio: Bytes, is_int16: bool, first: int, after: int, strip: Floats) -> None:
    """The first sample is not repeated in its mirror image, but the last one is."""
    samples = len(audio) // sample_bytes(is_int16)
    for i in range(-first):
        bounce = max(2 * samples - 2, 1)
        phase = (-first - i) % bounce
        convert(audio, is_int16, min(phase, bounce - phase), strip[i : i + 1])
    for i in range(max(samples - first, 0), min(samples + after - first, len(strip))):
        phase = (first + i) % (2 * samples)
        convert(audio, is_int16, min(phase, 2 * samples - 1 - phase), strip[i : i + 1])


@vector_code
def _filter_group(
    samples: Pointer,
    inputs: Int,
    weights: Pointer,
    span: Int,
    out: Pointer,
    outputs: Int,
    count: Int,
) -> None:
    """Write the same `count` outputs, `GROUP` at most, of `_PERIODS` periods."""
    lanes = range(0, GROUP, LANES)
    sums = [[Variable(out.builder) for _ in lanes] for _ in range(_PERIODS)]
    for i in loop(0, span):
        vectors = [(weights + lane + i * GROUP).load() for lane in lanes]
        for period, totals in enumerate(sums):
            sample = (samples + inputs * period).broadcast(i)
            for total, weight in zip(totals, vectors, strict=True):
                total.set(total.get() + sample * weight)
    for period, totals in enumerate(sums):
        for lane, total in zip(lanes, totals, strict=True):
            (out + lane + outputs * period).store_first(count - lane, total.get())

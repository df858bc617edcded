"""The kernel that resamples with a short polyphase filter.

Each SIMD lane computes one output, so an input sample is broadcast and the weights are the vector.
"""

from feeder._core.arrays import Bytes, Floats, Ints2D
from feeder._dsp.resampling.polyphase_tables import GROUP_SIZE, MAX_PERIODS, PolyphaseFilter
from feeder._dsp.waveform_kernel import convert_samples, fill_segment, sample_bytes
from feeder._jit.compiler import native
from feeder._jit.vectors import LANES, Int, Pointer, VectorVariable, loop, vector_code

# Eight independent sums hide the latency of addition.
_VECTORS = GROUP_SIZE // LANES
_PERIODS = MAX_PERIODS // _VECTORS


def filter_clips(
    audio: Bytes,
    is_int16: bool,
    spans: Ints2D,
    table: PolyphaseFilter,
    segment: Floats,
    out: Floats,
    out_spans: Ints2D,
) -> None:
    """Resample each span of `audio` into the matching span of `out`, which must be in order."""
    size = sample_bytes(is_int16)
    for i in range(len(spans)):
        clip, (start, stop, _) = audio[spans[i, 0] * size : spans[i, 1] * size], out_spans[i]
        _filter_clip(clip, is_int16, table, stop - start, segment, out[start:])


@native
def _filter_clip(
    audio: Bytes, is_int16: bool, table: PolyphaseFilter, count: int, segment: Floats, out: Floats
) -> None:
    """Write `count` outputs, and more to the end of the last block of `_PERIODS` periods."""
    inputs, outputs, before, mirrored, span, weights = table
    segment = segment[: _PERIODS * inputs + span]
    for period in range(0, -(-count // outputs), _PERIODS):
        fill_segment(audio, is_int16, period * inputs - before, segment)
        if mirrored:
            _mirror(audio, is_int16, period * inputs - before, mirrored, segment)
        for first in range(0, outputs, GROUP_SIZE):
            source, target = segment[first * inputs // outputs :], out[period * outputs + first :]
            group_weights = weights[first * span :]
            _filter_group(source, inputs, group_weights, span, target, outputs, outputs - first)


@native
def _mirror(audio: Bytes, is_int16: bool, first: int, after: int, segment: Floats) -> None:
    """Write the mirror images of the clip's ends that fall within `segment`.

    The first sample is not repeated in its mirror image, but the last one is.
    """
    samples = len(audio) // sample_bytes(is_int16)
    for i in range(-first):
        cycle = max(2 * samples - 2, 1)
        phase = (-first - i) % cycle
        convert_samples(audio, is_int16, min(phase, cycle - phase), segment[i : i + 1])
    for i in range(max(samples - first, 0), min(samples + after - first, len(segment))):
        phase = (first + i) % (2 * samples)
        convert_samples(audio, is_int16, min(phase, 2 * samples - 1 - phase), segment[i : i + 1])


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
    """Write the same `count` outputs, `GROUP_SIZE` at most, of `_PERIODS` periods."""
    lanes = range(0, GROUP_SIZE, LANES)
    sums = [[VectorVariable(out) for _ in lanes] for _ in range(_PERIODS)]
    for i in loop(0, span):
        vectors = [(weights + lane + i * GROUP_SIZE).load() for lane in lanes]
        for period, totals in enumerate(sums):
            sample = (samples + inputs * period).broadcast(i)
            for total, weight in zip(totals, vectors, strict=True):
                total.set(total.get() + sample * weight)
    for period, totals in enumerate(sums):
        for lane, total in zip(lanes, totals, strict=True):
            (out + lane + outputs * period).store_first(count - lane, total.get())

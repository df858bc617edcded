"""The kernels of mixing.py.

The convolution works block by block (overlap-save), with the resampler's FFT. A point holds `LANES`
consecutive samples, so each lane transforms every `LANES`th sample of a block, and the lanes are
combined in the frequency domain. Two blocks go through at once, as the real and the imaginary part.
The response is real, so the two never mix.
"""

import numpy as np

from feeder._core.arrays import Bytes, Doubles, Floats, Ints, Ints2D
from feeder._dsp.dft_kernel import POINT_FLOATS, ComplexVector
from feeder._dsp.mixing_tables import ConvolutionPlan
from feeder._dsp.resampling.overlap_save_kernel import run_fft
from feeder._dsp.transforms_kernel import add_scaled, energy_of, multiply, peak_of
from feeder._dsp.waveform_kernel import fill_segment
from feeder._jit.compiler import native
from feeder._jit.vectors import LANES, FloatVector, Int, Pointer, loop, vector_code


def mix(
    samples: Floats,
    spans: Ints2D,
    noises: Floats,
    noise_spans: Ints2D,
    ratios: Doubles,
    starts: Ints,
) -> bool:
    """Return False if a noise is not finite."""
    for i in range(len(spans)):
        clip = samples[spans[i, 0] : spans[i, 1]]
        noise = noises[noise_spans[i, 0] : noise_spans[i, 1]]
        if not len(noise):
            continue
        head = noise[starts[i] % len(noise) :][: len(clip)]
        repeats, rest = divmod(len(clip) - len(head), len(noise))
        energy = energy_of(head) + energy_of(noise[:rest])
        if repeats:
            energy += repeats * energy_of(noise)
        if not np.isfinite(energy):
            return False
        if energy > 0:
            gain = ratios[i] * np.sqrt(energy_of(clip) / energy)
            add_scaled(clip, head, len(head), gain)
            for start in range(len(head), len(clip), len(noise)):
                add_scaled(clip[start:], noise, min(len(noise), len(clip) - start), gain)
    return True


def reverberate(
    samples: Floats,
    sample_bytes: Bytes,
    spans: Ints2D,
    responses: Floats,
    response_bytes: Bytes,
    response_spans: Ints2D,
    chosen: Ints,
    plan: ConvolutionPlan,
    buffer: Floats,
    out: Floats,
    out_spans: Ints2D,
) -> bool:
    """Convolve the `chosen` clips. Return False if a response is not finite.

    The bytes are views of the floats before them. `buffer` has room for three arrays of points.
    """
    for i in chosen:
        start, stop = spans[i, 0], spans[i, 1]
        first, last = response_spans[i, 0], response_spans[i, 1]
        clip, response = samples[start:stop], responses[first:last]
        result = out[out_spans[i, 0] : out_spans[i, 1]]
        if not np.isfinite(energy_of(response)):
            return False
        peak = peak_of(response, len(response))
        if peak == 0:
            fill_segment(sample_bytes[4 * start : 4 * stop], False, 0, result)
            continue
        delay = 0
        while abs(response[delay]) < peak:
            delay += 1
        clip_bytes = sample_bytes[4 * start : 4 * stop]
        taps = response_bytes[4 * first : 4 * last]
        _convolve(clip_bytes, taps, peak, delay, plan, buffer, result)
        energy = energy_of(result)
        if energy > 0:
            multiply(result, len(result), np.sqrt(energy_of(clip) / energy))
    return True


@native
def _convolve(
    clip: Bytes,
    response: Bytes,
    peak: float,
    delay: int,
    plan: ConvolutionPlan,
    buffer: Floats,
    out: Floats,
) -> None:
    """Write the convolution from its sample `delay` on, times an arbitrary positive factor."""
    count = len(plan.positions)
    size = count * POINT_FLOATS
    gains, spectrum, points = buffer[:size], buffer[size : 2 * size], buffer[2 * size : 3 * size]
    segment = points[: count * LANES]  # It is read before `points` is filled.
    wrapped = -(-len(response) // (4 * LANES))  # The points of a result that have wrapped around.
    hop = (count - wrapped) * LANES
    for part in range(2):
        fill_segment(response, False, part * len(segment), segment)
        # At a peak of 1, the result's energy is in the range of float32 for any response.
        _read_block(segment, peak, gains[part * LANES :], count)
    run_fft(gains, count, plan.passes)
    for start in range(0, len(out), 2 * hop):
        for part in range(2):
            fill_segment(clip, False, start + part * hop + delay - wrapped * LANES, segment)
            _read_block(segment, 1.0, spectrum[part * LANES :], count)
        run_fft(spectrum, count, plan.passes)
        _apply_response(spectrum, gains, plan.sources, plan.delays, points, count)
        run_fft(points, count, plan.passes)
        for part in range(2):
            block = out[start + part * hop :][:hop]
            _write_block(points[part * LANES :], plan.positions[wrapped:], block, len(block))


@vector_code
def _apply_response(
    spectrum: Pointer,
    gains: Pointer,
    sources: Pointer,
    delays: Pointer,
    points: Pointer,
    count: Int,
) -> None:
    """In each bin, convolve the lanes of the block with the lanes of the response."""
    for i in loop(0, count):
        place = sources.load_int(i) * POINT_FLOATS
        current, gain = ComplexVector.load(spectrum + place), gains + place
        previous = current * ComplexVector.broadcast(delays, i)
        terms = []
        for lag in range(LANES):
            # The first `lag` lanes reach back into the previous point.
            lanes = range(LANES - lag, 2 * LANES - lag)
            shifted = ComplexVector(
                previous.re.shuffle(current.re, lanes), previous.im.shuffle(current.im, lanes)
            )
            terms.append(shifted * ComplexVector(gain.broadcast(lag), gain.broadcast(LANES + lag)))
        sum(terms[1:], terms[0]).store(points + i * POINT_FLOATS)


@vector_code
def _read_block(segment: Pointer, divisor: FloatVector, points: Pointer, count: Int) -> None:
    for i in loop(0, count):
        (points + i * POINT_FLOATS).store((segment + i * LANES).load() / divisor)


@vector_code
def _write_block(points: Pointer, positions: Pointer, out: Pointer, count: Int) -> None:
    for i in loop(0, count, LANES):
        point = points + positions.load_int(i // LANES) * POINT_FLOATS
        (out + i).store_first(count - i, point.load())

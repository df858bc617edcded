"""Samples -> samples at another rate, by an FFT of one size there and an FFT of another back.

Each lane transforms two consecutive blocks of the clip, as the real and the imaginary part of its
points. The filter is real, so the two never mix. For a filter of 200 weights this takes a quarter
of the time that polyphase.py would.
"""

from functools import partial

from feeder._core.arrays import Bytes, Floats, Ints2D
from feeder._dsp.kernel.blocks import RADICES, Filter, Passes
from feeder._dsp.kernel.butterflies import POINT, Complex, dft
from feeder._dsp.kernel.polyphase import fill_strip
from feeder._dsp.kernel.samples import sample_bytes
from feeder._dsp.kernel.transposing import transpose
from feeder._jit.compiler import native
from feeder._jit.vectors import LANES, Int, Pointer, Variable, loop, switch, vector_code, when


def filter_clips(
    audio: Bytes,
    is_int16: bool,
    spans: Ints2D,
    table: Filter,
    scratch: Floats,
    out: Floats,
    out_spans: Ints2D,
) -> None:
    size = sample_bytes(is_int16)
    for i in range(len(spans)):
        clip = audio[spans[i, 0] * size : spans[i, 1] * size]
        _filter_clip(clip, is_int16, table, scratch, out[out_spans[i, 0] : out_spans[i, 1]])


@native
def _filter_clip(audio: Bytes, is_int16: bool, table: Filter, scratch: Floats, out: Floats) -> None:
    inputs, outputs, input_hop, output_hop, before = table.shape
    spectrum, points = scratch[: inputs * POINT], scratch[inputs * POINT :]
    strip = points[: (POINT - 1) * input_hop + inputs]  # used up before `points` is filled
    for block in range(0, -(-len(out) // output_hop), POINT):
        fill_strip(audio, is_int16, block * input_hop - before, strip)
        for row in range(0, inputs, LANES):
            # The last tile overlaps the one before.
            first = min(row, inputs - LANES)
            _read_tiles(strip[first:], input_hop, spectrum[first * POINT :])
        _transform(spectrum, inputs, table.forward)
        _weigh(spectrum, table.sources, table.gains, points, outputs)
        _transform(points, outputs, table.back)
        for row in range(0, output_hop, LANES):
            first = min(row, output_hop - LANES)
            target = out[block * output_hop + first :]
            _write_tiles(points, table.places[first:], target, output_hop, len(target))
    if table.opening_outputs:
        strip = scratch[: len(table.opening) // table.opening_outputs]
        fill_strip(audio, is_int16, 0, strip)
        count = min(table.opening_outputs, len(out))
        _add_opening(strip, len(strip), table.opening, table.opening_outputs, out, count)


@native
def _transform(points: Floats, size: int, passes: Passes) -> None:
    span, twiddles = size, passes.twiddles
    for radix in passes.radices:
        span //= radix
        _pass(points, size, radix, span, twiddles)
        twiddles = twiddles[2 * span * (radix - 1) :]


@vector_code
def _pass(points: Pointer, size: Int, any_radix: Int, span: Int, twiddles: Pointer) -> None:
    def read(first: Pointer, j: int) -> Complex:
        return Complex.load(first + span * (j * POINT))

    for radix in switch(any_radix, RADICES):
        for start in loop(0, size, span * radix):
            for k in loop(0, span):
                first, factors = points + (start + k) * POINT, twiddles + k * (2 * radix - 2)
                for j, point in dft(partial(read, first), radix):
                    turned = point * Complex.broadcast(factors, j - 1) if j else point
                    turned.store(first + span * (j * POINT))


@vector_code
def _weigh(
    spectrum: Pointer, sources: Pointer, gains: Pointer, points: Pointer, count: Int
) -> None:
    for i in loop(0, count):
        point = Complex.load(spectrum + sources.integer(i) * POINT)
        (point * Complex.broadcast(gains, i)).store(points + i * POINT)


@vector_code
def _read_tiles(strip: Pointer, hop: Int, points: Pointer) -> None:
    """Turn `LANES` samples of each block into as many points."""
    for part in range(2):
        tile = [(strip + hop * (2 * lane + part)).load() for lane in range(LANES)]
        for i, vector in enumerate(transpose(tile)):
            (points + i * POINT + part * LANES).store(vector)


@vector_code
def _write_tiles(points: Pointer, places: Pointer, out: Pointer, hop: Int, room: Int) -> None:
    """Turn `LANES` points into as many samples of each block, within the first `room` of `out`."""
    for part in range(2):
        tile = [(points + places.integer(i) * POINT + part * LANES).load() for i in range(LANES)]
        for lane, vector in enumerate(transpose(tile)):
            first = hop * (2 * lane + part)
            with when(first < room):
                (out + first).store_first(room - first, vector)


@vector_code
def _add_opening(
    samples: Pointer, rows: Int, weights: Pointer, pitch: Int, out: Pointer, count: Int
) -> None:
    for first in loop(0, count, LANES):
        total, left = Variable(out.builder), count - first
        for i in loop(0, rows):
            weight = (weights + i * pitch + first).load_first(left)
            total.set(total.get() + samples.broadcast(i) * weight)
        (out + first).store_first(left, (out + first).load_first(left) + total.get())

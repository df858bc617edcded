"""The kernel that resamples with a long filter, by a forward and an inverse FFT of two sizes.

Each SIMD lane transforms two consecutive blocks of the clip, as the real and the imaginary part of
its points. The filter is real, so the two never mix. For a filter of 200 weights this takes a
quarter of the time that polyphase_kernel.py would.
"""

from functools import partial

from feeder._core.arrays import Bytes, Floats, Ints2D
from feeder._dsp.dft_kernel import POINT_FLOATS, ComplexVector, dft
from feeder._dsp.resampling.overlap_save import RADICES, FftPasses, OverlapSaveFilter
from feeder._dsp.waveform_kernel import fill_segment, sample_bytes
from feeder._jit.compiler import native
from feeder._jit.transpose import transpose
from feeder._jit.vectors import LANES, Int, Pointer, VectorVariable, loop, switch, vector_code, when


def filter_clips(
    audio: Bytes,
    is_int16: bool,
    spans: Ints2D,
    table: OverlapSaveFilter,
    scratch: Floats,
    out: Floats,
    out_spans: Ints2D,
) -> None:
    """Resample each span of `audio` into the matching span of `out`."""
    size = sample_bytes(is_int16)
    for i in range(len(spans)):
        clip = audio[spans[i, 0] * size : spans[i, 1] * size]
        _filter_clip(clip, is_int16, table, scratch, out[out_spans[i, 0] : out_spans[i, 1]])


@native
def _filter_clip(
    audio: Bytes, is_int16: bool, table: OverlapSaveFilter, scratch: Floats, out: Floats
) -> None:
    inputs, outputs, input_hop, output_hop, before = table.shape
    spectrum, points = scratch[: inputs * POINT_FLOATS], scratch[inputs * POINT_FLOATS :]
    # The samples can share memory with `points`, since they are read before it is filled.
    segment = points[: (POINT_FLOATS - 1) * input_hop + inputs]
    for block in range(0, -(-len(out) // output_hop), POINT_FLOATS):
        fill_segment(audio, is_int16, block * input_hop - before, segment)
        for row in range(0, inputs, LANES):
            # The last tile overlaps the one before.
            first = min(row, inputs - LANES)
            _read_tiles(segment[first:], input_hop, spectrum[first * POINT_FLOATS :])
        run_fft(spectrum, inputs, table.forward)
        _apply_gains(spectrum, table.sources, table.gains, points, outputs)
        run_fft(points, outputs, table.inverse)
        for row in range(0, output_hop, LANES):
            first = min(row, output_hop - LANES)
            target = out[block * output_hop + first :]
            _write_tiles(points, table.positions[first:], target, output_hop, len(target))
    if table.onset_outputs:
        segment = scratch[: len(table.onset) // table.onset_outputs]
        fill_segment(audio, is_int16, 0, segment)
        count = min(table.onset_outputs, len(out))
        _add_onset(segment, len(segment), table.onset, table.onset_outputs, out, count)


@native
def run_fft(points: Floats, size: int, passes: FftPasses) -> None:
    span, twiddles = size, passes.twiddles
    for radix in passes.radices:
        span //= radix
        _fft_pass(points, size, radix, span, twiddles)
        twiddles = twiddles[2 * span * (radix - 1) :]


@vector_code
def _fft_pass(points: Pointer, size: Int, any_radix: Int, span: Int, twiddles: Pointer) -> None:
    def read(first: Pointer, j: int) -> ComplexVector:
        return ComplexVector.load(first + span * (j * POINT_FLOATS))

    for radix in switch(any_radix, RADICES):
        for start in loop(0, size, span * radix):
            for k in loop(0, span):
                first, factors = points + (start + k) * POINT_FLOATS, twiddles + k * (2 * radix - 2)
                for j, point in dft(partial(read, first), radix):
                    rotated = point * ComplexVector.broadcast(factors, j - 1) if j else point
                    rotated.store(first + span * (j * POINT_FLOATS))


@vector_code
def _apply_gains(
    spectrum: Pointer, sources: Pointer, gains: Pointer, points: Pointer, count: Int
) -> None:
    for i in loop(0, count):
        point = ComplexVector.load(spectrum + sources.load_int(i) * POINT_FLOATS)
        (point * ComplexVector.broadcast(gains, i)).store(points + i * POINT_FLOATS)


@vector_code
def _read_tiles(segment: Pointer, hop: Int, points: Pointer) -> None:
    """Transpose `LANES` samples of each block into as many points."""
    for part in range(2):
        tile = [(segment + hop * (2 * lane + part)).load() for lane in range(LANES)]
        for i, vector in enumerate(transpose(tile)):
            (points + i * POINT_FLOATS + part * LANES).store(vector)


@vector_code
def _write_tiles(points: Pointer, positions: Pointer, out: Pointer, hop: Int, limit: Int) -> None:
    """Transpose `LANES` points into as many samples of each block, within `out[:limit]`."""
    for part in range(2):
        tile = [
            (points + positions.load_int(i) * POINT_FLOATS + part * LANES).load()
            for i in range(LANES)
        ]
        for lane, vector in enumerate(transpose(tile)):
            first = hop * (2 * lane + part)
            with when(first < limit):
                (out + first).store_first(limit - first, vector)


@vector_code
def _add_onset(
    samples: Pointer, rows: Int, weights: Pointer, stride: Int, out: Pointer, count: Int
) -> None:
    """Add `samples @ weights` to a clip's first `count` outputs."""
    for first in loop(0, count, LANES):
        total, left = VectorVariable(out), count - first
        for i in loop(0, rows):
            weight = (weights + i * stride + first).load_first(left)
            total.set(total.get() + samples.broadcast(i) * weight)
        (out + first).store_first(left, (out + first).load_first(left) + total.get())

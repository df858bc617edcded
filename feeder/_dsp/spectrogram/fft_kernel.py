"""The spectrogram kernel's second step: it computes the FFT magnitudes of `LANES` frames.

Even and odd samples are the real and imaginary parts of half as many complex points, which go
through an in-place, decimation-in-time FFT. Loads and stores bound its speed, not arithmetic, so
it makes few passes with large butterflies: the first also reads the grid and applies the window,
and the last also unpacks the real spectrum and takes magnitudes.

Waiting for main memory would stall all that, so the last pass prefetches audio a little at a time.
"""

from collections.abc import Iterator
from functools import partial

from feeder._core.arrays import Bytes, Floats
from feeder._dsp.dft_kernel import POINT_FLOATS, ComplexVector, dft
from feeder._dsp.spectrogram.tables import FIRST_RADICES, LAST_RADICES, MIDDLE_RADICES, FftPlan
from feeder._jit.compiler import native
from feeder._jit.vectors import FloatVector, Int, Pointer, loop, switch, vector_code, when


@native
def transform(
    grid: Floats, fft: FftPlan, points: Floats, out: Floats, stride: int, upcoming: Bytes
) -> None:
    """Transform the frames that start in the first `LANES` columns of `grid`.

    Bin k goes to `out[k * stride]`. `out` may be `points` itself if `stride` is `POINT_FLOATS`.
    `upcoming` is audio that will be needed soon, and is prefetched.
    """
    # The parts that the last pass joins are finished one by one, each within the level 1 cache.
    size = fft.points // fft.last_radix
    for start in range(0, fft.points, size):
        part = points[start * POINT_FLOATS :]
        sources, window = fft.sources[2 * start :], fft.window[2 * start :]
        _first_pass(part, size, fft.first_radix, grid, sources, window)
        span, twiddles = fft.first_radix, fft.middle_twiddles
        for radix in fft.middle_radices:
            _middle_pass(part, size, radix, span, twiddles)
            span, twiddles = span * radix, twiddles[2 * span * (radix - 1) :]
    _last_pass(
        points,
        size,
        fft.last_radix,
        fft.last_twiddles,
        out,
        stride,
        fft.bins,
        fft.power_offset,
        fft.power_floor,
        fft.squared,
        upcoming,
        len(upcoming),
    )


@vector_code
def _first_pass(
    points: Pointer, size: Int, first_radix: Int, grid: Pointer, sources: Pointer, window: Pointer
) -> None:
    def read(start: Int, j: int) -> ComplexVector:
        positions, weights = sources + start * 2, window + start * 2
        re, im = (
            (grid + positions.load_int(i)).load() * weights.broadcast(i) for i in (2 * j, 2 * j + 1)
        )
        return ComplexVector(re, im)

    for radix in switch(first_radix, FIRST_RADICES):
        for start in loop(0, size, radix):
            for j, point in dft(partial(read, start), radix):
                point.store(points + start * POINT_FLOATS + j * POINT_FLOATS)


@vector_code
def _middle_pass(
    points: Pointer, size: Int, middle_radix: Int, span: Int, twiddles: Pointer
) -> None:
    """Join each `radix` neighbouring transforms of `span` points into one."""
    for radix in switch(middle_radix, MIDDLE_RADICES):
        for start in loop(0, size, span * radix):
            for k in loop(0, span):
                slots = _strided_points(points, start + k, span, radix)
                for j, point in _butterfly(slots, twiddles + k * (2 * (radix - 1))):
                    point.store(slots[j])


@vector_code
def _last_pass(
    points: Pointer,
    span: Int,
    last_radix: Int,
    twiddles: Pointer,
    out: Pointer,
    stride: Int,
    bins: Int,
    offset: FloatVector,
    floor: FloatVector,
    is_squared: Int,
    upcoming: Pointer,
    upcoming_bytes: Int,
) -> None:
    """Join the parts, unpack the real spectrum, and write its magnitudes or powers.

    Bins k and -k need points k and -k, so butterflies k and span - k are done together.
    """

    def write(index: Int, z: ComplexVector) -> None:
        with when(index < bins):
            power = (z.re * z.re + (z.im * z.im + offset)).at_least(floor)
            for squared in switch(is_squared, (False, True)):
                (out + index * stride).store(power if squared else power.sqrt())

    pairs = span // 2 + 1
    for radix in switch(last_radix, LAST_RADICES):
        step = upcoming_bytes // (pairs * radix)
        for k in loop(0, pairs):
            for j in range(radix):
                (upcoming + (k * radix + j) * step).prefetch()
            mirror = span - k
            wrapped = mirror * (mirror < span)  # Butterfly `span` has the inputs of butterfly 0.
            rising_twiddles = twiddles + k * (2 * (3 * radix - 2))
            falling_twiddles = rising_twiddles + 2 * (radix - 1)
            unpacking = falling_twiddles + 2 * (radix - 1)
            rising = dict(_butterfly(_strided_points(points, k, span, radix), rising_twiddles))
            for i, b in _butterfly(_strided_points(points, wrapped, span, radix), falling_twiddles):
                j = radix - 1 - i
                even = rising[j] + b.conjugate()
                odd = (rising[j] - b.conjugate()) * ComplexVector.broadcast(unpacking, j)
                write(k + span * j, even + odd)
                write(mirror + span * i, even - odd)


def _strided_points(points: Pointer, first: Int, span: Int, count: int) -> list[Pointer]:
    """Return pointers to points `first`, `first + span` and so on."""
    return [points + first * POINT_FLOATS + span * POINT_FLOATS * j for j in range(count)]


def _butterfly(slots: list[Pointer], twiddles: Pointer) -> Iterator[tuple[int, ComplexVector]]:
    def read(j: int) -> ComplexVector:
        point = ComplexVector.load(slots[j])
        return point * ComplexVector.broadcast(twiddles, j - 1) if j else point

    return dft(read, len(slots))

"""Samples in the grid -> the magnitudes of `LANES` frames.

Even and odd samples are the real and imaginary parts of half as many complex points, which go
through an in-place, decimation-in-time FFT. Its first pass also reads the grid and applies the
window. Its last also unpacks the real spectrum, and leaves bin k where point k's real part was.
"""

from feeder._dsp.arrays import Floats
from feeder._dsp.kernel.butterflies import Complex, dft
from feeder._dsp.kernel.compiler import native
from feeder._dsp.kernel.tables import FIRST_RADICES, LAST_RADICES, MIDDLE_RADICES, Fft
from feeder._dsp.kernel.vectors import LANES, Array, Int, Vector, loop, switch, vector_code

POINT = 2 * LANES  # the floats in a point: a vector of real parts, then one of imaginary parts


@native
def transform(grid: Floats, fft: Fft, points: Floats) -> None:
    """Transform the frames that start in the first `LANES` columns of `grid`."""
    # The parts that the last pass joins are finished one by one, each within the level 1 cache.
    size = fft.points // fft.last_radix
    for start in range(0, fft.points, size):
        part = points[start * POINT :]
        _first_pass(
            grid, fft.sources[2 * start :], fft.window[2 * start :], part, size, fft.first_radix
        )
        span, twiddles = fft.first_radix, fft.middle_twiddles
        for radix in fft.middle_radices:
            _middle_pass(part, size, radix, span, twiddles)
            span, twiddles = span * radix, twiddles[2 * span * (radix - 1) :]
    _last_pass(
        points,
        size,
        fft.last_radix,
        fft.last_twiddles,
        fft.power_offset,
        fft.power_floor,
        fft.squared,
    )


@vector_code
def _first_pass(
    grid: Array, sources: Array, window: Array, points: Array, size: Int, first_radix: Int
) -> None:
    for radix in switch(first_radix, FIRST_RADICES):
        for start in loop(0, size, radix):
            places, weights = sources + start * 2, window + start * 2
            x = [(grid + places.integer(i)).load() * weights.broadcast(i) for i in range(2 * radix)]
            for j, point in enumerate(dft(list(map(Complex, x[0::2], x[1::2])))):
                _store(points + start * POINT + j * POINT, point)


@vector_code
def _middle_pass(points: Array, size: Int, middle_radix: Int, span: Int, twiddles: Array) -> None:
    """Join each `radix` neighbouring transforms of `span` points into one."""
    for radix in switch(middle_radix, MIDDLE_RADICES):
        for start in loop(0, size, span * radix):
            for k in loop(0, span):
                slots = _slots(points, start + k, span, radix)
                results = _butterfly(slots, twiddles + k * (2 * (radix - 1)))
                for slot, point in zip(slots, results, strict=True):
                    _store(slot, point)


@vector_code
def _last_pass(
    points: Array,
    span: Int,
    last_radix: Int,
    twiddles: Array,
    offset: Vector,
    floor: Vector,
    is_squared: Int,
) -> None:
    """Bins k and -k need points k and -k, so butterflies k and span - k are done together."""
    for radix in switch(last_radix, LAST_RADICES):
        per_butterfly = 2 * (radix - 1)
        for k in loop(0, span // 2 + 1):
            factors = twiddles + k * (2 * per_butterfly + 2 * radix)
            mirror = span - k
            wrapped = mirror * (mirror < span)  # butterfly `span` has the inputs of butterfly 0
            rising = _butterfly(_slots(points, k, span, radix), factors)
            falling = _butterfly(_slots(points, wrapped, span, radix), factors + per_butterfly)
            powers = []
            for j, (a, b) in enumerate(zip(rising, reversed(falling), strict=True)):
                even = a + b.conjugate()
                odd = (a - b.conjugate()) * _factor(factors + 2 * per_butterfly, j)
                for z in (even + odd, even - odd):
                    powers.append((z.re * z.re + (z.im * z.im + offset)).at_least(floor))
            slots = _slots(points, k, span, radix) + _slots(points, mirror, span, radix)[::-1]
            for squared in switch(is_squared, (False, True)):
                for slot, power in zip(slots, powers[0::2] + powers[1::2], strict=True):
                    slot.store(power if squared else power.sqrt())


def _slots(points: Array, first: Int, span: Int, radix: int) -> list[Array]:
    return [points + first * POINT + span * (j * POINT) for j in range(radix)]


def _butterfly(slots: list[Array], twiddles: Array) -> list[Complex]:
    first, *others = (Complex(slot.load(), (slot + LANES).load()) for slot in slots)
    return dft([first, *(point * _factor(twiddles, j) for j, point in enumerate(others))])


def _factor(table: Array, index: int) -> Complex:
    return Complex(table.broadcast(2 * index), table.broadcast(2 * index + 1))


def _store(slot: Array, point: Complex) -> None:
    slot.store(point.re)
    (slot + LANES).store(point.im)

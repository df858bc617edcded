"""Small DFTs (butterflies) that the spectrogram and resampling kernels build their FFTs from.

This is vector code: the DFTs are unrolled at compile time, and each lane computes its own.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from feeder._jit.vectors import LANES, FloatVector, Int, Pointer

# An FFT point is stored as a vector of real parts, followed by a vector of imaginary parts.
POINT_FLOATS = 2 * LANES


@dataclass(frozen=True)
class ComplexVector:
    """One complex number in each SIMD lane, held as a real and an imaginary vector."""

    re: FloatVector
    im: FloatVector

    @classmethod
    def load(cls, point: Pointer) -> ComplexVector:
        return cls(point.load(), (point + LANES).load())

    @classmethod
    def broadcast(cls, table: Pointer, index: Int | int) -> ComplexVector:
        """Load one (real, imaginary) pair of a table into every lane."""
        return cls(table.broadcast(index * 2), table.broadcast(index * 2 + 1))

    def store(self, point: Pointer) -> None:
        point.store(self.re)
        (point + LANES).store(self.im)

    def __add__(self, other: ComplexVector) -> ComplexVector:
        return ComplexVector(self.re + other.re, self.im + other.im)

    def __sub__(self, other: ComplexVector) -> ComplexVector:
        return ComplexVector(self.re - other.re, self.im - other.im)

    def __mul__(self, other: ComplexVector) -> ComplexVector:
        return ComplexVector(
            self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re
        )

    def scaled(self, factor: float) -> ComplexVector:
        return ComplexVector(self.re * factor, self.im * factor)

    def conjugate(self) -> ComplexVector:
        return ComplexVector(self.re, -self.im)

    def rotated(self, turns: float) -> ComplexVector:
        """Return this number times exp(-2πi turns)."""
        if turns == 0:
            return self
        if turns == 1 / 4:
            return ComplexVector(self.im, -self.re)
        # Scaling last lets that product fuse with the addition that follows it.
        factor = cmath.exp(-2j * math.pi * turns)
        slope = factor.imag / factor.real
        sheared = ComplexVector(self.re - self.im * slope, self.im + self.re * slope)
        return sheared.scaled(factor.real)


_ReadPoint = Callable[[int], ComplexVector]


def dft(read: _ReadPoint, size: int) -> Iterator[tuple[int, ComplexVector]]:
    """Yield the DFT of `read(0)` to `read(size - 1)` as (index, value) pairs, in any order.

    Inputs are read as late as possible and outputs come as early as possible, though never before
    the last input. That keeps the larger butterflies within the processor's registers.
    """
    if size % 2:
        yield from enumerate(_odd_dft([read(j) for j in range(size)]))
    elif size == 2:
        a, b = read(0), read(1)
        yield from enumerate([a + b, a - b])
    else:
        yield from _split_dft(read, size, 4 if size % 16 == 0 else 2)


def _split_dft(read: _ReadPoint, size: int, count: int) -> Iterator[tuple[int, ComplexVector]]:
    """Do one Cooley-Tukey step: transform `count` interleaved parts, then join them."""

    def read_part(j: int, i: int) -> ComplexVector:
        return read(j + i * count)

    def read_across(k: int, j: int) -> ComplexVector:
        return parts[j][k].rotated(j * k / size)

    length = size // count
    parts = [dict(dft(partial(read_part, j), length)) for j in range(count)]
    for k in range(length):
        for i, point in dft(partial(read_across, k), count):
            yield k + i * length, point


def _odd_dft(x: Sequence[ComplexVector]) -> list[ComplexVector]:
    """Compute a DFT of odd size.

    Inputs j and -j share a cosine and a sine, and so do outputs k and -k.
    """
    size = len(x)
    half = range(1, size // 2 + 1)
    sums = [x[j] + x[-j] for j in half]
    differences = [x[j] - x[-j] for j in half]
    result = [sum(sums, x[0])] * size
    for k in half:
        angles = [2 * math.pi * j * k / size for j in half]
        cosines = [z.scaled(math.cos(a)) for z, a in zip(sums, angles, strict=True)]
        sines = [z.scaled(math.sin(a)) for z, a in zip(differences, angles, strict=True)]
        even, odd = sum(cosines, x[0]), sum(sines[1:], sines[0]).rotated(1 / 4)
        result[k], result[-k] = even + odd, even - odd
    return result

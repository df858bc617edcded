"""Small DFTs on complex vectors, unrolled at compile time."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass

from feeder._dsp.kernel.vectors import Vector


@dataclass(frozen=True)
class Complex:
    re: Vector
    im: Vector

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re
        )

    def scaled(self, factor: float) -> Complex:
        return Complex(self.re * factor, self.im * factor)

    def conjugate(self) -> Complex:
        return Complex(self.re, -self.im)

    def rotated(self, turns: float) -> Complex:
        """This times exp(-2πi turns)."""
        if turns == 0:
            return self
        if turns == 1 / 4:
            return Complex(self.im, -self.re)
        # Scaling last lets that product fuse with the addition that follows it.
        factor = cmath.exp(-2j * math.pi * turns)
        slope = factor.imag / factor.real
        sheared = Complex(self.re - self.im * slope, self.im + self.re * slope)
        return sheared.scaled(factor.real)


def dft(x: Sequence[Complex]) -> list[Complex]:
    """The discrete Fourier transform of a few points."""
    size = len(x)
    if size % 2:
        return _odd_dft(x)
    even = dft(x[0::2])
    odd = [point.rotated(k / size) for k, point in enumerate(dft(x[1::2]))]
    pairs = list(zip(even, odd, strict=True))
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]


def _odd_dft(x: Sequence[Complex]) -> list[Complex]:
    """Inputs j and -j share a cosine and a sine, and so do outputs k and -k."""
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

"""Builds the tables with which mixing_kernel.py convolves."""

from functools import cache
from typing import NamedTuple

import numpy as np

from feeder._core.arrays import Floats, Ints
from feeder._dsp.resampling.overlap_save import FftPasses, plan_fft, to_float_pairs


class ConvolutionPlan(NamedTuple):
    """The tables for convolving blocks of one size."""

    passes: FftPasses
    positions: Ints  # where the FFT leaves each result
    sources: Ints  # the same for the bins in reverse, whose FFT is the inverse transform
    delays: Floats  # [points, 2]: for each of those bins, the factor that delays by one point


@cache
def plan_convolution(points: int) -> ConvolutionPlan:
    passes, positions = plan_fft(points)
    steps = np.arange(points)
    delays = to_float_pairs(np.exp(2j * np.pi * steps / points))
    return ConvolutionPlan(passes, positions, positions[-steps], delays)

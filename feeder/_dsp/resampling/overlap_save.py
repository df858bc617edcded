"""Builds the tables for resampling with FFTs, block by block (the overlap-save method).

soxr_hq.py supplies the filter, and overlap_save_kernel.py applies it.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Doubles, Floats, Ints
from feeder._dsp.arrays import MAX_LANES

# The large primes are for speeds of 0.95 and 1.1. Other large butterflies gain nothing.
RADICES = (19, 11, 8, 7, 6, 5, 4, 3, 2)


class BlockShape(NamedTuple):
    """The sizes of one block in FFT resampling, in samples.

    `inputs` and `outputs` are in the ratio of the two rates, and so are the two hops.
    """

    inputs: int
    outputs: int
    input_hop: int
    output_hop: int  # The outputs after these have wrapped around, and are dropped.
    before: int  # how many of the inputs precede the first output


class FftPasses(NamedTuple):
    """The radix and twiddle factors of each pass of one of the resampler's FFTs.

    The FFT works in place by decimation in frequency, which leaves its results out of order.
    """

    radices: Ints
    twiddles: Floats  # for each pass: [span, radix - 1, 2]


class OverlapSaveFilter(NamedTuple):
    """A resampling filter in the frequency domain, with the two FFTs that apply it."""

    shape: BlockShape
    forward: FftPasses
    sources: Ints  # for each input of `inverse`: where `forward` leaves that bin
    gains: Floats  # [outputs, 2]: the complex factor for that bin
    inverse: FftPasses
    positions: Ints  # where `inverse` leaves each output
    onset_outputs: int
    onset: Floats  # [samples, opening_outputs]: what the first samples add to the first outputs


def supports_fft_size(size: int) -> bool:
    """Return whether an FFT of this size can be made of `RADICES`."""
    return pow(math.prod(RADICES), size.bit_length(), size) == 0


def choose_shape(inputs: int, outputs: int, reach: int) -> BlockShape:
    """Choose the block size for a supported ratio of `inputs` to `outputs`.

    The filter reads `reach` inputs on either side. Larger blocks overlap less, but waste more at
    the end of a clip and fit the caches worse.
    """
    overlap = -(-2 * reach // inputs)

    def cost(periods: int) -> float:
        return (_fft_cost(periods * inputs) + _fft_cost(periods * outputs)) / (periods - overlap)

    periods = min(filter(supports_fft_size, range(3 * overlap, 4 * overlap + 1)), key=cost)
    hop = periods - overlap
    return BlockShape(periods * inputs, periods * outputs, hop * inputs, hop * outputs, reach)


def frequencies(shape: BlockShape) -> Ints:
    """Return the frequencies of a block's outputs, in cycles per block and in `np.fft` order."""
    return np.fft.ifftshift(np.arange(shape.outputs, dtype=np.int64) - shape.outputs // 2)


def make_filter(
    shape: BlockShape, response: NDArray[np.complex128], onset: Doubles
) -> OverlapSaveFilter:
    """Build the kernel's tables for a filter.

    `response` is the DFT of a block's outputs for an impulse at the time of the first output.
    `onset` [samples, outputs] corrects the first outputs of a clip.
    """
    forward, bin_places = plan_fft(shape.inputs)
    inverse, positions = plan_fft(shape.outputs)
    gains = response * np.exp(2j * np.pi * frequencies(shape) * shape.before / shape.inputs)
    # A forward transform of the bins in reverse is the inverse transform.
    reverse = -np.arange(shape.outputs)
    return OverlapSaveFilter(
        shape,
        forward,
        bin_places[frequencies(shape)[reverse] % shape.inputs],
        to_float_pairs(gains[reverse] / shape.outputs),
        inverse,
        positions,
        onset.shape[1],
        onset.astype(np.float32).ravel(),
    )


def scratch_size(shape: BlockShape) -> int:
    """Return the number of floats that the kernel needs for the points of both FFTs.

    The input samples are held in the second FFT's memory until the first has read them.
    """
    return 2 * MAX_LANES * (shape.inputs + max(shape.inputs, shape.outputs))


def _radices(size: int) -> list[int]:
    radices = []
    while size > 1:
        radices.append(next(radix for radix in RADICES if size % radix == 0))
        size //= radices[-1]
    return radices


def _fft_cost(size: int) -> int:
    """Estimate the time of an FFT.

    Up to radix 8, memory limits the speed of a pass. Getting the points in or out costs about two
    more passes.
    """
    return size * sum(max(radix, 8) for radix in [*_radices(size), 8, 8])


def plan_fft(size: int) -> tuple[FftPasses, Ints]:
    """Return the passes of an FFT, and the position at which they leave each result."""
    radices, twiddles, positions = _radices(size), [], np.zeros(1, np.int64)
    for radix in radices:
        span = size // radix
        turns = np.outer(np.arange(span), np.arange(1, radix)) / size
        twiddles.append(to_float_pairs(np.exp(-2j * np.pi * turns)))
        positions = np.add.outer(span * np.arange(radix), positions).ravel()
        size = span
    return FftPasses(np.array(radices, np.int64), np.concatenate(twiddles)), positions


def to_float_pairs(values: NDArray[np.complex128]) -> Floats:
    return values.astype(np.complex64).ravel().view(np.float32)

"""Resampling by FFT, block after block: the tables that steer overlap_save.py, and the call."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Doubles, Floats, Ints
from feeder._core.once import once
from feeder._dsp.arrays import PackedClips, to_bytes
from feeder._dsp.kernel.tables import MAX_LANES, aligned_zeros

# The large primes are for speeds of 0.95 and 1.1. Other large butterflies gain nothing.
RADICES = (19, 11, 8, 7, 6, 5, 4, 3, 2)

_of_thread = threading.local()


class Shape(NamedTuple):
    """The sizes of a block, in samples. Each pair is in the ratio of the two rates."""

    inputs: int
    outputs: int
    input_hop: int
    output_hop: int  # the outputs after these have wrapped around, and are dropped
    before: int  # how many of the inputs precede the first output


class Passes(NamedTuple):
    """An in-place FFT by decimation in frequency, which leaves its results out of order."""

    radices: Ints
    twiddles: Floats  # for each pass: [span, radix - 1, 2]


class Filter(NamedTuple):
    shape: Shape
    forward: Passes
    sources: Ints  # for each point that goes back, where `forward` left its bin
    gains: Floats  # [outputs, 2]: and the factor for that bin
    back: Passes
    places: Ints  # where `back` leaves each output
    opening_outputs: int
    opening: Floats  # [samples, opening_outputs]: what the first samples add to the first outputs


def supports(size: int) -> bool:
    """Whether an FFT of this size can be made of `RADICES`."""
    return pow(math.prod(RADICES), size.bit_length(), size) == 0


def shape(inputs: int, outputs: int, reach: int) -> Shape:
    """Blocks for a supported ratio, and a filter that reads `reach` inputs on either side.

    Larger blocks overlap less, but waste more at the end of a clip and fit the caches worse.
    """
    overlap = -(-2 * reach // inputs)

    def cost(periods: int) -> float:
        return (_work(periods * inputs) + _work(periods * outputs)) / (periods - overlap)

    periods = min(filter(supports, range(3 * overlap, 4 * overlap + 1)), key=cost)
    hop = periods - overlap
    return Shape(periods * inputs, periods * outputs, hop * inputs, hop * outputs, reach)


def bins(shape: Shape) -> Ints:
    """The frequencies of a block's outputs, in cycles a block and in the order of `np.fft`."""
    return np.fft.ifftshift(np.arange(shape.outputs, dtype=np.int64) - shape.outputs // 2)


def lay_out(shape: Shape, response: NDArray[np.complex128], opening: Doubles) -> Filter:
    """`response` is the DFT of a block's outputs for an impulse at the time of the first."""
    forward, bin_places = _passes(shape.inputs)
    back, places = _passes(shape.outputs)
    gains = response * np.exp(2j * np.pi * bins(shape) * shape.before / shape.inputs)
    # A forward transform of the bins in reverse is the inverse transform.
    reverse = -np.arange(shape.outputs)
    return Filter(
        shape,
        forward,
        bin_places[bins(shape)[reverse] % shape.inputs],
        _pairs(gains[reverse] / shape.outputs),
        back,
        places,
        opening.shape[1],
        opening.astype(np.float32).ravel(),
    )


def scratch_size(shape: Shape) -> int:
    """The floats for the points of both transforms. Samples wait in those of the second."""
    return 2 * MAX_LANES * (shape.inputs + max(shape.inputs, shape.outputs))


def apply(
    table: Filter, clips: PackedClips, counts: Ints, room: Floats | None = None
) -> PackedClips:
    """So many of each clip's first outputs, in one native call. Silence lies around each clip."""
    size, scratch = scratch_size(table.shape), getattr(_of_thread, "scratch", ())
    if len(scratch) < size:
        scratch = _of_thread.scratch = aligned_zeros(size)
    spans = clips.spans.copy()
    spans[:, 1] = counts.cumsum()
    spans[:, 0] = spans[:, 1] - counts
    total = spans[-1, 1]
    out = room[:total] if room is not None and total <= len(room) else np.empty(total, np.float32)
    _program()(*to_bytes(clips.samples), clips.spans, table, scratch, out, spans)
    return PackedClips(out, spans)


@once
def _program() -> Callable[..., None]:
    from feeder._dsp.kernel import overlap_save
    from feeder._jit import compiler

    return compiler.compile_program(overlap_save.filter_clips)


def _radices(size: int) -> list[int]:
    radices = []
    while size > 1:
        radices.append(next(radix for radix in RADICES if size % radix == 0))
        size //= radices[-1]
    return radices


def _work(size: int) -> int:
    """Memory bounds a pass up to radix 8, and getting the points in or out is like two more."""
    return size * sum(max(radix, 8) for radix in [*_radices(size), 8, 8])


def _passes(size: int) -> tuple[Passes, Ints]:
    """And where they leave each result."""
    radices, twiddles, places = _radices(size), [], np.zeros(1, np.int64)
    for radix in radices:
        span = size // radix
        turns = np.outer(np.arange(span), np.arange(1, radix)) / size
        twiddles.append(_pairs(np.exp(-2j * np.pi * turns)))
        places = np.add.outer(span * np.arange(radix), places).ravel()
        size = span
    return Passes(np.array(radices, np.int64), np.concatenate(twiddles)), places


def _pairs(values: NDArray[np.complex128]) -> Floats:
    return values.astype(np.complex64).ravel().view(np.float32)

"""The spectrogram kernel's last step: it writes mel sums to the batch row and takes logarithms."""

import math

from feeder._dsp.spectrogram.tables import BANDS_AT_ONCE, STAGING_STRIDE
from feeder._jit.vectors import LANES, FloatVector, Int, Pointer, VectorVariable, loop, vector_code

_LOGS_AT_ONCE = (4, 2)  # A logarithm is a long chain of dependent steps, so several overlap.
_PREFETCH_ROWS = 6


@vector_code
def write_bins(
    staging: Pointer, bins: Int, frames: Int, out: Pointer, width: Int, column: Int
) -> None:
    """Copy a chunk of frames to each bin's row. Long writes are faster than single vectors."""
    for row in loop(0, bins):
        source, target = staging + row * STAGING_STRIDE, out + column + row * width
        for i in loop(0, frames, LANES):
            (target + width * _PREFETCH_ROWS + i).prefetch()
            (target + i).store_first(frames - i, (source + i).load())


@vector_code
def write_bands(
    bins: Pointer,
    stride: Int,
    groups: Int,
    layout: Pointer,
    weights: Pointer,
    out: Pointer,
    width: Int,
    column: Int,
) -> None:
    """Write each mel band's weighted sum to its row, as far as the row reaches."""
    for group in loop(0, groups):
        entry = layout + group * (2 + 2 * BANDS_AT_ONCE)
        rows = [entry.load_int(2 + 2 * band) for band in range(BANDS_AT_ONCE)]
        firsts = [bins + entry.load_int(3 + 2 * band) * stride for band in range(BANDS_AT_ONCE)]
        sums = [VectorVariable(out) for _ in rows]
        group_weights = weights + entry.load_int(1)
        for i in loop(0, entry.load_int(0)):
            for band, (first, total) in enumerate(zip(firsts, sums, strict=True)):
                weight = group_weights.broadcast(i * BANDS_AT_ONCE + band)
                total.set(total.get() + (first + i * stride).load() * weight)
        for row, total in zip(rows, sums, strict=True):
            target = out + column + row * width
            target.store_first(width - column, total.get())
            (target + 2 * LANES).prefetch()


@vector_code
def replace_zeros(row: Pointer, frames: Int, value: FloatVector) -> None:
    for i in loop(0, frames, LANES):
        (row + i).store_first(frames - i, (row + i).load_first(frames - i).replace_zeros(value))


@vector_code
def find_peak(out: Pointer, bins: Int, width: Int, frames: Int) -> FloatVector:
    """Return the clip's greatest mel sum."""
    peaks = VectorVariable(out)
    for row in loop(0, bins):
        for i in loop(0, frames, LANES):
            peaks.set(peaks.get().at_least((out + row * width + i).load_first(frames - i)))
    return peaks.get().reduce(FloatVector.at_least)


@vector_code
def take_log(
    row: Pointer,
    frames: Int,
    offset: FloatVector,
    floor: FloatVector,
    gain: FloatVector,
    bias: FloatVector,
    lowest: FloatVector,
    highest: FloatVector,
) -> None:
    """Apply the formula of `LogScaling` to one row, in place."""

    def scale(sums: FloatVector) -> FloatVector:
        return (
            (_ln((sums + offset).at_least(floor)) * gain + bias).at_least(lowest).at_most(highest)
        )

    done = frames * 0
    for count in _LOGS_AT_ONCE:
        step = count * LANES
        start, done = done, frames // step * step
        for i in loop(start, done, step):
            positions = [row + i + j for j in range(0, step, LANES)]
            for position, result in [(position, scale(position.load())) for position in positions]:
                position.store(result)
    for i in loop(done, frames, LANES):
        (row + i).store_first(frames - i, scale((row + i).load_first(frames - i)))


def _ln(x: FloatVector) -> FloatVector:
    """Return the natural logarithm.

    It uses ln m = 2 atanh((m - 1) / (m + 1)), whose series reaches float32 precision in five terms.
    """
    mantissa, exponent = x.split_exponent()
    s = (mantissa - 1) / (mantissa + 1)
    square = s * s
    series = square * (2 / 9) + 2 / 7
    for coefficient in (2 / 5, 2 / 3, 2):
        series = series * square + coefficient
    # x - x is zero, except that it keeps NaN and infinity from passing as finite numbers.
    return s * series + (exponent * math.log(2) + (x - x))

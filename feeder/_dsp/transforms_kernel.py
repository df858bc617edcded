"""The kernels of transforms.py. Each `pool` is scratch memory for seeding a generator."""

import numpy as np

from feeder._core.arrays import (
    Bytes,
    Bytes2D,
    Doubles,
    Doubles2D,
    Floats,
    Floats2D,
    Ints,
    Ints2D,
    UInt64s,
)
from feeder._jit.compiler import native
from feeder._jit.random import RandomState, fill_normal, integer, random, seeded
from feeder._jit.vectors import LANES, FloatVector, Int, Pointer, VectorVariable, loop, vector_code

_POWER_FLOOR = 1e-10
_SUM_BLOCK = 2048  # Longer sums in float32 would lose precision.


def write_uniform(seeds: UInt64s, pool: UInt64s, out: Doubles2D) -> None:
    for i in range(len(seeds)):
        state = seeded(seeds[i], pool)
        for j in range(out.shape[1]):
            state, out[i, j] = random(state)


def write_normal(seeds: UInt64s, pool: UInt64s, out: Floats2D) -> None:
    for i in range(len(seeds)):
        fill_normal(seeded(seeds[i], pool), out[i])


def scale(samples: Floats, spans: Ints2D, gains: Floats, normalises_peak: bool) -> None:
    for i in range(len(spans)):
        clip = samples[spans[i, 0] : spans[i, 1]]
        peak = peak_of(clip, len(clip)) if normalises_peak else 0
        if peak != 0:
            _divide(clip, len(clip), peak)
        multiply(clip, len(clip), gains[i])


def preemphasise(samples: Floats, spans: Ints2D, coefficient: float) -> None:
    for i in range(len(spans)):
        clip = samples[spans[i, 0] : spans[i, 1]]
        _subtract_previous(clip, len(clip), coefficient)


def add_noise(
    samples: Floats,
    spans: Ints2D,
    ratios: Doubles,
    seeds: UInt64s,
    skipped: int,
    pool: UInt64s,
    buffer: Floats,
) -> None:
    for i in range(len(spans)):
        clip, state = samples[spans[i, 0] : spans[i, 1]], seeded(seeds[i], pool)
        for _ in range(skipped):
            state, _ = random(state)
        noise = buffer[: len(clip)]
        fill_normal(state, noise)
        add_scaled(clip, noise, len(clip), ratios[i] * np.sqrt(energy_of(clip) / energy_of(noise)))


def trim(
    samples: Floats, spans: Ints2D, threshold_db: Doubles, size: int, hop: int, powers: Doubles
) -> bool:
    """Narrow the spans. Return False if a clip is not finite."""
    for i in range(len(spans)):
        start, clip = spans[i, 0], samples[spans[i, 0] : spans[i, 1]]
        frames = (len(clip) - size % 2) // hop + 1 if len(clip) else 0
        if not _write_powers(clip, size, hop, powers[:frames]):
            return False
        loudest, first, last = 0.0, frames, -1
        for frame in range(frames):
            loudest = max(loudest, powers[frame])
        for frame in range(frames):
            if 10 * np.log10(powers[frame] / loudest) > threshold_db[0]:
                first, last = min(first, frame), frame
        spans[i, 0], spans[i, 1] = start + first * hop, start + min(len(clip), (last + 1) * hop)
    return True


def choose_masks(
    seeds: UInt64s,
    pool: UInt64s,
    lengths: Ints,
    most_frames: Ints,
    time_masks: int,
    frames: Bytes2D,
    most_bands: int,
    band_masks: int,
    bands: Bytes2D,
    widths: Ints,
) -> None:
    """Set the masked `frames` and `bands` of each row to 1. `widths` is scratch memory."""
    for i in range(len(seeds)):
        state = seeded(seeds[i], pool)
        state = _mark(state, frames[i, : lengths[i]], most_frames[i], widths[:time_masks])
        _mark(state, bands[i], most_bands, widths[:band_masks])


@native
def _mark(state: RandomState, marks: Bytes, most: int, widths: Ints) -> RandomState:
    for i in range(len(widths)):
        state, widths[i] = integer(state, min(most, len(marks)) + 1)
    for width in widths:
        state, start = integer(state, len(marks) - width + 1)
        for position in range(start, start + width):
            marks[position] = 1
    return state


@native
def _write_powers(clip: Floats, size: int, hop: int, powers: Doubles) -> bool:
    """Write each centred frame's mean square, as the difference of a running sum at its ends."""
    period, total, started, ended = max(2 * (len(clip) - 1), 1), 0.0, 0, 0
    position = -(size // 2)
    while ended < len(powers):
        next_start = started * hop - size // 2 if started < len(powers) else 2**62
        next_end = ended * hop - size // 2 + size
        stop = min(next_start, next_end)
        for at in range(position, stop):
            if not 0 <= at < len(clip):
                at = min(at % period, -at % period)
            total += np.float64(clip[at]) ** 2
        position = stop
        if stop == next_start:
            powers[started] = total
            started += 1
        else:
            powers[ended] = max((total - powers[ended]) / size, _POWER_FLOOR)
            ended += 1
    return bool(np.isfinite(total))


@native
def energy_of(samples: Floats) -> float:
    total = 0.0
    for start in range(0, len(samples), _SUM_BLOCK):
        total += _sum_squares(samples[start:], min(_SUM_BLOCK, len(samples) - start))
    return total


@vector_code
def _sum_squares(samples: Pointer, count: Int) -> FloatVector:
    total = VectorVariable(samples)
    for i in loop(0, count, LANES):
        values = (samples + i).load_first(count - i)
        total.set(total.get() + values * values)
    return total.get().reduce(FloatVector.__add__)


@vector_code
def peak_of(samples: Pointer, count: Int) -> FloatVector:
    peak = VectorVariable(samples)
    for i in loop(0, count, LANES):
        values = (samples + i).load_first(count - i)
        peak.set(peak.get().at_least(values.at_least(-values)))
    return peak.get().reduce(FloatVector.at_least)


@vector_code
def _divide(samples: Pointer, count: Int, divisor: FloatVector) -> None:
    for i in loop(0, count, LANES):
        (samples + i).store_first(count - i, (samples + i).load_first(count - i) / divisor)


@vector_code
def multiply(samples: Pointer, count: Int, factor: FloatVector) -> None:
    for i in loop(0, count, LANES):
        (samples + i).store_first(count - i, (samples + i).load_first(count - i) * factor)


@vector_code
def add_scaled(samples: Pointer, other: Pointer, count: Int, factor: FloatVector) -> None:
    for i in loop(0, count, LANES):
        added = (other + i).load_first(count - i) * factor
        (samples + i).store_first(count - i, (samples + i).load_first(count - i) + added)


@vector_code
def _subtract_previous(samples: Pointer, count: Int, coefficient: FloatVector) -> None:
    previous = VectorVariable(samples)
    for i in loop(0, count, LANES):
        current = (samples + i).load_first(count - i)
        delayed = previous.get().shuffle(current, range(LANES - 1, 2 * LANES - 1))
        (samples + i).store_first(count - i, current - delayed * coefficient)
        previous.set(current)

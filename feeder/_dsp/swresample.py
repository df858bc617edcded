"""The default resampler of ffmpeg's libswresample, in closed form: a Kaiser-windowed sinc."""

import functools
import math
from typing import Any

import numpy as np

from feeder._dsp.arrays import Audio, Floats, Ints
from feeder._dsp.filters import Doubles
from feeder._dsp.kernel import periodic
from feeder._dsp.waveform import write_waveform

_FILTER_SIZE = 32
_CUTOFF = 0.97
_KAISER_BETA = 9.0
_MAX_PHASES = 1024


def length(samples: int | Ints, from_rate: int | Ints, to_rate: int | Ints) -> Ints:
    """How many samples ffmpeg gives: the exact share rounded up, or a little less."""

    def outputs(inputs: Any) -> Any:
        return -(-inputs * to_rate // from_rate)

    # When the input ends, ffmpeg mirrors half of what its filter has not yet moved past.
    taps = _taps(from_rate, to_rate)
    passed = samples - taps // 2
    left = samples + taps // 2 - 1 - outputs(passed) * from_rate // to_rate
    total = np.maximum(outputs(passed + (left + 1) // 2), np.minimum(samples, 1))
    return np.where(from_rate == to_rate, samples, total)


def resample(audio: Audio, from_rate: int, to_rate: int) -> Floats:
    """Resample a clip that is not empty. One shorter than the filter bounces at its ends."""
    table, before, after = _plan(from_rate, to_rate)
    samples, count = len(audio), int(length(len(audio), from_rate, to_rate))
    periods = -(-count // (table.outputs * periodic.PERIODS_AT_ONCE)) * periodic.PERIODS_AT_ONCE
    stop = before + samples
    reach = max(periods * table.inputs + table.span, stop + len(after))
    padded = np.empty(reach, np.float32)
    write_waveform(audio, padded[before:])
    # The first sample is not repeated in its mirror image, but the last one is.
    clip = padded[before:stop]
    if samples > len(after):
        padded[:before] = clip[before:0:-1]
        padded[stop : stop + len(after)] = clip[after]
    else:
        padded[:before] = np.pad(clip, (before, 0), "reflect")[:before]
        padded[stop : stop + len(after)] = np.pad(clip, (0, len(after)), "symmetric")[samples:]
    out = np.empty(periods * table.outputs, np.float32)
    periodic.program()(padded, table, out)
    return out[:count]


def _bandwidth(from_rate: int | Ints, to_rate: int | Ints) -> Any:
    return np.minimum(to_rate * _CUTOFF / from_rate, 1.0)


def _taps(from_rate: int | Ints, to_rate: int | Ints) -> Any:
    return 2 * np.ceil(_FILTER_SIZE / 2 / _bandwidth(from_rate, to_rate)).astype(np.int64)


@functools.lru_cache(maxsize=16)
def _plan(from_rate: int, to_rate: int) -> tuple[periodic.Polyphase, int, Ints]:
    """The filter, how far it reaches before the clip, and the samples mirrored after it."""
    common = math.gcd(from_rate, to_rate)
    inputs, outputs = from_rate // common, to_rate // common
    taps, phases = int(_taps(from_rate, to_rate)), min(outputs, _MAX_PHASES)
    distance = np.arange(taps) - (taps // 2 - 1) - np.arange(phases + 1)[:, None] / phases
    window = np.i0(_KAISER_BETA * np.sqrt((1 - (2 * distance / taps) ** 2).clip(min=0)))
    bank = np.sinc(_bandwidth(from_rate, to_rate) * distance) * window
    bank /= bank[0].sum()
    bank[phases] = np.roll(bank[0], 1)

    def weights(output: int) -> Doubles:
        # Where the ratio has more phases than the bank, neighbouring ones are blended.
        phase, rest = divmod(output * inputs % outputs * phases, outputs)
        blend: Doubles = bank[phase] + (bank[phase + 1] - bank[phase]) * (rest / outputs)
        return blend

    table = periodic.polyphase(inputs, outputs, taps, weights)
    return table, taps // 2 - 1, -1 - np.arange(taps // 2)

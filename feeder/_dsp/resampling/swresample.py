"""Resamples as ffmpeg's libswresample does by default, with a Kaiser-windowed sinc filter."""

import functools
import math
from typing import Any

import numpy as np

from feeder._core.arrays import Doubles, Ints
from feeder._dsp.resampling.polyphase_tables import PolyphaseFilter, make_filter

_FILTER_SIZE = 32
_CUTOFF = 0.97
_KAISER_BETA = 9.0
_MAX_PHASES = 1024


def length(samples: int | Ints, from_rate: int | Ints, to_rate: int | Ints) -> Ints:
    """Return the number of samples that ffmpeg gives: the exact one rounded up, or a few less."""

    def outputs(inputs: Any) -> Any:
        return -(-inputs * to_rate // from_rate)

    # When the input ends, ffmpeg mirrors half of what its filter has not yet moved past.
    taps = _taps(from_rate, to_rate)
    passed = samples - taps // 2
    left = samples + taps // 2 - 1 - outputs(passed) * from_rate // to_rate
    total = np.maximum(outputs(passed + (left + 1) // 2), np.minimum(samples, 1))
    return np.where(from_rate == to_rate, samples, total)


def _bandwidth(from_rate: int | Ints, to_rate: int | Ints) -> Any:
    return np.minimum(to_rate * _CUTOFF / from_rate, 1.0)


def _taps(from_rate: int | Ints, to_rate: int | Ints) -> Any:
    return 2 * np.ceil(_FILTER_SIZE / 2 / _bandwidth(from_rate, to_rate)).astype(np.int64)


@functools.lru_cache(maxsize=16)
def get_filter(from_rate: int, to_rate: int) -> PolyphaseFilter:
    """Return the filter. It mirrors a clip's ends, repeatedly if the clip is short."""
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

    return make_filter(inputs, outputs, weights, before=taps // 2 - 1, mirrored=taps // 2)

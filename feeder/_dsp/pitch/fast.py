"""The default pitch tracker, which follows Boersma's 1993 paper on short-term autocorrelation.

A frame's candidates are a few peaks of its normalised autocorrelation, and "unvoiced". The best
path through the candidates is the pitch. The tracker is fast because it works at a low sample rate,
in float32, on blocks of frames. Its long calls all release the GIL.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Floats
from feeder._core.once import once
from feeder._dsp.resampling import resample

VERSION = 1  # Raise it when values change, so that stored pitch is made again.

_LOWEST_RATE = 8000
_SAMPLES_PER_PERIOD = 12  # at the highest pitch
_PERIODS_PER_WINDOW = 3  # at the lowest pitch
_LAGS_PER_SAMPLE = 2  # Peaks that fall between lags look lower, and lose to the octave below.
_CANDIDATES = 8
_BLOCK_FRAMES = 128
_COST_SECONDS = 0.01  # The kernel's transition costs are for frames this far apart.


class _PitchKernels(NamedTuple):
    """The compiled inner loops of the default pitch tracker."""

    cut_frames: Callable[..., None]
    find_candidates: Callable[..., None]
    choose_path: Callable[..., None]


@once
def load() -> _PitchKernels:
    """Compile the inner loops or read them from the cache. Numba is not imported until now."""
    from feeder._dsp.pitch import fast_kernel
    from feeder._jit.compiler import compile_kernel

    return _PitchKernels(*(compile_kernel(getattr(fast_kernel, n)) for n in _PitchKernels._fields))


def track(
    samples: Floats, sample_rate: int, centres: NDArray[np.float64], band: tuple[float, float]
) -> Floats:
    """Return the pitch in Hz, or 0, at each of the evenly spaced `centres` (in seconds)."""
    kernels, (fmin, fmax), frames = load(), band, len(centres)
    rate = max(_LOWEST_RATE, 1000 * math.ceil(_SAMPLES_PER_PERIOD * fmax / 1000))
    audio = resample(samples - samples.mean(), sample_rate, rate)
    pitch = np.zeros(frames, np.float32)
    peak = np.abs(audio).max()
    if not np.finfo(np.float32).tiny <= peak < np.inf:
        return pitch
    audio /= peak

    window, size, correction = _make_window(rate, fmin)
    starts = np.round(centres * rate).astype(np.int64) - len(window) // 2
    loudness = np.empty(frames, np.float32)
    hertz = np.empty((frames, _CANDIDATES), np.float32)
    strengths = np.empty_like(hertz)
    block = np.zeros((_BLOCK_FRAMES, size), np.float32)
    for first in range(0, frames, _BLOCK_FRAMES):
        part = slice(first, first + _BLOCK_FRAMES)
        windowed = block[: len(starts[part])]
        kernels.cut_frames(audio, starts[part], window, windowed, loudness[part])
        kernels.find_candidates(
            _autocorrelation(windowed),
            correction,
            loudness[part],
            rate * _LAGS_PER_SAMPLE,
            fmin,
            fmax,
            hertz[part],
            strengths[part],
        )
    step = centres[1] - centres[0] if frames > 1 else _COST_SECONDS
    origins = np.zeros(hertz.size, np.uint8)
    kernels.choose_path(hertz, strengths, _COST_SECONDS / step, origins, pitch)
    return pitch


@functools.lru_cache(maxsize=16)
def _make_window(rate: int, fmin: float) -> tuple[Floats, int, Floats]:
    """Return the window, the FFT size, and the factor for each lag that undoes the taper."""
    from scipy import fft

    length = round(_PERIODS_PER_WINDOW * rate / fmin) | 1
    longest_lag = math.ceil(rate / fmin) + 2
    size = 2 * fft.next_fast_len((length + longest_lag + 1) // 2, real=True)
    window = np.hanning(length + 2)[1:-1].astype(np.float32)
    of_window = _autocorrelation(np.pad(window, (0, size - length))[None])[0]
    return window, size, of_window[0] / of_window[: longest_lag * _LAGS_PER_SAMPLE]


def _autocorrelation(frames: Floats) -> Floats:
    from scipy import fft

    spectrum = fft.rfft(frames)
    spectrum *= spectrum.conj()
    return np.ascontiguousarray(fft.irfft(spectrum, frames.shape[1] * _LAGS_PER_SAMPLE), np.float32)

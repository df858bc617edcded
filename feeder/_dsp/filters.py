"""The window and the mel filter bank, in float64. Importing librosa for them would take seconds."""

import math

import numpy as np
from numpy.typing import NDArray

from feeder._dsp.settings import MelSettings, SpectrumSettings

Doubles = NDArray[np.float64]

# Slaney's scale is linear up to a knee and logarithmic above it.
_KNEE_HZ = 1000.0
_KNEE_MEL = 15.0
_LOG_STEP = math.log(6.4) / 27


def window(settings: SpectrumSettings) -> Doubles:
    """[n_fft]: the window, centred among zeros."""
    length = settings.win_length or settings.n_fft
    period = length - 1 if settings.window == "hann-symmetric" else length
    start = (settings.n_fft - length) // 2
    weights = np.zeros(settings.n_fft)
    weights[start : start + length] = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(length) / period)
    return weights


def mel_bank(settings: MelSettings) -> Doubles:
    """[n_mels, n_fft // 2 + 1]: triangles whose corners are evenly spaced in mel."""
    spacing = _htk_corners if settings.mel_scale == "htk" else _slaney_corners
    corners = spacing(*settings.band, settings.n_mels + 2)[:, None]
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    hz = np.arange(settings.n_fft // 2 + 1) * (2 * settings.nyquist / settings.n_fft)
    bank: Doubles = np.minimum((hz - low) / (peak - low), (high - hz) / (high - peak)).clip(min=0)
    if settings.mel_norm == "slaney":
        bank *= 2 / (high - low)
    return bank


def _htk_corners(fmin: float, fmax: float, count: int) -> Doubles:
    return np.geomspace(700 + fmin, 700 + fmax, count, dtype=np.float64) - 700


def _slaney_corners(fmin: float, fmax: float, count: int) -> Doubles:
    def to_mel(hz: float) -> float:
        ratio = hz / _KNEE_HZ
        return _KNEE_MEL * ratio if ratio < 1 else _KNEE_MEL + math.log(ratio) / _LOG_STEP

    mel = np.linspace(to_mel(fmin), to_mel(fmax), count)
    ratio = np.where(mel < _KNEE_MEL, mel / _KNEE_MEL, np.exp(_LOG_STEP * (mel - _KNEE_MEL)))
    return _KNEE_HZ * ratio

"""Builds the STFT window and the mel filter bank, in float64.

librosa has both, but importing it would take seconds.
"""

import math

import numpy as np

from feeder._core.arrays import Doubles
from feeder._dsp.spectrogram.settings import MelSettings, SpectrumSettings

# Slaney's scale is linear up to a knee and logarithmic above it.
_KNEE_HZ = 1000.0
_KNEE_MEL = 15.0
_LOG_STEP = math.log(6.4) / 27


def window(settings: SpectrumSettings) -> Doubles:
    """Return the window [n_fft], centred among zeros."""
    length = settings.win_length or settings.n_fft
    period = length - 1 if settings.window == "hann-symmetric" else length
    start = (settings.n_fft - length) // 2
    weights = np.zeros(settings.n_fft)
    weights[start : start + length] = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(length) / period)
    return weights


def mel_bank(settings: MelSettings) -> Doubles:
    """Return [n_mels, n_fft // 2 + 1]: triangles whose corners are evenly spaced in mel."""
    spacing = _htk_corners if settings.mel_scale == "htk" else _slaney_corners
    corners = spacing(*settings.band, settings.n_mels + 2)[:, None]
    hz = np.arange(settings.n_fft // 2 + 1, dtype=np.float64) * (
        2 * settings.nyquist / settings.n_fft
    )
    if settings.mel_triangles == "mel":
        to_mel = _htk_mel if settings.mel_scale == "htk" else _slaney_mel
        bank = _triangles(np.vectorize(to_mel)(corners), np.vectorize(to_mel)(hz))
    else:
        bank = _triangles(corners, hz)
    if settings.mel_norm == "slaney":
        bank *= 2 / (corners[2:] - corners[:-2])
    return bank


def faintest_noise(settings: MelSettings) -> float:
    """Return the standard deviation of the faintest white noise that shows in the mel.

    That is the noise that lifts one band above the logarithm's floor.
    """
    if settings.zero_value:
        return 0.0
    widest = mel_bank(settings).sum(axis=1).max(initial=np.finfo(np.float32).tiny)
    magnitude = max(
        (max(settings.log_floor, settings.log_offset) / widest) ** (1 / settings.power),
        math.sqrt(max(settings.power_offset, settings.power_floor)),
    )
    return float(magnitude / np.linalg.norm(window(settings)) / (1 + settings.preemphasis))


def _triangles(corners: Doubles, x: Doubles) -> Doubles:
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    bank: Doubles = np.minimum((x - low) / (peak - low), (high - x) / (high - peak)).clip(min=0)
    return bank


def _htk_mel(hz: float) -> float:
    return 1127 * math.log1p(hz / 700)


def _htk_corners(fmin: float, fmax: float, count: int) -> Doubles:
    return np.geomspace(700 + fmin, 700 + fmax, count, dtype=np.float64) - 700


def _slaney_mel(hz: float) -> float:
    ratio = hz / _KNEE_HZ
    return _KNEE_MEL * ratio if ratio < 1 else _KNEE_MEL + math.log(ratio) / _LOG_STEP


def _slaney_corners(fmin: float, fmax: float, count: int) -> Doubles:
    mel = np.linspace(_slaney_mel(fmin), _slaney_mel(fmax), count)
    ratio = np.where(mel < _KNEE_MEL, mel / _KNEE_MEL, np.exp(_LOG_STEP * (mel - _KNEE_MEL)))
    return _KNEE_HZ * ratio

"""Computes the YIN pitch that Glow-TTS's multispeaker pattern files hold.

The frame and hop lengths are fixed, whatever the mel settings are.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from feeder._core.arrays import Audio, Doubles, Floats, Ints
from feeder._dsp.arrays import to_float

_FRAME_LENGTH = 1024
_HOP_LENGTH = 256
_FMIN, _FMAX = 100, 500
_THRESHOLD = 0.4
_BLOCK_FRAMES = 256


def pitch(audio: Audio, sample_rate: int) -> Floats:
    """Return the pitch [1 + samples // 256], scaled to [0, 1] within the clip.

    As in the pattern files, an unvoiced frame counts as 0 Hz, but digital silence as 500 Hz.
    """
    min_lag, lags = sample_rate // _FMAX, sample_rate // _FMIN
    if min_lag < 1 or lags > _FRAME_LENGTH:
        raise ValueError(
            f"sample_rate={sample_rate}: must be from {_FMAX} to {_FRAME_LENGTH * _FMIN}"
        )
    if not len(audio):
        raise ValueError("the audio is empty, so it has no pitch")
    padding = (_FRAME_LENGTH + _HOP_LENGTH - len(audio) % _HOP_LENGTH) // 2
    padded = np.pad(to_float(audio).astype(np.float64), padding, "reflect")
    frames = sliding_window_view(padded, _FRAME_LENGTH)[::_HOP_LENGTH][
        : 1 + len(audio) // _HOP_LENGTH
    ]
    blocks = np.split(frames, range(_BLOCK_FRAMES, len(frames), _BLOCK_FRAMES))
    periods = np.concatenate([_first_dip(_differences(b, lags), min_lag) for b in blocks])
    hertz = np.where(periods > 0, sample_rate / np.maximum(periods, 1), 0)
    scaled: Floats = ((hertz - hertz.min()) / (np.ptp(hertz) + 1e-7)).astype(np.float32)
    return scaled


def _differences(frames: Doubles, lags: int) -> Doubles:
    """Return YIN's cumulative mean normalised difference [frames, lags]."""
    spectrum = np.fft.rfft(frames, 2 * _FRAME_LENGTH)
    products = np.fft.irfft(spectrum * spectrum.conj())[:, 1:lags]
    energy = np.cumsum(frames**2, axis=1)
    lag = np.arange(1, lags)
    squares = (
        energy[:, _FRAME_LENGTH - 1 - lag] + energy[:, -1:] - energy[:, lag - 1] - 2 * products
    )
    return np.pad(lag * squares / (np.cumsum(squares, axis=1) + 1e-8), ((0, 0), (1, 0)))


def _first_dip(differences: Doubles, min_lag: int) -> Ints:
    """Return the lag at the bottom of each frame's first dip under the threshold, or 0 if none."""
    searched = differences[:, min_lag:]
    reached = np.logical_or.accumulate(searched < _THRESHOLD, axis=1)
    bottoms = reached & (np.diff(searched, axis=1, append=np.inf) >= 0)
    return np.where(reached[:, -1], min_lag + bottoms.argmax(axis=1), 0)

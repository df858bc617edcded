"""The YIN pitch that multispeaker pattern files hold. Its sizes are fixed, whatever the mel's."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Floats
from feeder._dsp.arrays import to_float

_FRAME = 1024
_HOP = 256
_FMIN, _FMAX = 100, 500
_THRESHOLD = 0.4
_BLOCK_FRAMES = 256


def pitch(audio: Audio, sample_rate: int) -> Floats:
    """Pitch [1 + samples // 256], scaled so that the clip's lowest is 0 and its highest 1.

    As in those files, an unvoiced frame counts as 0 Hz, but digital silence as 500 Hz.
    """
    shortest, lags = sample_rate // _FMAX, sample_rate // _FMIN
    if shortest < 1 or lags > _FRAME:
        raise ValueError(f"sample_rate={sample_rate}: must be from {_FMAX} to {_FRAME * _FMIN}")
    if not len(audio):
        raise ValueError("the audio is empty, so it has no pitch")
    edge = (_FRAME + _HOP - len(audio) % _HOP) // 2
    padded = np.pad(to_float(audio).astype(np.float64), edge, "reflect")
    frames = sliding_window_view(padded, _FRAME)[::_HOP][: 1 + len(audio) // _HOP]
    blocks = np.split(frames, range(_BLOCK_FRAMES, len(frames), _BLOCK_FRAMES))
    periods = np.concatenate([_first_dip(_differences(b, lags), shortest) for b in blocks])
    hertz = np.where(periods > 0, sample_rate / np.maximum(periods, 1), 0)
    scaled: Floats = ((hertz - hertz.min()) / (np.ptp(hertz) + 1e-7)).astype(np.float32)
    return scaled


def _differences(frames: NDArray[np.float64], lags: int) -> NDArray[np.float64]:
    """YIN's cumulative mean normalised difference, [frames, lags]."""
    spectrum = np.fft.rfft(frames, 2 * _FRAME)
    products = np.fft.irfft(spectrum * spectrum.conj())[:, 1:lags]
    energy = np.cumsum(frames**2, axis=1)
    lag = np.arange(1, lags)
    squares = energy[:, _FRAME - 1 - lag] + energy[:, -1:] - energy[:, lag - 1] - 2 * products
    return np.pad(lag * squares / (np.cumsum(squares, axis=1) + 1e-8), ((0, 0), (1, 0)))


def _first_dip(differences: NDArray[np.float64], shortest: int) -> NDArray[np.int64]:
    """The lag at the bottom of each frame's first dip under the threshold, or 0 without one."""
    searched = differences[:, shortest:]
    reached = np.logical_or.accumulate(searched < _THRESHOLD, axis=1)
    bottoms = reached & (np.diff(searched, axis=1, append=np.inf) >= 0)
    return np.where(reached[:, -1], shortest + bottoms.argmax(axis=1), 0)

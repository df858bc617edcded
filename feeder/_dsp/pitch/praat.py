"""Tracks pitch with Praat's autocorrelation method.

Praat is under the GPL, so nothing else in Feeder depends on it.
"""

import math
import threading
from typing import Any

import numpy as np

from feeder._core.arrays import Floats
from feeder._core.errors import SettingsError

_PERIODS_PER_WINDOW = 3

_praat_lock = threading.Lock()  # Praat keeps its state in globals.


def not_installed_error() -> SettingsError:
    return SettingsError(
        'The pitch tracker "praat" needs praat-parselmouth, which is under the GPL. '
        'Run `pip install "speech-feeder[praat]"`, or use the tracker "fast".'
    )


def load() -> Any:
    try:
        import parselmouth
    except ImportError as error:
        raise not_installed_error() from error
    return parselmouth


def track(
    samples: Floats, rate: int, hop: int, first_centre: float, band: tuple[float, float]
) -> tuple[int, Floats]:
    """Return the index of the frame nearest to Praat's first, and the pitch from there on."""
    parselmouth = load()
    fmin, fmax = band
    if len(samples) <= _PERIODS_PER_WINDOW * rate / fmin:
        return 0, np.zeros(0, np.float32)
    try:
        with _praat_lock:
            sound = parselmouth.Sound(samples.astype(np.float64), sampling_frequency=rate)
            found = sound.to_pitch(time_step=hop / rate, pitch_floor=fmin, pitch_ceiling=fmax)
            pitch = found.selected_array["frequency"].astype(np.float32)
    except parselmouth.PraatError as error:
        raise ValueError(f"Praat found no pitch: {' '.join(str(error).split())}") from error
    praat_centre = (
        len(samples) - (len(pitch) - 1) * hop
    ) / 2  # Its frames are centred in the clip.
    return math.floor((praat_centre - first_centre) / hop + 0.5), pitch

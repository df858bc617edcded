"""Praat's own autocorrelation pitch. It is under the GPL, so nothing else depends on it."""

import math
import threading
from typing import Any

import numpy as np

from feeder._core.arrays import Floats
from feeder._core.errors import SettingsError

_PERIODS_PER_WINDOW = 3

_running = threading.Lock()  # Praat keeps its state in globals


def not_installed() -> SettingsError:
    return SettingsError(
        'The pitch tracker "praat" needs praat-parselmouth, which is under the GPL. '
        'Run `pip install "speech-feeder[praat]"`, or use the tracker "fast".'
    )


def load() -> Any:
    try:
        import parselmouth
    except ImportError as error:
        raise not_installed() from error
    return parselmouth


def track(
    samples: Floats, rate: int, hop: int, first_centre: float, band: tuple[float, float]
) -> tuple[int, Floats]:
    """Which of our frames is nearest to Praat's first, and Praat's pitch from there on."""
    parselmouth = load()
    fmin, fmax = band
    if len(samples) <= _PERIODS_PER_WINDOW * rate / fmin:
        return 0, np.zeros(0, np.float32)
    try:
        with _running:
            sound = parselmouth.Sound(samples.astype(np.float64), sampling_frequency=rate)
            found = sound.to_pitch(time_step=hop / rate, pitch_floor=fmin, pitch_ceiling=fmax)
            pitch = found.selected_array["frequency"].astype(np.float32)
    except parselmouth.PraatError as error:
        raise ValueError(f"Praat found no pitch: {' '.join(str(error).split())}") from error
    its_first_centre = (len(samples) - (len(pitch) - 1) * hop) / 2  # It centres them in the clip.
    return math.floor((its_first_centre - first_centre) / hop + 0.5), pitch

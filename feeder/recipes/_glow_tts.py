"""Glow_TTS's texts, and the pitch that it borrows from a recording at inference."""

import numpy as np
from numpy.typing import NDArray

from feeder._features.clip import Clip
from feeder.recipes import _yin


def upper(text: str) -> str:
    """Not the whole text filter, which would change some texts that have been through it."""
    return text.upper()


def pitch(clip: Clip, generator: np.random.Generator, sample_rate: int) -> NDArray[np.float32]:
    return _yin.pitch(clip["pitch_wav"], sample_rate)

"""Generated recordings and transcripts."""

from pathlib import Path

import numpy as np
import soundfile

WORDS = ["a", "bird", "can", "fly", "home", "in", "no", "rain", "see", "the", "two", "we"]


def write_clip(path: Path, number: int, samples: int, sample_rate: int) -> None:
    """Write a 16-bit WAV file of harmonics and noise. Pitch and level depend on `number`."""
    generator = np.random.default_rng(number)
    seconds = np.arange(samples) / sample_rate
    pitch = generator.uniform(90, 260) * (1 + 0.2 * np.sin(generator.uniform(3, 9) * seconds))
    phase = 2 * np.pi * np.cumsum(pitch) / sample_rate
    audio = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12))
    audio *= 0.6 + 0.4 * np.sin(generator.uniform(10, 30) * seconds)
    audio += generator.normal(0, 0.05, samples)
    audio *= generator.uniform(0.2, 0.7) / np.abs(audio).max()
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, sample_rate, "PCM_16", format="WAV")


def sentence(number: int) -> str:
    """Two or three English words."""
    words = np.random.default_rng(number).choice(WORDS, 2 + number % 2, replace=False)
    return " ".join(words).capitalize() + "."

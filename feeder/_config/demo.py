"""Generates a small speech-like corpus, so that the demo needs no download.

Every letter has its own sound (two formants over a buzz or a hiss) and lasts equally long, and
every speaker has a pitch of their own, so a small model can learn the mel from the text.
"""

from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from feeder._io.cache_files import locked, write_atomically

DEMO_PATH = "<demo>"

_CLIPS = 256
_RATE = 22_050
_LETTER_SAMPLES = 2048
_PITCHES = {"alto": 196.0, "bass": 98.0, "soprano": 262.0, "tenor": 131.0}
# The two formants of each letter, in Hz.
_VOICED = {
    "a": (800, 1200),
    "e": (500, 1900),
    "i": (300, 2400),
    "o": (500, 850),
    "u": (320, 750),
    "l": (380, 1300),
    "m": (260, 1000),
    "n": (280, 1600),
}
_UNVOICED = {"f": (2000, 7000), "h": (900, 1800), "s": (5200, 7500), "t": (3200, 4400)}


def demo_corpus(cache: Path) -> Path:
    """Returns the demo corpus's manifest. The corpus is generated in `cache` on first use."""
    folder = cache / "demo-1"
    manifest = folder / "list.txt"
    (folder / "wavs").mkdir(parents=True, exist_ok=True)
    with locked(cache, "write the demo corpus", "demo-1.lock"):
        if not manifest.exists():
            write_atomically(manifest, "".join(_generate(folder)).encode())
    return manifest


def _generate(folder: Path) -> list[str]:
    rng = np.random.RandomState(0)  # the legacy generator never changes its output
    voices = {speaker: _letter_sounds(pitch, rng) for speaker, pitch in _PITCHES.items()}
    lines = []
    for number in range(_CLIPS):
        speaker = list(voices)[number % len(voices)]
        text = " ".join(_random_word(rng) for _ in range(rng.randint(2, 8)))
        audio = np.concatenate([voices[speaker][letter] for letter in text])
        audio += rng.normal(0, 1e-3, len(audio))
        soundfile.write(folder / f"wavs/{number:03}.wav", audio, _RATE, "PCM_16")
        lines.append(f"wavs/{number:03}.wav|{speaker}|{text}\n")
    return lines


def _random_word(rng: np.random.RandomState) -> str:
    syllables = range(rng.randint(1, 4))
    return "".join(rng.choice(list("fhlmnst")) + rng.choice(list("aeiou")) for _ in syllables)


def _letter_sounds(pitch: float, rng: np.random.RandomState) -> dict[str, NDArray[np.float64]]:
    buzz = (np.arange(_LETTER_SAMPLES) * pitch / _RATE) % 1 - 0.5
    hiss = rng.normal(size=_LETTER_SAMPLES)
    frequencies = np.fft.rfftfreq(_LETTER_SAMPLES, 1 / _RATE)
    envelope = np.hanning(_LETTER_SAMPLES) ** 0.25
    sounds = {" ": np.zeros(_LETTER_SAMPLES)}
    for source, letters, level in ((buzz, _VOICED, 0.5), (hiss, _UNVOICED, 0.15)):
        for letter, formants in letters.items():
            peaks = sum(1 / (1 + ((frequencies - f) / (60 + f / 20)) ** 2) for f in formants)
            sound = np.fft.irfft(np.fft.rfft(source) * peaks) * envelope
            sounds[letter] = sound * level / np.abs(sound).max()
    return sounds

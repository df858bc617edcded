"""Computes each trainer's mel the slow and obvious way, in float64 and without Feeder's code."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np


def ln_max(floor):
    return lambda mel: np.log(np.maximum(mel, floor))


def root(offset):
    return lambda power: np.sqrt(power + offset)


def squared(power):
    return power


@dataclass(frozen=True)
class MelDefinition:
    """The sizes and formulas with which one trainer computes its mel spectrogram."""

    rate: int
    n_fft: int
    hop: int
    win: int
    mels: int
    fmin: float
    fmax: float
    centre: bool
    spectrum: Callable
    finish: Callable
    htk: bool = False
    area_norm: bool = True
    symmetric: bool = False
    pad_mode: str = "reflect"
    filter_rate: int | None = None
    zeros: int = 0
    keep: Callable = lambda frames: frames
    emphasis: float = 0
    subtraction: float = 0
    from_start: bool = False
    linear_in_mel: bool = False


def whisper_levels(mel):
    x = np.log10(np.maximum(mel, 1e-10))
    return (np.maximum(x, x.max(initial=-np.inf) - 8) + 4) / 4


def coqui_levels(mel):
    db = 20 * np.log10(np.maximum(mel, 1e-8)) - 20
    return np.clip(8 * (db + 100) / 100 - 4, -4, 4)


def sovits_levels(mel):
    return 2 * (ln_max(1e-5)(mel) + 12) / 14 - 1


def tacotron_levels(mel):
    return np.clip(8 * (20 * np.log10(np.maximum(mel, 1e-5)) + 100) / 100 - 4, -4, 4)


def glow_levels(mel):
    return np.clip(8 * (20 * np.log10(mel + 1e-7) + 100) / 100 - 4, -4, 4)


def toucan_levels(mel):
    return np.log10(np.where(mel == 0, 1e-8, mel))


def all_but_last(frames):
    return max(frames - 1, 0)


SAME, CENTRE = False, True
LN = ln_max(1e-5)
TORCHAUDIO = {"htk": True, "area_norm": False}
NEW_NEMO = {"pad_mode": "constant", "keep": all_but_last}

HIFIGAN = MelDefinition(22050, 1024, 256, 1024, 80, 0, 8000, SAME, root(1e-9), LN)
BIGVGAN_24K = MelDefinition(24000, 1024, 256, 1024, 100, 0, 12000, SAME, root(1e-9), LN)
VOCOS = MelDefinition(
    24000, 1024, 256, 1024, 100, 0, 12000, CENTRE, np.sqrt, ln_max(1e-7), **TORCHAUDIO
)
COQUI = MelDefinition(22050, 1024, 256, 1024, 80, 0, 11025, CENTRE, np.sqrt, coqui_levels)
XTTS = MelDefinition(22050, 1024, 256, 1024, 80, 0, 8000, CENTRE, squared, LN, htk=True)
NEMO = MelDefinition(22050, 1024, 256, 1024, 80, 0, 8000, CENTRE, np.sqrt, LN, symmetric=True)
FASTPITCH = replace(NEMO, finish=lambda mel: np.log(mel + 1e-5))
WHISPER = MelDefinition(
    16000, 400, 160, 400, 80, 0, 8000, CENTRE, squared, whisper_levels, keep=all_but_last
)
TACOTRON = MelDefinition(
    16000, 2048, 200, 800, 80, 0, 8000, CENTRE, np.sqrt, tacotron_levels, emphasis=0.97
)
GLOW = MelDefinition(
    24000, 2048, 256, 1024, 80, 125, 7600, CENTRE, np.sqrt, glow_levels, emphasis=0.97
)

DEFINITIONS = {
    "hifigan": HIFIGAN,
    "hifigan-loss": replace(HIFIGAN, fmax=11025),
    "matcha": replace(HIFIGAN, finish=lambda mel: (LN(mel) + 5.536622) / 2.116101),
    "bigvgan-22k": HIFIGAN,
    "bigvgan-v2-22k": replace(HIFIGAN, fmax=11025),
    "bigvgan-24k": BIGVGAN_24K,
    "bigvgan-v2-44k-256x": MelDefinition(
        44100, 1024, 256, 1024, 128, 0, 22050, SAME, root(1e-9), LN
    ),
    "bigvgan-v2-44k-512x": MelDefinition(
        44100, 2048, 512, 2048, 128, 0, 22050, SAME, root(1e-9), LN
    ),
    "vits": MelDefinition(22050, 1024, 256, 1024, 80, 0, 11025, SAME, root(1e-6), LN),
    "gpt-sovits": MelDefinition(32000, 2048, 640, 2048, 128, 0, 16000, SAME, root(1e-8), LN),
    "gpt-sovits-v3": MelDefinition(
        24000, 1024, 256, 1024, 100, 0, 12000, SAME, root(1e-8), sovits_levels
    ),
    "gpt-sovits-v4": MelDefinition(
        32000, 1280, 320, 1280, 100, 0, 16000, SAME, root(1e-8), sovits_levels
    ),
    "vocos": VOCOS,
    "f5-tts": replace(VOCOS, finish=LN),
    "f5-tts-bigvgan": BIGVGAN_24K,
    "styletts2": replace(
        MelDefinition(24000, 2048, 300, 1200, 80, 0, 8000, CENTRE, squared, LN, **TORCHAUDIO),
        finish=lambda mel: (np.log(mel + 1e-5) + 4) / 4,
        filter_rate=16000,
        zeros=5000,
        keep=lambda frames: frames - frames % 2,
    ),
    "coqui": COQUI,
    "coqui-tacotron2": replace(COQUI, fmax=8000, finish=ln_max(1e-8)),
    "xtts-dvae": XTTS,
    "xtts-conditioning": replace(XTTS, n_fft=2048),
    "xtts-conditioning-no-perceiver": replace(XTTS, n_fft=4096, hop=1024, win=4096),
    "espnet": replace(
        MelDefinition(22050, 1024, 256, 1024, 80, 80, 7600, CENTRE, np.sqrt, LN),
        spectrum=lambda power: np.sqrt(np.maximum(power, 1e-10)),
        finish=lambda mel: np.log10(np.maximum(mel, 1e-10)),
    ),
    "nemo-fastpitch": replace(FASTPITCH, **NEW_NEMO),
    "nemo-fastpitch-legacy": FASTPITCH,
    "nemo-hifigan": replace(NEMO, centre=SAME, **NEW_NEMO),
    "nemo-hifigan-legacy": replace(NEMO, centre=SAME),
    "nemo-tts-dataset": replace(NEMO, spectrum=root(1e-9), finish=ln_max(np.finfo("f4").tiny)),
    "whisper": WHISPER,
    "whisper-128": replace(WHISPER, mels=128),
    "tacotron": TACOTRON,
    "glow-tts": GLOW,
    "pwgan": replace(GLOW, rate=16000),
    "pvcgan": replace(GLOW, fmin=0, fmax=12000),
    "ge2e": HIFIGAN,
    "waveglow": replace(
        MelDefinition(22050, 1024, 256, 1024, 80, 0, 8000, SAME, np.sqrt, LN, **TORCHAUDIO),
        from_start=True,
        pad_mode="constant",
        linear_in_mel=True,
    ),
    "toucan": MelDefinition(
        16000, 1024, 256, 1024, 128, 40, 8000, CENTRE, squared, toucan_levels, **TORCHAUDIO
    ),
}


def emphasised(audio, coefficient):
    signal = audio / 32768 if audio.dtype == np.int16 else audio.astype(np.float64)
    return np.append(signal[:1], signal[1:] - coefficient * signal[:-1]) if coefficient else signal


def padded(audio, definition):
    signal = emphasised(audio, definition.emphasis)
    edge = definition.n_fft // 2 if definition.centre else (definition.n_fft - definition.hop) // 2
    if definition.from_start:  # Every hop that holds a sample starts a frame.
        edge = (0, definition.n_fft - 1)
    return np.pad(np.pad(signal, definition.zeros), edge, mode=definition.pad_mode)


def spectrum(audio, definition):
    """Return the spectrum [n_fft // 2 + 1, frames]."""
    hann = (
        np.hanning(definition.win) if definition.symmetric else np.hanning(definition.win + 1)[:-1]
    )
    margin = definition.n_fft - definition.win
    window = np.pad(hann, (margin // 2, margin - margin // 2))
    signal = padded(audio, definition)
    starts = range(0, len(signal) - definition.n_fft + 1, definition.hop)
    frames = [
        signal[start : start + definition.n_fft] for start in starts[: definition.keep(len(starts))]
    ]
    power = np.abs(np.fft.rfft(np.reshape(frames, (-1, definition.n_fft)) * window)) ** 2
    if definition.subtraction and len(power):
        magnitude = np.sqrt(power)
        power = np.maximum(magnitude - definition.subtraction * magnitude.mean(axis=0), 0) ** 2
    return definition.spectrum(power.T)


def filter_bank(definition):
    def to_mel(hz):
        if definition.htk:
            return 2595 * np.log10(1 + hz / 700)
        return 3 * hz / 200 if hz < 1000 else 15 + 27 * np.log(hz / 1000) / np.log(6.4)

    def to_hz(mel):
        if definition.htk:
            return 700 * (10 ** (mel / 2595) - 1)
        return 200 * mel / 3 if mel < 15 else 1000 * 6.4 ** ((mel - 15) / 27)

    corners = [
        to_hz(m)
        for m in np.linspace(to_mel(definition.fmin), to_mel(definition.fmax), definition.mels + 2)
    ]
    hz = np.fft.rfftfreq(definition.n_fft, 1 / (definition.filter_rate or definition.rate))
    bank = []
    for band in range(definition.mels):
        low, _, high = triangle = corners[band : band + 3]
        height = 2 / (high - low) if definition.area_norm else 1
        axis = np.vectorize(to_mel) if definition.linear_in_mel else np.asarray
        bank.append(np.interp(axis(hz), axis(triangle), [0, height, 0]))
    return np.array(bank)


def mel(audio, definition):
    """Return the mel spectrogram [mels, frames]."""
    return definition.finish(filter_bank(definition) @ spectrum(audio, definition))

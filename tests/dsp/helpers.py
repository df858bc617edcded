import msgspec
import numpy as np

from feeder._dsp.settings import PRESETS, MelSettings
from feeder._dsp.spectrogram import Spectrogram

GUARD = 64
UNTOUCHED = np.float32(-12345)


def mel_settings(preset, **overrides):
    return msgspec.convert({**PRESETS[preset], **overrides}, MelSettings)


def noise(samples, seed=0):
    """Int16 noise, which has energy in every bin."""
    return np.random.default_rng(seed).integers(-20000, 20000, samples, dtype=np.int16)


def fading(samples):
    """A loud float32 tone in noise that fades to nothing, passing every preset's floor."""
    time = np.arange(samples)
    sound = 0.9 * np.sin(0.3 * time) + noise(samples) / 2e5
    return (sound * np.geomspace(8, 1e-11, samples)).astype(np.float32)


def guarded(*shape):
    """An unaligned row amid other memory, and a check that only the row was written."""
    memory = np.full(np.prod(shape, dtype=int) + 2 * GUARD + 1, UNTOUCHED)

    def check():
        assert (memory[: GUARD + 1] == UNTOUCHED).all()
        assert (memory[-GUARD:] == UNTOUCHED).all()

    return memory[GUARD + 1 : -GUARD].reshape(shape), check


def compute(settings, audio, spare=0):
    """The frames of `audio`, having checked the padding and the memory around the row."""
    spectrogram = settings if isinstance(settings, Spectrogram) else Spectrogram(settings)
    frames = spectrogram.frames(len(audio))
    out, check_surroundings = guarded(spectrogram.bins, frames + spare)
    spectrogram.write(audio, out, pad=-11.5)
    check_surroundings()
    assert (out[:, frames:] == -11.5).all()
    return out[:, :frames]


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def assert_same_spectrum(actual, expected):
    """Float32 rounding in an FFT is relative to the loudest bin."""
    assert_close(actual, expected, 2e-6 * expected.max(initial=0))

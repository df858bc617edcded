"""Test signals and array checks for the DSP tests."""

import msgspec
import numpy as np

from feeder._dsp.arrays import PackedClips, to_float
from feeder._dsp.spectrogram import Spectrogram
from feeder._dsp.spectrogram.settings import PRESETS, MelSettings
from feeder._dsp.transforms import trim

GUARD = 64
UNTOUCHED = np.float32(-12345)


def mel_settings(preset, **overrides):
    return msgspec.convert({**PRESETS[preset], **overrides}, MelSettings)


def noise(samples, seed=0):
    """Return int16 noise, which has energy in every bin."""
    return np.random.default_rng(seed).integers(-20000, 20000, samples, dtype=np.int16)


def fading_tone(samples):
    """Return a loud float32 tone in noise that fades out, passing every preset's floor."""
    time = np.arange(samples)
    sound = 0.9 * np.sin(0.3 * time) + noise(samples) / 2e5
    return (sound * np.geomspace(8, 1e-11, samples)).astype(np.float32)


def guarded_array(*shape):
    """Return an unaligned array inside a larger one, and a check that the rest is untouched."""
    memory = np.full(np.prod(shape, dtype=int) + 2 * GUARD + 1, UNTOUCHED)

    def check():
        assert (memory[: GUARD + 1] == UNTOUCHED).all()
        assert (memory[-GUARD:] == UNTOUCHED).all()

    return memory[GUARD + 1 : -GUARD].reshape(shape), check


def compute_spectrogram(settings, audio, spare=0):
    """Return the frames of `audio`, after checking the padding and the memory around the row."""
    spectrogram = settings if isinstance(settings, Spectrogram) else Spectrogram(settings)
    frames = spectrogram.frames(len(audio))
    out, check_surroundings = guarded_array(spectrogram.bins, frames + spare)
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


def float_clips(*clips):
    """The clips in one new float32 array, as the transforms take them."""
    ends = np.cumsum([len(clip) for clip in clips])
    spans = np.column_stack([[0, *ends[:-1]], ends, range(len(clips))])
    return PackedClips(np.concatenate([to_float(clip) for clip in clips]), spans)


def trim_bounds(audio, *settings):
    """Trims it behind another clip, so that it does not start where the samples do."""
    start, stop, _ = trim(float_clips(noise(50), audio), *settings).spans[1].tolist()
    return start - 50, stop - 50

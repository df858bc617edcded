"""The transform kernels against NumPy, with NumPy's own random numbers."""

import numpy as np
import pytest

from feeder._dsp import transforms
from feeder._dsp.arrays import NO_SCRATCH, to_float
from feeder._dsp.transforms import MaskLimits
from tests.dsp import reference
from tests.dsp.helpers import assert_close, float_clips, noise

SEEDS = np.array([0, 1, 2**32 - 1, 2**32, 0x9E3779B97F4A7C15, 2**64 - 1], np.uint64)
CLIPS = [to_float(noise(samples)) for samples in (1, 2, 15, 16, 17, 50_001)]


def generators():
    return [np.random.default_rng(seed) for seed in SEEDS.tolist()]


def test_uniform_numbers_are_numpy_s():
    expected = [generator.random(5) for generator in generators()]
    np.testing.assert_array_equal(transforms.uniform(SEEDS, 5), expected)


def test_normal_numbers_are_numpy_s():
    expected = np.array([each.standard_normal((3, 100_001), np.float32) for each in generators()])
    assert (np.abs(expected) > 3.7).sum() > 100  # The tail has a method of its own.
    np.testing.assert_allclose(transforms.normal(SEEDS, (3, 100_001)), expected, rtol=2e-7)


@pytest.mark.parametrize("normalises_peak", [False, True])
def test_gain(normalises_peak):
    originals = [*CLIPS, np.zeros(20, np.float32)]
    clips, gains = float_clips(*originals), np.linspace(-2, 3, len(originals))
    transforms.scale(clips, gains, normalises_peak)
    for (found, _), audio, gain in zip(clips.clips(), originals, gains, strict=True):
        peak = (normalises_peak and np.abs(audio).max()) or 1
        np.testing.assert_array_equal(found, audio / np.float32(peak) * np.float32(gain))


def test_preemphasis():
    clips = float_clips(noise(0), *CLIPS)
    transforms.preemphasise(clips, 0.97)
    for (found, _), audio in zip(clips.clips(), [noise(0), *CLIPS], strict=True):
        assert_close(found, reference.emphasised(audio, 0.97), 1e-7)


@pytest.mark.parametrize("skipped", [1, 2])
def test_noise(skipped):
    clips, ratios = float_clips(*CLIPS), np.geomspace(0.01, 1, len(CLIPS))
    transforms.add_noise(clips, ratios, SEEDS, skipped, NO_SCRATCH)
    for (found, row), generator in zip(clips.clips(), generators(), strict=True):
        generator.random(skipped)
        audio = CLIPS[row].astype(np.float64)
        added = generator.standard_normal(len(audio), np.float32).astype(np.float64)
        added *= ratios[row] * np.linalg.norm(audio) / np.linalg.norm(added)
        np.testing.assert_allclose(found, audio + added, atol=1e-6)


def mask_one(values, generator, time, frequency, value):
    value = values.mean(dtype=np.float64) if value is None else value
    axes = [(values, time.masks, min(time.width, int(time.share * values.shape[-1])))]
    if values.ndim > 1:
        axes.append((values.swapaxes(-1, -2), frequency.masks, frequency.width))
    for view, count, most in axes:
        for width in generator.integers(min(most, view.shape[-1]) + 1, size=count):
            start = generator.integers(view.shape[-1] - width + 1)
            view[..., start : start + width] = value


@pytest.mark.parametrize("inner", [(), (1,), (20,), (3, 20)])
@pytest.mark.parametrize("value", [None, -4.0])
@pytest.mark.parametrize("time", [MaskLimits(3, 40, 0.5), MaskLimits(0, 5), MaskLimits(1, 999)])
@pytest.mark.parametrize("time_first", [False, True])
def test_masks(inner, value, time, time_first):
    rows = np.random.default_rng(0).random((len(SEEDS), *inner, 120), np.float32)
    lengths, frequency = np.array([1, 2, 17, 60, 119, 120]), MaskLimits(2, 15)
    expected = rows.copy()
    for row, length, generator in zip(expected, lengths, generators(), strict=True):
        mask_one(row[..., :length], generator, time, frequency, value)
    if time_first:
        rows = rows.swapaxes(-1, -2).copy().swapaxes(-1, -2)
    transforms.apply_masks(rows, lengths, SEEDS, time, frequency, value)
    np.testing.assert_allclose(rows, expected, rtol=1e-6)

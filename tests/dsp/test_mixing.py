"""Recorded noise and room responses, against float64 references."""

import numpy as np
import pytest
from scipy.signal import fftconvolve

from feeder._dsp.arrays import NO_SCRATCH, PackedClips, Scratch
from feeder._dsp.mixing import mix, reverberate

GAP = 3


def pack(arrays):
    """NaN lies between the clips, so a read outside a span shows in the result."""
    gap = np.full(GAP, np.nan)
    samples = np.concatenate([gap, *(np.append(array, gap) for array in arrays)], dtype=np.float32)
    lengths = np.array(list(map(len, arrays)))
    stops = (lengths + GAP).cumsum()
    return PackedClips(samples, np.stack([stops - lengths, stops, np.arange(len(stops))[::-1]], 1))


def unpack(clips):
    return [clip.astype(np.float64) for clip, _ in clips.clips()]


def sound(length, seed=0):
    """Its level rises, so that each part has another rms."""
    return np.random.default_rng([length, seed]).normal(size=length) * np.linspace(0.1, 1, length)


def room(length, peak):
    response = sound(length, 1) * np.exp(-3 * np.arange(length) / length)
    response[peak] = -5
    return response


def rms(values):
    return np.sqrt(np.mean(values**2))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-6 * rms(expected))


def reference_reverb(clip, response):
    wet = fftconvolve(clip, response)[np.abs(response).argmax() :][: len(clip)]
    return wet * rms(clip) / rms(wet)


def test_mix_adds_wrapped_noise_at_the_ratio():
    cases = [
        (length, noise_length, start)
        for length in (1, 17, 5000, 100_003)
        for noise_length in (1, 7, 5000, 200_000)
        for start in (0, 3, noise_length - 1, 2 * noise_length + 5)
    ]
    clips, noises = pack([sound(n) for n, _, _ in cases]), pack([sound(n, 1) for _, n, _ in cases])
    ratios, starts = np.geomspace(0.01, 3, len(cases)), np.array([case[2] for case in cases])
    clean, untouched = unpack(clips), noises.samples.copy()
    mix(clips, noises, ratios, starts)
    for i, (actual, noise) in enumerate(zip(unpack(clips), unpack(noises), strict=True)):
        added = noise[(starts[i] + np.arange(len(actual))) % len(noise)]
        assert_close(actual, clean[i] + added * ratios[i] * rms(clean[i]) / rms(added))
    assert np.isnan(clips.samples).sum() == GAP * (len(cases) + 1)
    np.testing.assert_array_equal(noises.samples, untouched)


def test_mix_changes_nothing_if_either_side_is_silent():
    silent_at_first = np.append(np.zeros(100), 1)
    clips = pack([sound(100), sound(100), sound(100), np.zeros(100), []])
    noises = pack([[], np.zeros(30), silent_at_first, sound(30), sound(30)])
    before = clips.samples.copy()
    mix(clips, noises, np.ones(5), np.zeros(5, int))
    np.testing.assert_array_equal(clips.samples, before)


@pytest.mark.parametrize("taps", [1, 2, 16, 17, 1354, 1355, 4064, 4097, 32_000])
def test_reverberate_equals_scipy(taps):
    cases = [(n, peak) for n in (1, 33, 4096, 50_001, 200_000) for peak in (0, taps // 3, taps - 1)]
    clips, responses = pack([sound(n) for n, _ in cases]), pack([room(taps, p) for _, p in cases])
    scratch = Scratch(1 << 24)
    scratch.floats(1 << 22)[:] = np.nan
    scratch.reset()
    before = clips.samples.copy()
    out = reverberate(clips, responses, scratch)
    for actual, clip, response in zip(*map(unpack, (out, clips, responses)), strict=True):
        assert_close(actual, reference_reverb(clip, response))
    np.testing.assert_array_equal(out.rows, clips.rows)
    np.testing.assert_array_equal(clips.samples, before)


@pytest.mark.parametrize("level", [1e-30, 1, 2**31])
def test_the_first_peak_aligns_the_result_at_any_level(level):
    clips, responses = pack([sound(9000)]), pack([np.array([0, 0.5, -1, 0, 1]) * level])
    expected = reference_reverb(*unpack(clips), *unpack(responses))
    assert_close(reverberate(clips, responses, NO_SCRATCH).samples, expected)


def test_reverberate_changes_nothing_if_either_side_is_silent():
    clips = pack([sound(9000), sound(100), np.zeros(100), []])
    out = reverberate(clips, pack([np.zeros(50), [], room(50, 3), room(50, 3)]), NO_SCRATCH)
    np.testing.assert_array_equal(out.samples, np.concatenate(unpack(clips)))
    np.testing.assert_array_equal(out.lengths, clips.lengths)


def test_a_clip_has_the_same_bits_in_any_chunk():
    clips, responses = (
        [sound(n) for n in (30_000, 900, 70_000)],
        [room(n, 9) for n in (99, 9000, 3000)],
    )
    together = unpack(reverberate(pack(clips), pack(responses), NO_SCRATCH))
    for clip, response, expected in zip(clips, responses, together, strict=True):
        alone = reverberate(pack([clip]), pack([response]), NO_SCRATCH)
        np.testing.assert_array_equal(alone.samples, expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_values_that_are_not_finite_are_refused(value):
    clips, bad = pack([sound(100)]), pack([[0.5, value, 0.1]])
    with pytest.raises(ValueError, match="noise holds NaN or infinity"):
        mix(clips, bad, np.ones(1), np.zeros(1, int))
    with pytest.raises(ValueError, match="response holds NaN or infinity"):
        reverberate(clips, bad, NO_SCRATCH)

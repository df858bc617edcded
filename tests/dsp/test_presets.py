import re
import wave
from dataclasses import replace
from pathlib import Path

import librosa
import msgspec
import numpy as np
import pytest

from feeder._dsp.settings import PRESETS, MelSettings, SpectrumSettings
from feeder._dsp.spectrogram import Spectrogram
from tests.dsp import reference
from tests.dsp.helpers import (
    assert_close,
    assert_same_spectrum,
    compute,
    fading,
    mel_settings,
    noise,
)
from tests.dsp.reference import RECIPES

TOLERANCE = 2e-3

each_preset = pytest.mark.parametrize("name", RECIPES)


def test_every_preset_has_a_reference():
    assert set(PRESETS) == set(RECIPES)


def test_every_preset_and_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "mel-presets.md").read_text(encoding="utf-8")
    assert {*PRESETS, *MelSettings.__struct_fields__} <= set(re.findall(r"`([\w-]+)`", page))


@each_preset
@pytest.mark.parametrize("audio", [noise(45_001), fading(45_001)], ids=["int16", "float32"])
def test_matches_float64(name, audio):
    settings = mel_settings(name)
    assert settings.sample_rate == RECIPES[name].rate
    assert_close(compute(settings, audio, 3), reference.mel(audio, RECIPES[name]), TOLERANCE)


@pytest.mark.parametrize("name", [name for name in RECIPES if not RECIPES[name].linear_in_mel])
def test_matches_librosa(name):
    recipe, audio = RECIPES[name], fading(20_000)
    window = librosa.filters.get_window("hann", recipe.win, fftbins=not recipe.symmetric)
    signal = (
        np.pad(reference.emphasised(audio, recipe.emphasis), recipe.zeros)
        if recipe.centre
        else reference.padded(audio, recipe)
    )
    stft = librosa.stft(
        signal,
        n_fft=recipe.n_fft,
        hop_length=recipe.hop,
        win_length=recipe.win,
        window=window,
        center=recipe.centre,
        pad_mode=recipe.pad_mode,
    )
    mel = librosa.feature.melspectrogram(
        S=recipe.spectrum(np.abs(stft[:, : recipe.keep(stft.shape[1])]) ** 2),
        sr=recipe.filter_rate or recipe.rate,
        n_mels=recipe.mels,
        fmin=recipe.fmin,
        fmax=recipe.fmax,
        htk=recipe.htk,
        norm="slaney" if recipe.area_norm else None,
    )
    assert_close(compute(mel_settings(name), audio), recipe.finish(mel), TOLERANCE)


@each_preset
def test_silence(name):
    audio = np.zeros(5000, np.int16)
    assert_close(compute(mel_settings(name), audio), reference.mel(audio, RECIPES[name]), 1e-5)


@each_preset
def test_clips_shorter_than_a_window(name):
    recipe, spectrogram = RECIPES[name], Spectrogram(mel_settings(name))
    for samples in (recipe.hop - 1, recipe.hop, recipe.hop + 1, recipe.n_fft - 1):
        audio = noise(samples)
        assert_close(compute(spectrogram, audio, 1), reference.mel(audio, recipe), TOLERANCE)


@pytest.mark.parametrize("name", ["vits", "gpt-sovits"])
def test_spectrum_keys_alone_give_the_plain_magnitude(name):
    fields = SpectrumSettings.__struct_fields__
    values = {key: value for key, value in PRESETS[name].items() if key in fields}
    settings = msgspec.convert(values, SpectrumSettings)
    for audio in (noise(9000), np.zeros(9000, np.int16)):
        assert_same_spectrum(compute(settings, audio), reference.spectrum(audio, RECIPES[name]))


def test_each_bin_can_have_its_own_mean_and_std():
    audio, mean, std = noise(9000), np.linspace(-1, 1, 80), np.linspace(-9, -2, 80)
    settings = mel_settings("xtts-dvae", mean=mean.tolist(), std=std.tolist())
    expected = (reference.mel(audio, RECIPES["xtts-dvae"]) - mean[:, None]) / std[:, None]
    assert_close(compute(settings, audio), expected, 1e-5)


def test_whisper_floor_ignores_the_dropped_frame():
    audio = np.zeros(160 * 20, np.float32)
    audio[-1] = 1  # far louder in the frame that is dropped than in the last one kept
    expected = reference.mel(audio, RECIPES["whisper"])
    assert_close(compute(mel_settings("whisper"), audio, 20), expected, 1e-5)


@pytest.mark.parametrize("n_fft", [1024, 1022])
@pytest.mark.parametrize("name", ["hifigan", "whisper", "espnet", "nemo-fastpitch", "coqui"])
def test_overrides_apply_with_either_fft(name, n_fft):
    audio = fading(30_000)
    settings = mel_settings(name, n_fft=n_fft, win_length=801, n_mels=37, fmin=55)
    recipe = replace(RECIPES[name], n_fft=n_fft, win=801, mels=37, fmin=55)
    assert_close(compute(settings, audio, 5), reference.mel(audio, recipe), TOLERANCE)


@pytest.mark.parametrize("n_fft", [1024, 1022])
@pytest.mark.parametrize("name", ["tacotron", "waveglow", "toucan"])
def test_emphasis_start_framing_and_zero_value_apply_with_either_fft(name, n_fft):
    audio = np.concatenate([noise(5000), np.zeros(3000, np.int16), noise(77)])
    settings = mel_settings(name, n_fft=n_fft, win_length=800)
    recipe = replace(RECIPES[name], n_fft=n_fft, win=800)
    assert_close(compute(settings, audio, 5), reference.mel(audio, recipe), TOLERANCE)


def test_zero_value_is_no_floor():
    audio = np.concatenate([np.zeros(3000), noise(3000) * 1e-12]).astype(np.float32)
    mel = compute(mel_settings("toucan"), audio)
    assert_close(mel[:, 0], np.full(128, -8), 1e-6)
    assert (mel[:, -1] < -10).all()


@pytest.mark.parametrize("name", ["tacotron", "xtts-dvae"])
@pytest.mark.parametrize("samples", [0, 9000])
def test_spectral_subtraction(name, samples):
    audio, recipe = noise(samples), replace(RECIPES[name], subtraction=0.1)
    actual = compute(mel_settings(name, spectral_subtraction=0.1), audio, 2)
    assert_close(actual, reference.mel(audio, recipe) if samples else np.empty((80, 0)), TOLERANCE)


def test_slaney_triangles_can_be_linear_in_mel():
    audio, recipe = noise(9000), replace(RECIPES["hifigan"], linear_in_mel=True)
    actual = compute(mel_settings("hifigan", mel_triangles="mel"), audio)
    assert_close(actual, reference.mel(audio, recipe), 1e-4)


def test_bands_that_hold_no_bin_sit_at_the_floor():
    audio = noise(3000)
    settings = mel_settings("hifigan", n_fft=64, hop_length=16)
    expected = reference.mel(audio, replace(RECIPES["hifigan"], n_fft=64, win=64, hop=16))
    assert (expected == np.log(1e-5)).all(axis=1).any()
    assert_close(compute(settings, audio), expected, TOLERANCE)


def test_hifigan_on_ljspeech(shared):
    spectrogram = Spectrogram(mel_settings("hifigan"))
    paths = sorted((shared / "corpora" / "ljspeech" / "wavs").glob("*.wav"))
    assert paths
    for path in paths:
        with wave.open(str(path)) as file:
            audio = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        assert_close(compute(spectrogram, audio), reference.mel(audio, RECIPES["hifigan"]), 2e-3)

"""Compares every mel preset with a float64 reference and with librosa."""

import re
import wave
from dataclasses import replace
from pathlib import Path

import librosa
import msgspec
import numpy as np
import pytest

from feeder._dsp.spectrogram import Spectrogram
from feeder._dsp.spectrogram.settings import PRESETS, SpectrumSettings
from tests.dsp import reference
from tests.dsp.helpers import (
    assert_close,
    assert_same_spectrum,
    compute_spectrogram,
    fading_tone,
    mel_settings,
    noise,
)
from tests.dsp.reference import DEFINITIONS

TOLERANCE = 2e-3

each_preset = pytest.mark.parametrize("name", DEFINITIONS)


def test_every_preset_has_a_reference():
    assert set(PRESETS) == set(DEFINITIONS)


def test_every_preset_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "reference/mel-presets.md").read_text(
        encoding="utf-8"
    )
    assert set(PRESETS) <= set(re.findall(r"`([\w-]+)`", page))


@each_preset
@pytest.mark.parametrize("audio", [noise(45_001), fading_tone(45_001)], ids=["int16", "float32"])
def test_matches_float64(name, audio):
    settings = mel_settings(name)
    assert settings.sample_rate == DEFINITIONS[name].rate
    assert_close(
        compute_spectrogram(settings, audio, 3), reference.mel(audio, DEFINITIONS[name]), TOLERANCE
    )


@pytest.mark.parametrize(
    "name", [name for name in DEFINITIONS if not DEFINITIONS[name].linear_in_mel]
)
def test_matches_librosa(name):
    definition, audio = DEFINITIONS[name], fading_tone(20_000)
    window = librosa.filters.get_window("hann", definition.win, fftbins=not definition.symmetric)
    signal = (
        np.pad(reference.emphasised(audio, definition.emphasis), definition.zeros)
        if definition.centre
        else reference.padded(audio, definition)
    )
    stft = librosa.stft(
        signal,
        n_fft=definition.n_fft,
        hop_length=definition.hop,
        win_length=definition.win,
        window=window,
        center=definition.centre,
        pad_mode=definition.pad_mode,
    )
    mel = librosa.feature.melspectrogram(
        S=definition.spectrum(np.abs(stft[:, : definition.keep(stft.shape[1])]) ** 2),
        sr=definition.filter_rate or definition.rate,
        n_mels=definition.mels,
        fmin=definition.fmin,
        fmax=definition.fmax,
        htk=definition.htk,
        norm="slaney" if definition.area_norm else None,
    )
    assert_close(compute_spectrogram(mel_settings(name), audio), definition.finish(mel), TOLERANCE)


@each_preset
def test_silence(name):
    audio = np.zeros(5000, np.int16)
    assert_close(
        compute_spectrogram(mel_settings(name), audio),
        reference.mel(audio, DEFINITIONS[name]),
        1e-5,
    )


@each_preset
def test_clips_shorter_than_a_window(name):
    definition, spectrogram = DEFINITIONS[name], Spectrogram(mel_settings(name))
    for samples in (definition.hop - 1, definition.hop, definition.hop + 1, definition.n_fft - 1):
        audio = noise(samples)
        assert_close(
            compute_spectrogram(spectrogram, audio, 1), reference.mel(audio, definition), TOLERANCE
        )


@pytest.mark.parametrize("name", ["vits", "gpt-sovits"])
def test_spectrum_keys_alone_give_the_plain_magnitude(name):
    fields = SpectrumSettings.__struct_fields__
    values = {key: value for key, value in PRESETS[name].items() if key in fields}
    settings = msgspec.convert(values, SpectrumSettings)
    for audio in (noise(9000), np.zeros(9000, np.int16)):
        assert_same_spectrum(
            compute_spectrogram(settings, audio), reference.spectrum(audio, DEFINITIONS[name])
        )


def test_each_bin_can_have_its_own_mean_and_std():
    audio, mean, std = noise(9000), np.linspace(-1, 1, 80), np.linspace(-9, -2, 80)
    settings = mel_settings("xtts-dvae", mean=mean.tolist(), std=std.tolist())
    expected = (reference.mel(audio, DEFINITIONS["xtts-dvae"]) - mean[:, None]) / std[:, None]
    assert_close(compute_spectrogram(settings, audio), expected, 1e-5)


def test_whisper_floor_ignores_the_dropped_frame():
    audio = np.zeros(160 * 20, np.float32)
    audio[-1] = 1  # far louder in the frame that is dropped than in the last one kept
    expected = reference.mel(audio, DEFINITIONS["whisper"])
    assert_close(compute_spectrogram(mel_settings("whisper"), audio, 20), expected, 1e-5)


@pytest.mark.parametrize("n_fft", [1024, 1022])
@pytest.mark.parametrize("name", ["hifigan", "whisper", "espnet", "nemo-fastpitch", "coqui"])
def test_overrides_apply_with_either_fft(name, n_fft):
    audio = fading_tone(30_000)
    settings = mel_settings(name, n_fft=n_fft, win_length=801, n_mels=37, fmin=55)
    definition = replace(DEFINITIONS[name], n_fft=n_fft, win=801, mels=37, fmin=55)
    assert_close(
        compute_spectrogram(settings, audio, 5), reference.mel(audio, definition), TOLERANCE
    )


@pytest.mark.parametrize("n_fft", [1024, 1022])
@pytest.mark.parametrize("name", ["tacotron", "waveglow", "toucan"])
def test_emphasis_start_framing_and_zero_value_apply_with_either_fft(name, n_fft):
    audio = np.concatenate([noise(5000), np.zeros(3000, np.int16), noise(77)])
    settings = mel_settings(name, n_fft=n_fft, win_length=800)
    definition = replace(DEFINITIONS[name], n_fft=n_fft, win=800)
    assert_close(
        compute_spectrogram(settings, audio, 5), reference.mel(audio, definition), TOLERANCE
    )


def test_zero_value_is_no_floor():
    audio = np.concatenate([np.zeros(3000), noise(3000) * 1e-12]).astype(np.float32)
    mel = compute_spectrogram(mel_settings("toucan"), audio)
    assert_close(mel[:, 0], np.full(128, -8), 1e-6)
    assert (mel[:, -1] < -10).all()


@pytest.mark.parametrize("name", ["tacotron", "xtts-dvae"])
@pytest.mark.parametrize("samples", [0, 9000])
def test_spectral_subtraction(name, samples):
    audio, definition = noise(samples), replace(DEFINITIONS[name], subtraction=0.1)
    actual = compute_spectrogram(mel_settings(name, spectral_subtraction=0.1), audio, 2)
    assert_close(
        actual, reference.mel(audio, definition) if samples else np.empty((80, 0)), TOLERANCE
    )


def test_slaney_triangles_can_be_linear_in_mel():
    audio, definition = noise(9000), replace(DEFINITIONS["hifigan"], linear_in_mel=True)
    actual = compute_spectrogram(mel_settings("hifigan", mel_triangles="mel"), audio)
    assert_close(actual, reference.mel(audio, definition), 1e-4)


def test_bands_that_hold_no_bin_sit_at_the_floor():
    audio = noise(3000)
    settings = mel_settings("hifigan", n_fft=64, hop_length=16)
    expected = reference.mel(audio, replace(DEFINITIONS["hifigan"], n_fft=64, win=64, hop=16))
    assert (expected == np.log(1e-5)).all(axis=1).any()
    assert_close(compute_spectrogram(settings, audio), expected, TOLERANCE)


def test_hifigan_on_ljspeech(shared):
    spectrogram = Spectrogram(mel_settings("hifigan"))
    paths = sorted((shared / "corpora" / "ljspeech" / "wavs").glob("*.wav"))
    assert paths
    for path in paths:
        with wave.open(str(path)) as file:
            audio = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        assert_close(
            compute_spectrogram(spectrogram, audio),
            reference.mel(audio, DEFINITIONS["hifigan"]),
            2e-3,
        )

"""Compares with values that the trainers themselves computed, within the documented tolerances."""

import json
import pickle

import numpy as np
import pytest
import soundfile

from feeder._dsp.resampling import resample
from feeder._dsp.spectrogram import Energy, filters
from feeder._dsp.spectrogram.settings import SpectrumSettings
from tests.dsp.helpers import assert_close, compute_spectrogram, mel_settings, trim_bounds


@pytest.fixture
def golden(shared):
    return shared / "golden"


def arrays(path):
    with np.load(path) as file:
        return dict(file)


class ArrayUnpickler(pickle.Unpickler):
    """An unpickler that loads only NumPy arrays and built-in values."""

    def find_class(self, module, name):
        rebuild = np.empty(0).__reduce__()[0]
        return {"_reconstruct": rebuild, "ndarray": np.ndarray, "dtype": np.dtype}[name]


@pytest.mark.parametrize(
    ("wave", "mel", "overrides"),
    [
        ("16k", "16k", {}),
        ("tiny", "tiny", {}),
        ("silence", "silence", {}),
        ("22k", "22k", {"sample_rate": 22050, "hop_length": 275, "win_length": 1102}),
        ("16k", "16k_unit", {"mean": -100, "std": 100, "min_value": 0, "max_value": 1}),
        ("16k", "16k_subtract", {"spectral_subtraction": 0.1}),
    ],
)
def test_tacotron(golden, wave, mel, overrides):
    pairs = arrays(golden / "patterns/expected/mel_pairs.npz")
    actual = compute_spectrogram(mel_settings("tacotron", **overrides), pairs[f"wave_{wave}"])
    assert_close(actual.T, pairs[f"mel_{mel}"], 1e-3)


def test_ge2e(golden):
    pairs = arrays(golden / "patterns/expected/mel_pairs.npz")
    actual = compute_spectrogram(mel_settings("ge2e"), pairs["wave_22k"])
    assert_close(actual.T, pairs["logmel_22k_fmax8000"], 1e-3)


def test_glow_tts(golden):
    paths = list((golden / "patterns/multispeaker/VCTK").rglob("*.PICKLE"))
    assert paths
    for path in paths:
        with path.open("rb") as file:
            pattern = ArrayUnpickler(file).load()
        assert_close(
            compute_spectrogram(mel_settings("glow-tts"), pattern["Audio"]).T, pattern["Mel"], 1e-3
        )


def test_trims(golden):
    clips = json.loads((golden / "patterns/expected/corpus.json").read_text(encoding="utf-8"))
    assert clips
    for path, clip in clips.items():
        audio, _ = soundfile.read(golden / "patterns" / path, dtype="int16")
        assert list(trim_bounds(audio, 15, 2048, 512)) == clip["trim_pattern"]
        assert list(trim_bounds(audio, 15, 32, 16)) == clip["trim_inference"]


def test_waveglow(golden):
    settings, records = mel_settings("waveglow"), arrays(golden / "tfrecord/expected/records.npz")
    bank = arrays(golden / "tfrecord/expected/mel_filterbank.npz")["weights"]
    assert_close(filters.mel_bank(settings).T, bank, 5e-5)
    for key in (f"train_{number}" for number in range(6)):
        assert_close(
            compute_spectrogram(settings, records[f"{key}_wav"][:, 0]).T,
            records[f"{key}_mel"],
            5e-3,
        )


def test_toucan(golden):
    clip = arrays(golden / "toucan/expected/one_clip.npz")
    assert_close(compute_spectrogram(mel_settings("toucan"), clip["wave"]), clip["mel"], 3e-3)
    energy = Energy(SpectrumSettings(sample_rate=16000, framing="center"))
    out = np.empty(energy.frames(len(clip["wave"])), np.float32)
    energy.write(clip["wave"], out)
    np.testing.assert_allclose(out, clip["energy_frames"], rtol=1e-4)


def test_gpt_sovits(golden):
    clip = arrays(golden / "sovits/expected/one_clip.npz")
    audio, _ = soundfile.read(golden / "sovits/exp/5-wav32k/LJ001-0005.wav", dtype="int16")
    assert_close(resample(audio, 32000, 24000, "ffmpeg"), clip["wav_24k"], 1e-6)
    assert_close(compute_spectrogram(mel_settings("gpt-sovits"), audio), clip["mel128"], 5e-3)
    linear = SpectrumSettings(n_fft=2048, hop_length=640, power_offset=1e-8)
    np.testing.assert_allclose(
        compute_spectrogram(linear, audio), clip["spec"], rtol=1e-4, atol=5e-5
    )

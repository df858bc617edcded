"""Tests the pitch trackers, and the values per token that are made from their frames."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile

from feeder._core.errors import SettingsError
from feeder._core.settings import parse_settings
from feeder._dsp.pitch import PitchSettings, track_pitch, tracker_version, warm_up
from feeder._dsp.prosody import average_per_token, divide_by_mean, fill_unvoiced
from feeder.recipes import _yin

HOP = 256
TRACKERS = ["fast", "praat"]


def voice(hertz, rate):
    """Return five harmonics of a pitch that is given for each sample, or silence where it is 0."""
    phase = 2 * np.pi * np.cumsum(hertz) / rate
    return (sum(np.sin(k * phase) / k for k in range(1, 6)) * (hertz > 0) / 4).astype(np.float32)


def track(audio, rate, *, first_centre=0, fill=False, frames=None, **settings):
    if settings.get("tracker") == "praat":
        pytest.importorskip("parselmouth")
    return track_pitch(
        audio,
        sample_rate=rate,
        hop_length=HOP,
        frames=1 + len(audio) // HOP if frames is None else frames,
        first_centre=first_centre,
        settings=PitchSettings(**settings),
        fill=fill,
    )


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
@pytest.mark.parametrize("hertz", [65, 110, 233, 587])
def test_steady_voices(rate, hertz):
    pitch = track(voice(np.full(rate, hertz), rate) + np.float32(0.1), rate)
    assert pitch.dtype == np.float32
    np.testing.assert_allclose(pitch[6:-6], hertz, rtol=0.005)


def test_the_range_can_hold_a_soprano():
    audio = voice(np.full(22050, 1047), 44100)
    np.testing.assert_allclose(track(audio, 44100, fmin=200, fmax=1400)[3:-3], 1047, rtol=0.005)


@pytest.mark.parametrize(("tracker", "slack"), [("fast", 0.1), ("praat", 0.6)])
@pytest.mark.parametrize("first_centre", [0, 128, 1000, -700])
def test_frames_lie_where_they_were_asked_for(tracker, slack, first_centre):
    glide = np.linspace(120, 360, 40_100)  # more than one block of frames
    pitch = track(voice(glide, 16000), 16000, first_centre=first_centre, tracker=tracker)
    places = (pitch - glide[0]) / (glide[1] - glide[0])
    lateness = (places - first_centre) / HOP - np.arange(len(pitch))
    assert np.abs(lateness[8:-8]).max() < slack


@pytest.mark.parametrize("tracker", TRACKERS)
def test_noise_and_silence_are_unvoiced_until_filled(tracker):
    audio = voice(np.repeat([150, 0, 0, 250], 30 * HOP), 16000)
    audio[30 * HOP : 60 * HOP] = np.random.default_rng(0).normal(0, 0.1, 30 * HOP)
    assert not track(audio, 16000, tracker=tracker)[33:87].any()
    filled = track(audio, 16000, tracker=tracker, fill=True)
    assert (np.diff(filled[33:87]) > 0).all()
    assert filled[60] == pytest.approx(200, abs=8)
    assert filled[[0, -1]].all() == (tracker == "fast")


@pytest.mark.parametrize("tracker", TRACKERS)
@pytest.mark.parametrize("samples", [0, 1, 300, 800, 801, 5000])
@pytest.mark.parametrize("level", [0, 0.5])
def test_clips_without_a_voice_give_zeros(tracker, samples, level):
    pitch = track(np.full(samples, level, np.float32), 16000, tracker=tracker, fill=True)
    assert pitch.tolist() == [0] * (1 + samples // HOP)


def test_frames_beyond_the_clip_are_unvoiced():
    pitch = track(voice(np.full(4000, 200), 16000), 16000, first_centre=-20 * HOP, frames=60)
    assert np.flatnonzero(pitch)[[0, -1]] == pytest.approx([20, 36], abs=2)


def test_level_type_and_threads_change_nothing():
    audio = voice(np.linspace(100, 300, 30_000), 22050)
    expected = track(audio, 22050)
    for other in (audio * np.float32(1e-6), (audio * 32767).astype(np.int16)):
        np.testing.assert_allclose(track(other, 22050), expected, rtol=1e-3)
    with ThreadPoolExecutor(4) as pool:
        for pitch in pool.map(lambda _: track(audio, 22050), range(8)):
            np.testing.assert_array_equal(pitch, expected)


def test_bad_audio_and_settings_are_rejected():
    with pytest.raises(ValueError, match="NaN"):
        track(np.array([0, np.nan], np.float32), 16000)
    with pytest.raises(SettingsError, match="fmin=700: must be below fmax=600"):
        parse_settings({"fmin": 700}, "pitch", PitchSettings)


def test_without_praat_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "parselmouth", None)
    with pytest.raises(SettingsError, match=r"speech-feeder\[praat\]"):
        warm_up(PitchSettings(tracker="praat"))
    assert tracker_version(PitchSettings()) == "fast 1"


def test_heavy_libraries_wait_until_they_are_needed(tmp_path):
    code = """
import sys, feeder._features.ctc_model, feeder._dsp.pitch
feeder._features.ctc_model.model_identity(sys.argv[1])
assert not {"numba", "parselmouth", "scipy.fft", "torch", "transformers"} & set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2], check=True
    )


def test_the_default_tracker_agrees_with_praat_on_speech(shared):
    parselmouth = pytest.importorskip("parselmouth")
    audio, rate = soundfile.read(shared / "corpora/ljspeech/wavs/LJ001-0004.wav", dtype="float32")
    found = parselmouth.Sound(audio.astype(float), rate).to_pitch(HOP / rate, 60, 600)
    praat = found.selected_array["frequency"]
    ours = track(audio, rate, first_centre=found.x1 * rate, frames=len(praat))
    both = (ours > 0) & (praat > 0)
    assert np.mean(np.abs(ours[both] / praat[both] - 1) > 0.2) < 0.05
    assert np.mean((ours > 0) == (praat > 0)) > 0.95


def test_toucans_pitch_and_energy(shared):
    golden = np.load(shared / "golden/toucan/expected/one_clip.npz")
    np.testing.assert_allclose(fill_unvoiced(golden["f0_praat"]), golden["f0_continuous"], 1e-5)
    frames = track(golden["wave"], 16000, tracker="praat", fmin=40, fill=True)
    np.testing.assert_allclose(frames, golden["pitch_frames"], rtol=1e-5)
    for name, values in (("pitch", frames), ("energy", golden["energy_frames"])):
        raw = average_per_token(values, golden["durations"], skip_zeros=name == "pitch")
        np.testing.assert_allclose(raw, golden[f"{name}_tokens_raw"], rtol=1e-5)
        np.testing.assert_allclose(divide_by_mean(raw), golden[f"{name}_tokens"][:, 0], rtol=1e-5)


@pytest.mark.parametrize("samples", [5120, 5121, 5295, 5296, 5375])
def test_praats_missing_frames_are_shared_as_toucan_shares_them(samples):
    pitch = track(voice(np.full(samples, 200), 16000), 16000, tracker="praat", fmin=40, fill=True)
    missing = len(pitch) - ((samples - 1200) // HOP + 1)
    assert np.flatnonzero(pitch)[[0, -1]].tolist() == [-(-missing // 2), 20 - missing // 2]


def test_values_per_token():
    values, durations = np.float32([0, 2, 0, 0, 8, 0]), np.array([2, 0, 2, 2, 0])
    assert fill_unvoiced(values).tolist() == [2, 2, 4, 6, 8, 8]
    assert average_per_token(values, durations).tolist() == [1, 0, 0, 4, 0]
    assert average_per_token(values, durations, skip_zeros=True).tolist() == [2, 0, 0, 8, 0]
    assert divide_by_mean(np.float32([1, 0, 3])).tolist() == [0.5, 0, 1.5]
    assert divide_by_mean(np.zeros(2, np.float32)).tolist() == [0, 0]
    with pytest.raises(ValueError, match="add up to 4 frames, not 6"):
        average_per_token(values, durations[:3])
    with pytest.raises(ValueError, match="negative"):
        average_per_token(values, np.array([7, -1]))


def test_yin_gives_the_pitch_that_patterns_hold(shared):
    paths = list((shared / "golden/patterns/multispeaker").glob("*/*/*.PICKLE"))
    assert len(paths) == 6
    for path in paths:
        pattern = pickle.loads(path.read_bytes())
        pitch = _yin.pitch(pattern["Audio"], 24000)
        np.testing.assert_allclose(pitch, pattern["Pitch"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("extra", [0, 1, 255])
def test_yin_is_scaled_between_the_clips_extremes(extra):
    audio = voice(np.repeat([0, 150, 300], [100 * HOP, 100 * HOP, 100 * HOP + extra]), 24000)
    audio += np.random.default_rng(0).normal(0, 0.01, len(audio))
    pitch = _yin.pitch(audio, 24000)
    assert len(pitch) == 301
    assert pitch[[50, 150, 280]] == pytest.approx([0, 0.5, 1], abs=0.02)
    assert _yin.pitch(audio[: max(extra, 1)], 24000).tolist() == [0]

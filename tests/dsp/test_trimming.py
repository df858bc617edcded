"""Compares silence trimming with its definition and with librosa."""

import librosa
import numpy as np
import pytest

from tests.dsp.helpers import noise, trim_bounds


def slow_bounds(audio, top_db, frame_length, hop_length):
    signal = np.pad(audio / 32768, frame_length // 2, mode="reflect")
    starts = range(0, len(signal) - frame_length + 1, hop_length)
    power = [max(np.mean(signal[s : s + frame_length] ** 2), 1e-10) for s in starts]
    least = max(power) * 10 ** (-top_db / 10)
    loud = [start for start, own in zip(starts, power, strict=True) if own > least]
    return loud[0], min(len(audio), loud[-1] + hop_length)


def swelling(samples):
    return (noise(samples) * np.hanning(samples + 2)[1:-1] ** 4).astype(np.int16)


@pytest.mark.parametrize("frames", [(2048, 512), (32, 16), (512, 256), (33, 10), (1, 7)])
@pytest.mark.parametrize("top_db", [15, 60])
def test_matches_the_definition(top_db, frames):
    for samples in (1, 2, 300, 10_240, 12_345):
        audio = swelling(samples)
        expected = slow_bounds(audio, top_db, *frames)
        assert trim_bounds(audio, top_db, *frames) == expected
        assert trim_bounds(audio / np.float32(32768), top_db, *frames) == expected


def test_matches_librosa_where_the_ends_are_quiet():
    audio = swelling(30_000) / np.float32(32768)
    _, (start, stop) = librosa.effects.trim(audio, top_db=23, frame_length=512, hop_length=256)
    assert 0 < start < stop < len(audio)
    assert trim_bounds(audio, 23, 512, 256) == (start, stop)


@pytest.mark.parametrize("samples", [0, 1000])
def test_silence_is_kept_whole(samples):
    assert trim_bounds(np.zeros(samples, np.int16), 15, 32, 16) == (0, samples)


def test_bad_input_is_rejected():
    with pytest.raises(ValueError, match="top_db=-15"):
        trim_bounds(noise(99), -15, 32, 16)
    with pytest.raises(ValueError, match="NaN"):
        trim_bounds(np.array([0, np.nan], np.float32), 15, 32, 16)

import itertools
import math
from fractions import Fraction

import librosa
import numpy as np
import pytest

from feeder._dsp import resample, resampled_length
from tests.dsp.helpers import assert_close, noise

RATE_PAIRS = list(itertools.product([8000, 16000, 22050, 24000, 44100], repeat=2))


@pytest.mark.parametrize(("from_rate", "to_rate"), RATE_PAIRS)
def test_length_is_known_beforehand(from_rate, to_rate):
    for samples in (0, 1, 2, 3, 146, 147, 441, 4999):
        result = resample(noise(samples), from_rate, to_rate)
        assert result.dtype == np.float32
        assert len(result) == resampled_length(samples, from_rate, to_rate)
        assert len(result) == math.ceil(Fraction(samples * to_rate, from_rate))


def test_lengths_of_whole_columns():
    samples, rates = np.array([0, 1, 44101, 10**12 + 1]), np.array([8000, 48000, 44100, 16000])
    lengths = resampled_length(samples, rates, 16000)
    assert lengths.dtype == np.int64
    assert lengths.tolist() == [0, 1, 16001, 10**12 + 1]


@pytest.mark.parametrize("to_rate", [16000, 22050, 24000])
def test_a_tone_keeps_its_pitch_and_level(to_rate):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    result = resample(np.round(32768 * tone(22050)).astype(np.int16), 22050, to_rate)
    assert_close(result[500:-500], tone(to_rate)[500:-500], 1e-4)


def test_matches_librosa_even_unaligned():
    audio = (noise(10_001) / 32768).astype(np.float32)
    unaligned = np.frombuffer(b"?" + audio.tobytes(), np.float32, offset=1)
    expected = librosa.resample(audio, orig_sr=22050, target_sr=24000, res_type="soxr_hq")
    np.testing.assert_array_equal(resample(unaligned, 22050, 24000), expected)


def test_a_rate_must_be_positive():
    with pytest.raises(ValueError, match="from_rate=0"):
        resample(noise(10), 0, 16000)

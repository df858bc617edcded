"""Compares the resamplers with their references, and checks the lengths that they promise."""

import itertools
import math
from fractions import Fraction

import av
import librosa
import numpy as np
import pytest

from feeder._dsp.resampling import change_speed, resample, resampled_length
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


def ffmpeg(audio, from_rate, to_rate):
    resampler = av.AudioResampler("flt", "mono", to_rate)
    frame = av.AudioFrame.from_ndarray((audio / np.float32(32768))[None], "flt", "mono")
    frame.sample_rate = from_rate
    frames = [*resampler.resample(frame), *resampler.resample(None)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


# The last two ratios have more phases than ffmpeg's filter bank.
@pytest.mark.parametrize(
    "rates", [*RATE_PAIRS, (32000, 24000), (48000, 8000), (11025, 32000), (22051, 8000)]
)
def test_ffmpeg_method_matches_ffmpeg(rates):
    lengths = np.array([300, *range(3000, 3007)])
    expected = [ffmpeg(noise(samples), *rates) for samples in lengths]
    for samples, clip in zip(lengths, expected, strict=True):
        assert_close(resample(noise(samples), *rates, "ffmpeg"), clip, 1e-6)
    columns = [np.full(len(lengths), rate) for rate in rates]
    assert resampled_length(lengths, *columns, "ffmpeg").tolist() == list(map(len, expected))


@pytest.mark.parametrize("rates", [(32000, 24000), (8000, 44100), (48000, 8000)])
def test_ffmpeg_method_keeps_the_level_of_clips_shorter_than_its_filter(rates):
    for samples in range(110):
        length = resampled_length(samples, *rates, "ffmpeg")
        assert type(length) is int
        assert (length > 0) == (samples > 0)
        result = resample(np.full(samples, 16384, np.int16), *rates, "ffmpeg")
        assert_close(result, np.full(length, 0.5), 1e-4)


def windowed_sinc(audio, from_rate, to_rate):
    """Evaluate torchaudio's default filter at each output's exact time, in float64."""
    cutoff = 0.99 * min(from_rate, to_rate)
    result = []
    for output in range(math.ceil(Fraction(len(audio) * to_rate, from_rate))):
        crossings = (np.arange(len(audio)) / from_rate - output / to_rate) * cutoff
        window = np.where(np.abs(crossings) < 6, np.cos(crossings * np.pi / 12) ** 2, 0)
        result.append(audio / 32768 @ (np.sinc(crossings) * window) * cutoff / from_rate)
    return np.array(result)


@pytest.mark.parametrize(
    "rates", [*itertools.permutations([8000, 22050, 24000, 48000], 2), (44101, 24000), (7, 1000)]
)
def test_torchaudio_method_is_a_windowed_sinc(rates):
    # torchaudio rounds an output's time to float32, as a share of the period in which it repeats.
    # That moves it by up to 2**-25 periods, and this noise changes by at most 3 in a sample.
    tolerance = 5e-7 + 3 * 2**-25 * rates[0] / math.gcd(*rates)
    for samples in (0, 1, 2, 5, 13, 147, min(1500, rates[0])):
        expected = windowed_sinc(noise(samples), *rates)
        assert resampled_length(samples, *rates, "torchaudio") == len(expected)
        for audio in (noise(samples), noise(samples) / np.float32(32768)):
            assert_close(resample(audio, *rates, "torchaudio"), expected, tolerance)


def test_torchaudio_lengths_are_rounded_to_float32_first():
    """The expected lengths are what torchaudio 2.11 gave. Exact arithmetic gives others."""
    samples = np.array([0, 147, 441_034, 441_035, 40_000_002, 40_000_003, 2**24 + 1])
    rates = np.array([22050, 22050, 22050, 22050, 48000, 48000, 24000])
    expected = [0, 160, 480_037, 480_039, 20_000_000, 20_000_002, 2**24 + 1]
    assert resampled_length(samples, rates, 24000, "torchaudio").tolist() == expected
    assert len(resample(noise(441_034), 22050, 24000, "torchaudio")) == 480_037


def test_an_unknown_method_is_rejected():
    with pytest.raises(ValueError, match="method='sox': must be one of soxr, ffmpeg, torchaudio"):
        resample(noise(10), 8000, 8000, "sox")


@pytest.mark.parametrize(("factor", "length"), [(0.9, 10_000), (1, 9000), (1.125, 8000)])
def test_speed_scales_length_and_pitch(factor, length):
    result = change_speed(np.sin(0.1 * np.arange(9000)).astype(np.float32), factor)
    assert len(result) == length
    assert_close(result[500:-500], np.sin(0.1 * factor * np.arange(length))[500:-500], 1e-4)


@pytest.mark.parametrize("factor", [0, -1, math.nan, math.inf])
def test_an_impossible_speed_is_rejected(factor):
    with pytest.raises(ValueError, match="factor="):
        change_speed(noise(10), factor)

"""Tests the validation of spectrogram settings."""

import math
import re

import msgspec
import pytest

from tests.dsp.helpers import mel_settings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hop_length": 2048}, "hop_length=2048: must be from 1 to n_fft=1024"),
        ({"win_length": 1200}, "win_length=1200: must be from 1 to n_fft=1024"),
        ({"sample_rate": 8000}, "fmax=8000: must be at most 4000, half of sample_rate"),
        ({"filter_sample_rate": 8000}, "half of filter_sample_rate"),
        ({"fmin": 8000}, "fmin=8000: must be below fmax=8000"),
        ({"log_floor": 0}, "log_floor=0.0, log_offset=0.0"),
        ({"log_floor": 1e-60}, "log_floor=1e-60"),
        ({"std": 0}, "std=0: must not be zero"),
        ({"std": [1] * 79 + [0]}, "std=0: must not be zero"),
        ({"mean": [1, 2]}, "mean=[2 numbers]"),
        ({"min_value": 4, "max_value": -4}, "min_value=4: must be below max_value=-4"),
        ({"min_value": math.nan}, "min_value=nan"),
        ({"mean": math.nan}, "$.mean"),
        ({"hop_length": 0}, "$.hop_length"),
        ({"n_mels": 0}, "$.n_mels"),
        ({"power": 3}, "$.power"),
        ({"power_offset": -1}, "$.power_offset"),
        ({"preemphasis": 97}, "$.preemphasis"),
        ({"spectral_subtraction": -0.1}, "$.spectral_subtraction"),
        ({"window": "hamming"}, "$.window"),
        ({"num_mels": 80}, "unknown field `num_mels`"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(msgspec.ValidationError, match=re.escape(message)):
        mel_settings("hifigan", **overrides)


def test_settings_with_lists_can_be_keys():
    first, second = (mel_settings("xtts-dvae", std=[2] * 80) for _ in range(2))
    assert len({first, second, mel_settings("xtts-dvae")}) == 2

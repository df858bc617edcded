"""Tests writing waveforms to batch rows, and pre-emphasis."""

import numpy as np
import pytest

from feeder._dsp.waveform import preemphasise, write_waveform
from tests.dsp import reference
from tests.dsp.helpers import UNTOUCHED, assert_close, guarded_array, noise


@pytest.mark.parametrize("spare", [0, 1, 16, 37])
@pytest.mark.parametrize("samples", [0, 1, 15, 16, 17, 1000])
def test_samples_then_padding(samples, spare):
    pcm = noise(samples)
    floats = (pcm / 32768).astype(np.float32)
    unaligned = np.frombuffer(b"?" + floats.tobytes(), np.float32, offset=1)
    for audio in (pcm, floats, unaligned, np.repeat(pcm, 2)[::2]):
        out, check_surroundings = guarded_array(samples + spare)
        write_waveform(audio, out, pad=0.5)
        check_surroundings()
        assert out.tolist() == floats.tolist() + [0.5] * spare


def test_full_scale_and_default_padding():
    out = np.ones(3, np.float32)
    write_waveform(np.array([-32768, 32767], np.int16), out)
    assert out.tolist() == [-1, 32767 / 32768, 0]


@pytest.mark.parametrize(
    "out", [np.full(9, UNTOUCHED), np.full((1, 10), UNTOUCHED), np.full(20, UNTOUCHED)[::2]]
)
def test_an_invalid_row_is_rejected_untouched(out):
    with pytest.raises(ValueError, match="out="):
        write_waveform(noise(10), out)
    assert (out == UNTOUCHED).all()


@pytest.mark.parametrize("samples", [0, 1, 2, 15, 16, 17, 1000])
def test_preemphasis(samples):
    for audio in (noise(samples), noise(samples) / np.float32(32768)):
        assert_close(preemphasise(audio, 0.97), reference.emphasised(audio, 0.97), 1e-7)

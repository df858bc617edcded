"""Tests writing waveforms to batch rows, and cutting crops from clips."""

import numpy as np
import pytest

from feeder._dsp.arrays import NO_SCRATCH, pack_clip, to_float
from feeder._dsp.waveform import copy_rows, crop_clips, write_waveforms
from tests.dsp.helpers import UNTOUCHED, guarded_array, noise


def write_waveform(audio, out, **options):
    write_waveforms(pack_clip(audio), out[None], **options)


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
    with pytest.raises(ValueError, match="out"):
        write_waveform(noise(10), out)
    assert (out == UNTOUCHED).all()


@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize("samples", [1, 2, 17, 100])
@pytest.mark.parametrize(("start", "stop"), [(0, 1), (-5, 9), (3, 250), (-250, -3), (120, 125)])
def test_a_crop_may_reach_outside_its_clip(mode, samples, start, stop):
    audio = noise(samples)
    bounds = np.array([start]), np.array([stop])
    ((found, _),) = crop_clips(pack_clip(audio), *bounds, mode == "reflect", NO_SCRATCH).clips()
    expected = np.pad(to_float(audio), 250, mode)[250 + start : 250 + stop]
    assert to_float(found).tolist() == expected.tolist()


@pytest.mark.parametrize("shape", [(3, 5), (16, 16), (80, 17), (33, 301)])
def test_rows_are_copied_into_a_transposed_batch(shape):
    values = np.random.default_rng(0).random((2, *shape), np.float32)
    out = np.zeros((3, *shape[::-1]), np.float32).swapaxes(1, 2)
    copy_rows(values, out, np.array([2, 0]))
    np.testing.assert_array_equal(out, [values[1], 0 * values[0], values[0]])

"""Tests copying stored frames into a batch row."""

import numpy as np
import pytest

from feeder._dsp.waveform import copy_frames


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int16])
@pytest.mark.parametrize("shape", [(16, 16), (17, 150), (80, 31), (3, 40), (40, 15)])
def test_frames_land_in_their_columns_and_nowhere_else(dtype, shape):
    values = np.random.RandomState(0).normal(0, 99, shape[::-1]).astype(dtype).T
    out = np.full((3, shape[0], shape[1] + 5), 7, np.float32)
    expected = out.copy()
    expected[1, :, 2:-3] = values
    copy_frames(values, out[1], 2)
    np.testing.assert_array_equal(out, expected)


def test_every_float16_widens_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256).T
    out = np.empty((256, 256), np.float32)
    copy_frames(values, out, 0)
    np.testing.assert_array_equal(out, values.astype(np.float32))
    assert (np.signbit(out) == np.signbit(values)).all()

"""Only fields that hide its rounding get the quick resampler."""

import numpy as np
import pytest
import soundfile
import soxr

from feeder._dsp.resampling import soxr_hq
from tests.support.corpora import RATE, clip_id
from tests.support.streams import fetch

MEL = {"kind": "mel", "sample_rate": 24_000}


@pytest.fixture
def quick_calls(monkeypatch):
    calls, real = [], soxr_hq.resample_with_kernel
    monkeypatch.setattr(
        soxr_hq, "resample_with_kernel", lambda *given: calls.append(given) or real(*given)
    )
    return calls


def test_a_waveform_is_soxrs_to_the_bit_and_a_mel_alone_to_its_rounding(make, corpus, quick_calls):
    fields = {"mel": MEL, "wav": {"kind": "waveform", "sample_rate": 24_000}}
    both = fetch(make(corpus, fields), clip_id(0))
    expected = soxr.resample(
        soundfile.read(corpus.parent / clip_id(0), dtype="float32")[0], RATE, 24_000
    )
    np.testing.assert_array_equal(both["wav"][0, : len(expected)], expected)
    assert not quick_calls
    alone = fetch(make(corpus, {"mel": MEL | {"fmax": 8000}}), clip_id(0))
    assert len(quick_calls) == 1
    exact = fetch(make(corpus, fields | {"mel": MEL | {"fmax": 8000}}), clip_id(0))
    np.testing.assert_allclose(alone["mel"], exact["mel"], atol=2e-5)


@pytest.mark.parametrize(
    ("preset", "is_quick"),
    [("hifigan", True), ("vits", True), ("vocos", False), ("toucan", False), ("waveglow", False)],
)
def test_a_mel_whose_floor_would_show_the_rounding_gets_soxr(
    make, corpus, quick_calls, preset, is_quick
):
    fetch(make(corpus, {"mel": MEL | {"preset": preset}}), clip_id(0))
    assert bool(quick_calls) == is_quick

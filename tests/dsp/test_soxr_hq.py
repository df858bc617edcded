"""Compares the resampling kernel, and the filter that it measured, with soxr itself."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import soxr

from feeder._dsp import resampling
from feeder._dsp.resampling import overlap_save, resampled_length, soxr_hq
from tests.dsp.helpers import assert_close, guarded_array, noise

RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)
SPEEDS = [(9, 10), (11, 10), (19, 20), (21, 20)]
PAIRS = [*itertools.permutations(RATES, 2), *SPEEDS]
ROUNDING = 1.5e-6

resample = partial(resampling.resample, exact=False)


def loud_noise(samples):
    return np.random.default_rng(samples).uniform(-1, 1, samples).astype(np.float32)


def by_soxr(audio, *rates):
    out = soxr.resample(audio, *rates, "HQ")
    return np.pad(out, (0, resampled_length(len(audio), *rates) - len(out)))


@pytest.fixture
def empty_filter_cache():
    def clear():
        soxr_hq._find_filter.cache_clear()
        soxr_hq._measure_filter.cache_clear()

    clear()
    yield
    clear()


@pytest.mark.parametrize("rates", PAIRS, ids=str)
def test_usual_rates_use_the_kernel_and_match_soxr(rates):
    hop = soxr_hq._find_filter(*rates).shape.input_hop
    boundaries = [count * hop + step for count in (1, 2, 16, 32) for step in (-1, 0, 1)]
    for samples in [*range(1, 20), 80, 160, 441, *boundaries, 200_001]:
        audio = loud_noise(samples)
        assert_close(resample(audio, *rates), by_soxr(audio, *rates), ROUNDING)


@pytest.mark.parametrize("rates", [(24000, 22050), (44100, 24000), (11, 10), (2, 1)], ids=str)
def test_every_short_length(rates):
    for samples in range(1, 1000):
        audio = loud_noise(samples)
        assert_close(resample(audio, *rates), by_soxr(audio, *rates), ROUNDING)


@pytest.mark.parametrize("rates", [(24000, 22050), (22050, 32000), (44100, 16000)], ids=str)
def test_a_sweep_at_full_scale_does_not_drift_from_soxr(rates):
    time = np.arange(2_000_000)
    audio = np.sin(np.pi / 2 * time**2 / len(time)).astype(np.float32)
    assert_close(resample(audio, *rates), by_soxr(audio, *rates), 2e-6)


def test_int16_and_strided_samples_give_the_same():
    audio = noise(20_000)[::2]
    expected = resample((audio / 32768).astype(np.float32), 24000, 22050)
    np.testing.assert_array_equal(resample(audio, np.int64(24000), 22050), expected)


@pytest.mark.parametrize("method", ["soxr", "ffmpeg"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("position", [0, 960, 49_999])
def test_nan_and_infinity_reach_the_output_but_not_the_next_call(method, value, position):
    audio = loud_noise(50_000)
    before = resample(audio[:500], 24000, 22050, method)
    corrupted = np.where(np.arange(len(audio)) == position, np.float32(value), audio)
    at = position * 147 // 160
    assert not np.isfinite(resample(corrupted, 24000, 22050, method)[max(at - 9, 0) : at + 1]).any()
    np.testing.assert_array_equal(resample(audio[:500], 24000, 22050, method), before)


@pytest.mark.parametrize("count", [1, 15, 17, 75, 721, 23_041])
def test_only_the_outputs_and_the_scratch_are_written(count):
    table = soxr_hq._find_filter(44100, 24000)
    out, check_out = guarded_array(count)
    scratch, check_scratch = guarded_array(overlap_save.scratch_size(table.shape))
    spans, out_spans = np.array([[(0, 50_000, 0)], [(0, count, 0)]])
    soxr_hq._load_kernel()(
        noise(50_000).view(np.uint8), True, spans, table, scratch, out, out_spans
    )
    check_out()
    check_scratch()
    np.testing.assert_array_equal(out, resample(noise(50_000), 44100, 24000)[:count])


@pytest.mark.parametrize("rates", [(22051, 8000), (96000, 8000), (11025, 32000), (13, 10)], ids=str)
def test_other_rates_are_left_to_soxr(rates):
    np.testing.assert_array_equal(
        resample(loud_noise(5001), *rates), by_soxr(loud_noise(5001), *rates)
    )


def test_speeds_from_a_range_are_not_measured(empty_filter_cache):
    for thousandths in range(901, 950):
        resample(loud_noise(100), thousandths, 1000)
    assert soxr_hq._measure_filter.cache_info().currsize < 5


def test_a_soxr_that_is_not_a_linear_filter_is_used_as_it_is(empty_filter_cache, monkeypatch):
    real = soxr.resample
    monkeypatch.setattr(soxr, "resample", lambda *a, **k: real(*a, **k).clip(-1, 1))
    np.testing.assert_array_equal(resample(loud_noise(5000), 3, 2), by_soxr(loud_noise(5000), 3, 2))


def test_threads_that_start_together_measure_once_and_agree(empty_filter_cache):
    jobs = [(24000, 22050), (48000, 44100), (8000, 48000)] * 8
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda rates: resample(loud_noise(90_000), *rates), jobs))
    assert soxr_hq._measure_filter.cache_info().misses == 2
    for rates, result in zip(jobs, results, strict=True):
        np.testing.assert_array_equal(result, resample(loud_noise(90_000), *rates))

"""The GPT-SoVITS recipes against what upstream's own classes gave."""

import hashlib
import json
from collections import Counter

import numpy as np
import pytest

from feeder._core.stopwatch import Stopwatch
from tests.support import streams

VARIANTS = ["v1", "v2", "v2Pro", "v3", "v3b", "v4"]


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "golden" / "sovits"


@pytest.fixture(scope="module")
def manifest(golden):
    return json.loads((golden / "manifest.json").read_text())


def stream(golden, variant, **settings):
    symbols = golden / f"symbols_{'v1' if variant == 'v1' else 'v2'}.json"
    recipe = f"sovits-{variant.lower()}"
    return streams.stream(golden / "exp", recipe=recipe, symbols=str(symbols), **settings)


@pytest.mark.parametrize("variant", VARIANTS)
def test_batches_are_upstreams(golden, manifest, variant):
    facts, served = manifest["variants"][variant], stream(golden, variant)
    for case in facts["batches"].values():
        batch = served.fetch(case["input_order"]).build(Stopwatch())
        expected = np.load(golden / case["file"])
        assert batch.ids == case["row_order"]
        assert list(batch.order) == facts["fields"]
        assert set(batch.values) == set(facts["fields"])
        for name, values in batch.values.items():
            stated = case["arrays"][name]
            assert (list(values.shape), values.dtype) == (stated["shape"], stated["dtype"]), name
            if "sha256" in stated:
                assert hashlib.sha256(values.tobytes()).hexdigest() == stated["sha256"], name
            elif name == "spec":
                np.testing.assert_allclose(values[:, ::16], expected["spec_sub"], 1e-4, 5e-5)
                np.testing.assert_allclose(values.sum(1, np.float64), expected["spec_sum"], 1e-5)
            elif name == "mel":
                np.testing.assert_allclose(values, expected["mel"], 0, 5e-3)
                for row, length in zip(values, expected["mel_lengths"], strict=True):
                    assert not row[:, length:].any()
            else:
                np.testing.assert_array_equal(values, expected[name], name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_dataset_is_upstreams(golden, manifest, variant):
    facts, served = manifest["variants"][variant], stream(golden, variant, buckets=[])
    plan = served.plan(served.epoch())
    rows = [plan.rows(step, 0) for step in range(plan.steps)]
    names = streams.ids(served)
    drawn = Counter(names[clip] for each in rows for clip in each.clips[~each.filler])
    assert drawn == dict.fromkeys(facts["kept"], facts["copies_of_each"])
    for name, ids in facts["text_ids"].items():
        assert streams.fetch(served, name)["text"].tolist() == [ids]


def test_every_dropped_clip_is_reported(golden):
    served = stream(golden, "v1")
    report = "\n".join(f"{skipped}" for skipped in streams.left_out_clips(served))
    for name, cause in {
        "short.wav": "under the min_length of `wav`",
        "borderline.wav": "outside the buckets",
        "badsymbol.wav": "symbols that are not in the symbol table",
        "v2only.wav": "symbols that are not in the symbol table",
        "nossl.wav": "no SSL features",
        "2-name2text.txt": "needs 4 tab-separated fields",
    }.items():
        assert any(name in line and cause in line for line in report.splitlines()), name


def test_a_whole_spectrogram_and_the_resampled_wave_are_upstreams(golden, manifest):
    fields = {"wav_24k": {"kind": "waveform", "sample_rate": 24000, "resampler": "ffmpeg"}}
    values = streams.fetch(stream(golden, "v3", fields=fields), manifest["one_clip"])
    expected = np.load(golden / "expected" / "one_clip.npz")
    spec = values["spec"][0, :, : values["spec_lengths"][0]]
    np.testing.assert_allclose(spec, expected["spec"], 1e-4, 5e-5)
    np.testing.assert_allclose(values["wav_24k"][0], expected["wav_24k"].ravel(), 0, 1e-6)


class Drew:
    """A generator that gives the split and the direction that upstream drew."""

    def __init__(self, case):
        self._case = case

    def integers(self, low, high=None, endpoint=False):
        if high is None:
            return self._case["direction"]
        assert low <= self._case["split"] < high + endpoint
        return self._case["split"]


def test_slices_are_upstreams(golden, manifest, monkeypatch):
    whole, sliced, dev = (stream(golden, name) for name in ("v2", "slice", "slice-dev"))
    assert streams.ids(dev) == manifest["variants"]["v2"]["kept_when_validating"]
    for case in json.loads((golden / "random_slice.json").read_text()):
        monkeypatch.setattr(np.random, "default_rng", lambda _, c=case: Drew(c))
        clip = streams.fetch(whole, case["clip"])
        values = streams.fetch(dev if case["validation"] else sliced, case["clip"])
        for name, source, span in (
            ("reference", "spec", "reference_frames"),
            ("spec", "spec", "target_frames"),
            ("ssl", "ssl", "ssl_frames"),
            ("wav", "wav", "wav_samples"),
        ):
            got = values[name][..., : values[f"{name}_lengths"][0]]
            np.testing.assert_array_equal(got, clip[source][..., slice(*case[span])])

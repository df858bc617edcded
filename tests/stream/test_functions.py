"""A user's functions as fields, and over a batch."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from feeder import FeederError, SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._wire.messages import InferItem
from tests.support.arrays import HOP, RATE, stored_mel
from tests.support.streams import epoch, fetch

MEL = {"kind": "array"}


def function(**settings):
    return {"kind": "function", "function": "mine:f", **settings}


def test_a_function_gets_the_clip_and_its_result_is_padded(make, arrays):
    code = """
def f(clip, generator, times):
    assert clip.symbols("tokens") == list(clip.text) and clip.column("language") == "deu"
    assert clip.length("mel") == clip["mel"].shape[1] and not clip.is_drawn
    assert (clip.part("mel", 7, 12) == clip["mel"][:, 7:12]).all()
    assert len(clip.audio(8000)) == 100 * clip["mel"].shape[1]
    return times * clip["mel"][:2, ::2].astype(np.float64)
"""
    made = function(inputs=["mel", "tokens"], arguments={"times": 2}, pad_value=-1)
    fields = {"mel": MEL | {"hidden": True}, "tokens": {"kind": "tokens"}, "made": made}
    batch = fetch(make(arrays, fields, code), "c3", "c1")
    assert (batch["made"].dtype, batch["made_lengths"].tolist()) == (np.float32, [5, 21])
    np.testing.assert_array_equal(batch["made"][0, :, :5], 2 * stored_mel(arrays, "c3")[:2, ::2])
    assert (batch["made"][0, :, 5:] == -1).all()


def test_outputs_share_a_seeded_call_and_may_be_numbers_strings_or_tensors(make, arrays):
    code = """
import torch
def f(clip, generator):
    n = int(generator.integers(1, 10**9))
    return {"n": n, "word": f"{clip.id} {n}", "row": torch.full([2], n, requires_grad=False)}
"""
    fields = {name: function(output=name, padded=name == "row") for name in ("n", "word", "row")}
    stream = make(arrays, fields, code)
    (batch,), (again,), (later,) = (epoch(stream, number) for number in (0, 0, 1))
    numbers = batch.values["n"].tolist()
    assert batch.values["word"] == [f"{id} {n}" for id, n in zip(batch.ids, numbers, strict=True)]
    assert batch.values["row"][:, 1].tolist() == numbers == again.values["n"].tolist()
    assert len({*numbers, *later.values["n"].tolist()}) == 8


def test_a_timed_output_is_cropped_with_the_others(make, arrays):
    code = "def f(clip, generator):\n    return np.repeat(clip['pitch'], 2)"
    made = function(inputs=["pitch"], sample_rate=RATE, hop_length=HOP // 2)
    (batch,) = epoch(make(arrays, {"pitch": MEL, "made": made}, code, crop_frames=5))
    np.testing.assert_array_equal(batch.values["made"], np.repeat(batch.values["pitch"], 2, 1))


def test_a_class_is_made_once_for_each_process(make, arrays):
    code = """
made = []
class f:
    def __init__(self, value):
        made.append(self)
        self.value = value
    def __call__(self, clip, generator):
        return [self.value, len(made)]
"""
    stream = make(arrays, {"made": function(arguments={"value": 7})}, code)
    assert fetch(stream, "c0", "c1")["made"].tolist() == [[7, 1], [7, 1]]
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(fetch, stream, "c2").result()["made"].tolist() == [[7, 1]]
    assert not sys.modules["mine"].made


def test_a_data_error_brings_a_stand_in(make, arrays):
    code = """
def f(clip, generator):
    if clip.id == "c1":
        raise feeder.DataError("too noisy")
    return clip["mel"]
"""
    stream = make(arrays, {"mel": MEL, "made": function(inputs=["mel"])}, code, sort_rows_by="made")
    (batch,) = epoch(stream)
    assert stream.unreadable_clips.causes() == {"c1": "too noisy"}
    assert sorted(batch.ids) in (["c0", "c0", "c2", "c3"], ["c0", "c2", "c3", "c3"])
    assert batch.repeated.sum() == 1
    assert batch.ids.count(batch.ids[batch.repeated.argmax()]) == 2


@pytest.mark.parametrize("value", ["np.nan", "-np.inf"])
def test_a_result_that_is_not_finite_brings_a_stand_in(make, arrays, value):
    code = f"def f(clip, generator):\n    return [1.0, {value} if clip.id == 'c1' else 2.0]"
    stream = make(arrays, {"made": function()}, code)
    (batch,) = epoch(stream)
    assert (batch.values["made"].tolist(), batch.repeated.sum()) == ([[1, 2]] * 4, 1)
    assert "mine:f returned NaN or infinity" in stream.unreadable_clips.causes()["c1"]


def test_infer_fills_what_the_items_allow(make, arrays):
    code = "def f(clip, generator):\n    return clip['tokens'][::-1]"
    fields = {"mel": MEL, "tokens": {"kind": "tokens"}, "made": function(inputs=["tokens"])}
    stream = make(arrays, fields, code, sort_rows_by="mel")
    values = stream.infer([InferItem("0", "abb")], []).build(Stopwatch()).values
    a, b = map(stream.info()["symbols"].index, "ab")
    assert {name: each.tolist() for name, each in values.items() if "_" not in name} == {
        "tokens": [[a, b, b]],
        "made": [[b, b, a]],
    }


def test_a_batch_function_comes_last(make, arrays):
    code = "def last(batch, generator):\n    batch['mask'] = batch.pop('mel')[:, 0] > 0"
    stream = make(arrays, {"mel": MEL}, code, batch_function="mine:last", order=["mask"])
    batch = fetch(stream, "c3", "c1")
    assert list(batch) == ["mel_lengths", "mask"]
    assert batch["mask"].sum(axis=1).tolist() == [9, 41]


@pytest.mark.parametrize(("parameter", "symbol"), [("language", "deu"), ("language='x'", "x")])
def test_a_text_function_that_needs_the_language_gets_it(make, arrays, parameter, symbol):
    code = f"def split(text, {parameter}):\n    return [language]"
    stream = make(arrays, {"tokens": {"kind": "tokens"}}, code, text_function="mine:split")
    assert stream.info()["symbols"][fetch(stream, "c1")["tokens"].item()] == symbol


def test_only_a_stated_version_changes_the_fingerprint(make, arrays):
    def fingerprint(code):
        sys.modules.pop("mine", None)
        return make(arrays, {"made": function()}, code).stream_version.fingerprint

    code = "def f(clip, generator):\n    return [1]\n"
    assert (
        fingerprint(code) == fingerprint(f"{code}# a note") != fingerprint(f"{code}f.version = 2")
    )


@pytest.mark.parametrize(
    ("body", "settings", "error", "message"),
    [
        ("1 / 0", {}, FeederError, r"'c0' failed: mine:f raised ZeroDivisionError.*mine.py:\d"),
        ("None", {}, SettingsError, "returned None. It must return an array"),
        ("3", {}, SettingsError, "Set `padded = false`"),
        ("[[1], [1, 2]]", {}, SettingsError, "must return an array"),
        ("np.ones((len(clip.text), 2))", {}, SettingsError, "Only the last axis may differ"),
        ("np.ones(len(clip.text))", {"padded": False}, SettingsError, "numbers of the same shape"),
        ("{}", {"output": "x"}, SettingsError, "a dict that has 'x'"),
        ("clip['mel']", {}, SettingsError, "to the function's `inputs`"),
        ("clip['mel'].fill(0)", {"inputs": ["mel"]}, FeederError, "read-only"),
        ("[1]", {"max_length": 3}, SettingsError, "not known beforehand"),
        ("[1]", {"function": "mine:g"}, SettingsError, "has no `g`"),
    ],
)
def test_a_faulty_function_is_named(make, arrays, body, settings, error, message):
    code = f"def f(clip, generator):\n    return {body}"
    with pytest.raises(error, match=message):
        fetch(make(arrays, {"mel": MEL, "made": function(**settings)}, code), "c0", "c1")


def test_what_may_be_stored_is_alike_whichever_corpus_comes_first(make, arrays):
    code = "def f(clip, generator):\n    return [generator.random(), len(clip.id)]"
    fields, corpora = {"made": function(random=False)}, {"a": arrays, "b": arrays}
    alone = fetch(make(corpora, fields, code, corpora=["b"]), "c1")
    assert fetch(make(corpora, fields, code), "b:c1")["made"].tolist() == alone["made"].tolist()

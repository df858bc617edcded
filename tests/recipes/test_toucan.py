"""IMS-Toucan's batches, from its caches and from recordings."""

import json
from collections import Counter

import numpy as np
import pytest

from feeder import FeederError, SettingsError
from feeder._config.config import parse_config
from feeder._stream.catalog import StreamCatalog
from tests.support import toucan_models as models
from tests.support.batches import numpy_loader
from tests.support.prepared import make_toucan, write_toucan
from tests.support.streams import epoch, fetch, ids, left_out_clips
from tests.support.toucan_models import RATE, make_recordings, square, toy_settings

LANGUAGES = {"language": {"ids": {"eng": 1709, "deu": 1448}}}
TTS = ["text", "text_lengths", "codes", "speech_lengths", "durations", "energy", "pitch", None]
TTS += ["language_ids", "speaker_embeddings"]
ALIGNER = ["tokens", "token_lengths", "codes", None, "speaker_embeddings"]


def open_streams(folder, corpora, prepare=False, **streams):
    """`corpora` maps each one's language to its path."""
    tables = {name: {"path": str(path), "language": name} for name, path in corpora.items()}
    server = {"store": "store", "workers": 1}
    config = parse_config({"server": server, "corpora": tables, "streams": streams}, folder, "c")
    if prepare:
        models.fill_store(config)
    return StreamCatalog(config).latest


def cached(folder, corpora, **settings):
    settings = {"recipe": "toucan", "fields": LANGUAGES, "batch_size": 2} | settings
    return open_streams(folder, corpora, train=settings)["train"]


def causes(stream):
    return [skipped.cause for skipped in left_out_clips(stream)]


@pytest.fixture(scope="module")
def golden(shared):
    return shared / "golden/toucan"


def assert_is_golden(stream, golden, name, tolerances=None):
    expected = np.load(golden / f"expected/batch_{name}.npz")
    items = json.loads((golden / "manifest.json").read_bytes())["items"]
    values = fetch(stream, *(items[index]["path"] for index in expected["indices"]))
    theirs = ALIGNER if name == "aligner" else TTS
    for field, key in zip(stream.builder.order, theirs, strict=True):
        if key is None:
            assert field == ""
        elif key == "codes":
            assert len(values[field]) == len(expected["indices"])
            for row, codes in enumerate(values[field]):
                np.testing.assert_array_equal(codes, expected[f"codes_{row}"], strict=True)
        else:
            ours = values[field]
            assert (ours.dtype, ours.shape) == (expected[key].dtype, expected[key].shape), key
            np.testing.assert_allclose(ours, expected[key], (tolerances or {}).get(key, 0))
    return values, expected


def golden_model(golden, name, setting="function"):
    return {setting: f"{models.__name__}:Golden{name}", "arguments": {"folder": str(golden)}}


@pytest.mark.parametrize(("recipe", "name"), [("toucan", "mono"), ("toucan-multi", "multi")])
def test_golden_batches_from_the_cache(golden, tmp_path, recipe, name):
    fields = {"language": {"ids": str(golden / "language_ids.json")}}
    stream = cached(tmp_path, {"eng": golden / "cache"}, recipe=recipe, fields=fields)
    assert_is_golden(stream, golden, name)


@pytest.mark.parametrize("cache", ["aligner_train_cache.pt", "tts_train_cache.pt"])
def test_the_golden_aligner_batch_from_either_cache(golden, tmp_path, cache):
    settings = {"recipe": "toucan-aligner", "fields": {"ids": golden_model(golden, "Ids")}}
    stream = cached(tmp_path, {"eng": golden / "cache" / cache}, **settings)
    assert_is_golden(stream, golden, "aligner")


def test_golden_batches_from_recordings(golden, tmp_path):
    items = json.loads((golden / "manifest.json").read_bytes())["items"]
    lines = (
        {"id": i["path"], "audio": str(golden / i["path"]), "text": i["phones"]} for i in items
    )
    (tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, lines)))
    names = {"text": "Vectors", "voice": "Voice", "codes": "Encoder"}
    names["speaker_embedding"] = "Embedder"
    common = {field: golden_model(golden, name) for field, name in names.items()}
    tts = common | LANGUAGES | {"decoded": golden_model(golden, "Decoder")}
    tts |= {"durations": golden_model(golden, "Aligner", "aligner")}
    tts["mel"] = {"hidden": False, "store": True}
    aligner = common | {"ids": golden_model(golden, "Ids")}
    base = {"text_function": f"{models.__name__}:split_phones", "batch_size": 2}
    streams = open_streams(
        tmp_path,
        {"eng": tmp_path / "m.jsonl"},
        prepare=True,
        mono=base | {"recipe": "toucan-audio", "fields": tts},
        multi=base | {"recipe": "toucan-audio-multi", "fields": tts},
        aligner=base | {"recipe": "toucan-audio-aligner", "fields": aligner},
    )
    tolerances = {"energy": 1e-4, "pitch": 1e-4}
    assert_is_golden(streams["aligner"], golden, "aligner")
    assert_is_golden(streams["multi"], golden, "multi", tolerances)
    values, expected = assert_is_golden(streams["mono"], golden, "mono", tolerances)
    np.testing.assert_allclose(values["mel"], expected["mel"], rtol=0, atol=3e-3)
    losses = streams["mono"].builder.losses["durations"].lookup.scalars()
    np.testing.assert_allclose(losses, [item["ctc_loss"] for item in items], 1e-4)


def test_the_manuals_pattern_splits_phones_as_toucan_does(golden):
    table = models.GoldenVectors(golden)
    for case in json.loads((golden / "manifest.json").read_bytes())["phone_string_cases"]:
        rows = table.vectors(models.split_phones(case["phones"]))
        assert [{str(i): row[i] for i in np.flatnonzero(row)} for row in rows] == case["rows"]


def test_a_loader_gives_the_trainers_tuple(tmp_path):
    stored = make_toucan(tmp_path / "cache", 5)
    (tmp_path / "config.toml").write_text(
        '[corpora.a]\npath = "cache"\nlanguage = "deu"\n[streams.train]\nrecipe = "toucan"\n'
        "batch_size = 2\nfields.language.ids = { deu = 1448 }\n"
    )
    with numpy_loader(tmp_path / "config.toml") as loader:
        batches = [(batch.ids, batch.as_tuple()) for batch in loader]
    assert len(batches) == 2  # the short one is dropped
    for paths, values in batches:
        text, lengths, codes, frames, durations, energy, pitch, unused, language, voices = values
        assert unused is None
        assert language.tolist() == [[1448]] * 2
        assert (text.dtype, codes[0].dtype) == (np.float32, np.int16)
        assert energy.shape == pitch.shape == (2, lengths.max(), 1)
        for row, clip in enumerate(map(stored.get, paths)):
            padded = {"text": text, "durations": durations}
            for name, ours in (padded | {"energy": energy[..., 0], "pitch": pitch[..., 0]}).items():
                np.testing.assert_array_equal(ours[row, : lengths[row]], clip[name])
                assert not ours[row, lengths[row] :].any()
            np.testing.assert_array_equal(codes[row], clip["codes"])
            np.testing.assert_array_equal(voices[row], clip["speaker_embedding"])
            assert frames[row] == clip["frames"]


def test_languages_take_turns_whatever_their_size(tmp_path):
    make_toucan(tmp_path / "eng", 14)
    make_toucan(tmp_path / "deu", 2, seed=1)
    corpora = {name: tmp_path / name for name in ("eng", "deu")}
    batches = epoch(cached(tmp_path, corpora, recipe="toucan-multi", batch_size=4))
    assert len(batches) == 4
    for batch in batches:
        assert Counter(batch.values["language"][:, 0].tolist()) == {1709: 2, 1448: 2}
        assert batch.values["pitch"].shape == batch.values["durations"].shape


def test_one_row_keeps_its_axes(tmp_path):
    path, clip = next(iter(make_toucan(tmp_path).items()))
    fields = {"ids": {"function": f"{models.__name__}:ids"}}
    values = fetch(
        cached(tmp_path, {"eng": tmp_path}, recipe="toucan-aligner", fields=fields), path
    )
    spoken = clip["text"][clip["text"][:, 21] == 0]
    assert values["ids"].tolist() == [spoken.argmax(axis=1).tolist()]
    assert values["ids_lengths"].tolist() == [len(spoken)]
    assert values["speaker_embedding"].shape == (1, 192)


def test_bad_clips_of_a_cache_are_reported(tmp_path):
    stored = make_toucan(tmp_path, 4)
    first, second, *_ = stored.values()
    first["pitch"][:] = np.nan
    second["durations"][0] += 1
    write_toucan(tmp_path, stored)
    stream = cached(tmp_path, {"eng": tmp_path})
    assert ids(stream) == list(stored)[2:]
    pitch, durations = causes(stream)
    assert "`pitch` holds NaN" in pitch
    assert "durations add up to" in durations


def test_languages_are_checked_before_serving(tmp_path):
    make_toucan(tmp_path)
    with pytest.raises(SettingsError, match=r"needs `fields\.language\.ids`"):
        cached(tmp_path, {"eng": tmp_path}, fields={})
    with pytest.raises(FeederError, match="`language` that is not in `ids`"):
        cached(tmp_path, {"en": tmp_path})


@pytest.fixture
def recordings(tmp_path):
    quiet = np.full(4000, models.LOUD / 2)
    hiss = np.random.default_rng(0).choice([-0.3, 0.3], RATE)
    return make_recordings(
        tmp_path,
        gap=(np.concatenate([quiet, square(0.5), quiet, square(0.5, 250), quiet]), "ab cd", "eng"),
        plain=(square(1), "abc", "deu"),
        silent=(np.zeros(RATE), "ab", "eng"),
        hiss=(hiss, "ab", "eng"),
        short=(square(0.9), "ab", "eng"),
        unknown=(square(1), "ab?", "eng"),
        crowded=(square(1), "ab" * 50, "eng"),
    )


def from_recordings(folder, recordings, **changes):
    train = toy_settings(**changes) | {"batch_size": 1}
    return open_streams(folder, {"eng": recordings}, prepare=True, train=train)["train"]


def test_recordings_are_trimmed_encoded_and_measured(tmp_path, recordings):
    stream = from_recordings(tmp_path, recordings)
    for recording in recordings.parent.glob("*.wav"):
        recording.unlink()  # the store holds all that a batch needs
    assert ids(stream) == ["gap", "plain"]
    for words in ("No speech", "no voiced frame", "min_seconds", "lacks '?'", "cannot be aligned"):
        assert sum(words in cause for cause in causes(stream)) == 1, words

    values = fetch(stream, "gap", "plain")
    margin = np.zeros(2000)
    speech = np.concatenate([margin, square(0.5), margin, margin, square(0.5, 250), margin])
    np.testing.assert_array_equal(values["codes"][0], models.encode({"trimmed": speech}, None))
    assert values["speech_lengths"].tolist() == [1 + 320 * 75 // 256, 1 + 320 * 63 // 256]
    assert values["durations"].sum(axis=1).tolist() == values["speech_lengths"].tolist()
    assert values["language"].tolist() == [[1709], [1448]]
    assert values["text_lengths"].tolist() == [len("~ab cd~#"), len("~abts~#")]
    is_boundary = values["text"][0, :, 21] == 1
    assert is_boundary.tolist() == [symbol == " " for symbol in "~ab cd~#"]
    for name in ("durations", "energy", "pitch"):
        assert (values[name][0].ravel() == 0).tolist() == is_boundary.tolist()
    pitch = values["pitch"][0, ~is_boundary, 0]
    assert pitch.mean() == pytest.approx(1)
    assert pitch[5] / pitch[1] == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"decoded": "decode_short"}, "durations add up to"),
        ({"text": "vectors_time_first"}, "one vector for each symbol"),
        ({"voice": "voice_in_seconds"}, "whole samples"),
    ],
)
def test_a_model_that_does_not_fit_is_named(tmp_path, change, words):
    recordings = make_recordings(tmp_path, a=(square(1), "ab", "eng"))
    with pytest.raises(FeederError, match=words):
        from_recordings(tmp_path, recordings, **change)

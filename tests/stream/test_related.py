"""Prompts, noise and room responses from related clips."""

import numpy as np
import pytest
import soundfile
from scipy import signal

from feeder import DataError, SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._wire.messages import InferItem
from tests.support.corpora import RATE, clip_id, make_corpus
from tests.support.docs import section
from tests.support.streams import catalog, epoch, fetch, from_toml, ids, left_out_clips
from tests.support.tokens import log_normal_lengths, make_tokens

PROMPT = {"related": {"prompt": {"same": "speaker"}}}
PROMPT_ID = {"prompt_id": {"kind": "column", "column": "id", "from": "prompt"}}
AUDIO = {"kind": "waveform", "sample_rate": RATE}
NOISE = {"related": {"noise": {"corpora": ["noise"]}}}
NOISE_ID = {"kind": "column", "column": "id", "from": "noise"}


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """Three speakers with eight clips each, and one with a single clip."""
    folder = tmp_path_factory.mktemp("speech")
    make_corpus(folder, 24)
    return make_corpus(folder, 1, first=24, speakers=["solo"])


def prompts(stream, number=0):
    batches = epoch(stream, number)
    return {id: p for b in batches for id, p in zip(b.ids, b.values["prompt_id"], strict=True)}


def number_of(id):
    return int(id[5:8])


def write_folder(folder, rate=RATE, **clips):
    folder.mkdir()
    for name, samples in clips.items():
        soundfile.write(folder / f"{name}.wav", samples, rate, "FLOAT")
    return folder


def rows(stream, *names, number=0):
    for batch in epoch(stream, number):
        for row in range(len(batch.ids)):
            values = (batch.values[name][row] for name in names)
            lengths = (batch.values.get(f"{name}_lengths") for name in names)
            yield [
                v if n is None else v[..., : n[row]] for v, n in zip(values, lengths, strict=True)
            ]


def test_each_clip_gets_every_other_clip_of_its_speaker_in_turn(make, speech):
    stream = make(speech, PROMPT_ID, **PROMPT)
    epochs = [prompts(stream, number) for number in range(7)]
    for number in range(24):
        others = [clip_id(n) for n in range(number % 3, 24, 3) if n != number]
        assert sorted(each[clip_id(number)] for each in epochs) == others
    assert prompts(make(speech, PROMPT_ID, batch_size=7, **PROMPT), 3) == epochs[3]
    assert prompts(make(speech, PROMPT_ID, seed=5, **PROMPT), 3) != epochs[3]


def test_the_repeats_of_a_clip_get_different_prompts(make, speech):
    stream = make(speech, PROMPT_ID | {"id": {"kind": "column"}}, repeat=3, **PROMPT)
    assert len({tuple(row) for row in rows(stream, "id", "prompt_id")}) == 3 * 24


def test_a_speaker_with_one_clip_is_left_out_and_reported(make, speech):
    (left_out,) = left_out_clips(make(speech, PROMPT_ID, **PROMPT))
    assert left_out.line == 25
    assert left_out.cause == "with no other clip of the same speaker to sample as `prompt`: 'solo'"


def test_a_prompt_never_comes_from_the_other_split(speech, tmp_path):
    streams = {side: {"fields": PROMPT_ID, "split": side} | PROMPT for side in ("train", "dev")}
    split, server = {"dev_fraction": 0.4}, {"cache": str(tmp_path)}
    train, dev = catalog(speech, split=split, server=server, **streams).latest.values()
    assert not set(ids(train)) & set(ids(dev))
    for stream in (train, dev):
        drawn = {id for number in range(8) for id in prompts(stream, number).values()}
        assert drawn <= set(ids(stream))
    assert prompts(dev, 0) == prompts(dev, 1)


@pytest.mark.parametrize("crop", [{}, {"crop_frames": 8}])
def test_any_field_can_come_from_the_prompt(make, speech, crop):
    plain = {
        "audio": AUDIO | {"sample_rate": 16_000},
        "mel": {"kind": "mel"},
        "tokens": {"kind": "tokens", "blanks": True},
        "energy": {"kind": "energy"},
        "peak": {"kind": "function", "function": "mine:peak", "inputs": ["mel"]},
        "speaker": {"kind": "speaker"},
        "text": {"kind": "column", "column": "text"},
    }
    code = "def peak(clip, generator):\n    return clip['mel'].max(axis=0)"
    related = {f"prompt_{name}": field | {"from": "prompt"} for name, field in plain.items()}
    alone = make(speech, plain, code)
    fields = {"mel": plain["mel"], "mask": {"kind": "mask", "of": "prompt_mel"}}
    stream = make(speech, fields | related | PROMPT_ID, code, **PROMPT, **crop)
    for id, mel, mask, *values in rows(stream, "prompt_id", "mel", "mask", *related):
        expected = fetch(alone, id)
        for name, value in zip(plain, values, strict=True):
            np.testing.assert_array_equal(value, expected[name][0], name)
        assert mask.tolist() == [1] * expected["mel"].shape[-1]
        assert not crop or mel.shape[-1] == 8


def test_limits_on_a_prompts_field_choose_the_prompts(make, speech):
    short = AUDIO | {"from": "prompt", "max_length": RATE * 7 // 10}
    stream = make(speech, {"prompt": short}, **PROMPT)
    assert len(ids(stream)) == 24
    lengths = [len(row[0]) for number in range(4) for row in rows(stream, "prompt", number=number)]
    assert max(lengths) <= RATE * 7 // 10 < stream.table.frames.max()


@pytest.mark.parametrize("budget", [{"batch_tokens": 300}, {"batch_size": 2, "pack_length": 130}])
def test_a_sequence_with_a_prompt_stays_within_its_budget(make, tmp_path, budget):
    books = [f"b{number % 9}" for number in range(60)]
    tokens = make_tokens(tmp_path / "t", log_normal_lengths(60, 16, longest=64), book=books)
    own = {"kind": "array", "array": "input_ids", "hidden": True}
    both = {"kind": "sequence", "parts": [{"field": "prompt"}, 0, {"field": "own"}]}
    fields = {"own": own, "prompt": own | {"from": "prompt"}, "both": both} | PROMPT_ID
    settings = {"related": {"prompt": {"same": "book"}}, "batch_size": None} | budget
    stream = make(tmp_path / "t", fields, budget_field="both", **settings)
    assert len(ids(stream)) == 60
    for batch in (batch for number in range(4) for batch in epoch(stream, number)):
        served = batch.values["both"]
        assert served.size <= 300
        for row, (id, prompt) in enumerate(zip(batch.ids, batch.values["prompt_id"], strict=True)):
            assert int(id[1:]) % 9 == int(prompt[1:]) % 9
            expected = [*tokens[prompt], 0, *tokens[id]]
            if "pack_length" in budget:
                assert served[batch.values["seq_idx"] == row].tolist() == expected
            else:
                assert served[row, : batch.values["both_lengths"][row]].tolist() == expected


def test_an_unreadable_prompt_is_drawn_again_and_its_row_stays(make, tmp_path):
    speech = make_corpus(tmp_path / "own", 12)
    fields = {"prompt": AUDIO | {"from": "prompt"}} | PROMPT_ID
    stream, strict = (make(speech, fields, unreadable=u, **PROMPT) for u in ("replace", "raise"))
    before = prompts(stream)
    lost = before[clip_id(0)]
    (speech.parent / lost).write_bytes(b"damaged")
    after = prompts(stream)
    assert after.keys() == before.keys()
    for id, prompt in after.items():
        assert prompt == before[id] or before[id] == lost != prompt
        assert number_of(prompt) % 3 == number_of(id) % 3
        assert prompt != id
    with pytest.raises(DataError, match=f"Cannot read the clip '{lost}'"):
        epoch(strict)


def test_unreadable_noise_is_drawn_again_for_a_prompt_too(speech, tmp_path):
    noise = write_folder(tmp_path / "noise", good=np.ones(99) / 2, lost=np.ones(99) / 2)
    train = {
        "fields": {"prompt": AUDIO | {"from": "prompt"}},
        "related": PROMPT["related"] | NOISE["related"],
        "transforms": [{"kind": "mix", "from": "noise", "snr_db": 10}],
    }
    corpora, server = {"main": speech, "noise": noise}, {"cache": str(tmp_path / ".cache")}
    stream = catalog(corpora, server=server, train=train).latest["train"]
    (noise / "lost.wav").write_bytes(b"damaged")
    assert not any(batch.repeated.any() for batch in epoch(stream))
    assert list(stream.unreadable_clips.causes()) == ["lost.wav"]


def test_a_clip_of_other_corpora_has_no_related_clips(speech):
    noisy = AUDIO | {"from": "noise", "transforms": [{"kind": "reverb", "from": "noise"}]}
    with pytest.raises(SettingsError, match="no related clips of its own"):
        catalog({"main": speech, "noise": speech}, train={"fields": {"a": noisy}} | NOISE)


def test_infer_leaves_out_the_fields_of_related_clips(make, speech):
    tokens = {"kind": "tokens"}
    stream = make(speech, {"own": tokens, "p": tokens | {"from": "prompt"}} | PROMPT_ID, **PROMPT)
    batch = stream.infer([InferItem("0", "abc")], []).build(Stopwatch())
    assert list(batch.values) == ["own", "own_lengths"]


def test_noise_is_mixed_at_the_drawn_ratio(make, speech, tmp_path):
    rng = np.random.default_rng(0)
    noises = {"long": rng.uniform(-1, 1, 5 * RATE), "short": rng.uniform(-1, 1, 1000)}
    corpora = {"main": speech, "noise": write_folder(tmp_path / "noise", **noises)}
    fields = {"noisy": AUDIO, "clean": AUDIO | {"transforms": []}, "id": NOISE_ID}
    mix = {"kind": "mix", "from": "noise", "snr_db": [5, 15]}
    stream = make(corpora, fields, transforms=[mix], **NOISE)
    assert len(ids(stream)) == 25  # the noise is no training data
    ratios, starts = [], set()
    for noisy, clean, id in rows(stream, *fields):
        added, source = noisy.astype(float) - clean, np.tile(noises[id.removesuffix(".wav")], 30)
        start = signal.correlate(source[: 5 * RATE], added, "valid").argmax()
        span = source[start : start + len(added)]
        ratios.append(20 * np.log10(np.linalg.norm(clean) / np.linalg.norm(added)))
        gain = np.linalg.norm(clean) / np.linalg.norm(span) * 10 ** (-ratios[-1] / 20)
        np.testing.assert_allclose(noisy, clean + gain * span, atol=1e-6)
        starts.add((id, start))
    assert 5 <= min(ratios) < 8 < 12 < max(ratios) <= 15
    assert len(starts) == 25
    assert len({id for id, _ in starts}) == 2
    unchanged = fetch(stream, clip_id(0))
    np.testing.assert_array_equal(unchanged["noisy"], unchanged["clean"])


def test_reverb_equals_scipys_convolution(make, speech, tmp_path):
    rng = np.random.default_rng(0)
    decay = np.exp(-np.abs(np.arange(4000) - 150) / 500)
    rooms = {name: 0.1 * rng.normal(size=4000) * decay for name in "abc"}
    corpora = {"main": speech, "noise": write_folder(tmp_path / "rooms", **rooms)}
    fields = {"wet": AUDIO, "dry": AUDIO | {"transforms": []}, "id": NOISE_ID}
    reverb = {"kind": "reverb", "from": "noise", "probability": 0.7}
    untouched = 0
    for wet, dry, id in rows(make(corpora, fields, transforms=[reverb], **NOISE), *fields):
        if np.array_equal(wet, dry):
            untouched += 1
            continue
        room = rooms[id[0]]
        expected = signal.fftconvolve(dry.astype(float), room)[np.abs(room).argmax() :][: len(dry)]
        expected *= np.linalg.norm(dry) / np.linalg.norm(expected)
        np.testing.assert_allclose(wet, expected, atol=2e-6)
    assert 2 < untouched < 14


def test_noise_at_another_rate_does_not_depend_on_the_batch(make, speech, tmp_path):
    noise = np.random.default_rng(0).uniform(-1, 1, 80_000)
    corpora = {
        "main": speech,
        "noise": write_folder(tmp_path / "n", 16_000, a=noise, b=noise[:900]),
    }
    steps = [{"kind": "speed"}, {"kind": "mix", "from": "noise", "snr_db": 3}]
    fields = {"id": {"kind": "column"}, "audio": AUDIO}
    streams = (make(corpora, fields, transforms=steps, batch_size=n, **NOISE) for n in (1, 9))
    np.testing.assert_equal(*(dict(rows(stream, *fields)) for stream in streams))


def test_the_fingerprint_covers_the_noise(make, speech, tmp_path):
    corpora = {"main": speech, "noise": write_folder(tmp_path / "noise", a=np.ones(99))}
    before = make(corpora, {"id": NOISE_ID}, **NOISE).stream_version
    soundfile.write(tmp_path / "noise" / "b.wav", np.ones(99), RATE)
    config = {"train": {"fields": {"id": NOISE_ID}, "batch_size": 4} | NOISE}
    grown = catalog(corpora, server={"cache": str(tmp_path / ".cache")}, **config)
    assert grown.latest["train"].stream_version.fingerprint.data != before.fingerprint.data
    assert {row[0] for row in rows(grown.restore(before), "id")} == {"a.wav"}


def test_a_corpus_without_speakers_gets_a_warning(make, tmp_path):
    corpus = write_folder(tmp_path / "plain", a=np.ones(99), b=np.ones(99))
    (warning,) = make(corpus, PROMPT_ID, **PROMPT).filter_result.warnings
    assert "name no speaker" in warning


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        (PROMPT_ID, {}, "not in `related`. Add one"),
        ({"a": AUDIO | {"from": "promt"}}, PROMPT, "Did you mean `prompt`"),
        ({"a": AUDIO}, {"transforms": [{"kind": "reverb", "from": "x"}]}, "transform 1: `from`"),
        ({"a": {"kind": "mel", "of": "a"}}, {}, "`of` must name a field of kind"),
        ({"a": AUDIO}, {"transforms": [{"kind": "reverb"}]}, "`from` is missing"),
        (PROMPT_ID, {"related": {"prompt": {"same": "speakr"}}}, "Did you mean `speaker`"),
        (PROMPT_ID, {"related": {"prompt": {"corpora": ["x"]}}}, "unknown corpus `x`"),
        (PROMPT_ID, {"related": {"prompt": {"corpora": ["main"]}}}, "the stream's own corpus"),
        (
            {"a": AUDIO | {"from": "prompt"}, "b": {"kind": "mel", "of": "a", "store": True}},
            PROMPT,
            "cannot be stored",
        ),
    ],
)
def test_mistakes_are_explained(make, speech, fields, settings, message):
    with pytest.raises(SettingsError, match=message):
        make(speech, fields, **settings)


def test_the_example_in_the_docs(tmp_path):
    make_corpus(tmp_path / "speech", 6)
    for name in ("noises", "rooms"):
        write_folder(tmp_path / name, a=np.random.default_rng(0).uniform(-1, 1, 999))
    (example,) = section("reference/fields.md", "Related clips", "toml")
    (batch,) = epoch(from_toml(example, tmp_path).stream("train"))
    assert sorted(batch.values["prompt_id"]) == sorted(batch.ids)

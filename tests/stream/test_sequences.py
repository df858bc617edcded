"""The `sequence`, `labels` and `mask` kinds of field."""

import numpy as np
import pytest

from feeder import DataError, FeederError, SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._features.examples import Chunk, Examples
from tests.support.corpora import make_corpus
from tests.support.models import Project
from tests.support.streams import epoch, fetch, ids

FRAMES = (3, 1, 6, 4)
IDS = [f"c{clip}" for clip in range(len(FRAMES))]
HIDDEN = {"kind": "array", "hidden": True}
ALIGNED = {"labels": {"kind": "labels"}, "attention_mask": {"kind": "mask"}}
CODES = {"field": "codes", "offset": 1000, "codebook_size": 200}


def codes_of(clip):
    """[3, frames], in a type that cannot hold the shifted ids."""
    return np.random.default_rng(clip).integers(200, size=(3, FRAMES[clip]), dtype=np.uint8)


def row_of(clip):
    return [*range(10, 10 + clip), 7, *range(20, 24 - clip), 8, 7, 30]


def interleaved(clip):
    codes = codes_of(clip).tolist()
    return [1000 + 200 * k + codes[k][t] for t in range(FRAMES[clip]) for k in range(3)]


def padded(rows, pad, width=None):
    width = width or max(map(len, rows))
    return [row + [pad] * (width - len(row)) for row in rows]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("codes")
    for clip, frames in enumerate(FRAMES):
        np.savez(
            folder / f"c{clip}.npz",
            mel=np.zeros((frames, 2), np.float32),
            codes=codes_of(clip).T,
            row=np.array(row_of(clip), np.int32),
            text="ab" * (clip + 1),
            sample_rate=16_000,
            hop_length=200,
            **({"rare": np.arange(frames)} if clip % 2 else {}),
        )
    return folder


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("recordings"), 4)


def sequence(*parts, **settings):
    return {"input_ids": {"kind": "sequence", "parts": list(parts), **settings}}


def test_parts_labels_and_mask_line_up(make, corpus):
    parts = 5, {"field": "text"}, "<go>", CODES | {"labels": True}, {"ids": [6, 7], "labels": True}
    fields = ALIGNED | {"text": {"kind": "tokens", "hidden": True}, "codes": HIDDEN}
    stream = make(corpus, fields | sequence(*parts, pad_value=9, pad_multiple=16))
    batch, symbol = fetch(stream, *IDS), stream.table.symbol_ids
    prompts = [[5, *[symbol["a"], symbol["b"]] * (c + 1), symbol["<go>"]] for c in range(4)]
    answers = [[*interleaved(clip), 6, 7] for clip in range(4)]
    rows = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    labels = [[-100] * len(p) + answer for p, answer in zip(prompts, answers, strict=True)]
    assert batch["input_ids"].tolist() == padded(rows, 9, 32)
    assert batch["labels"].tolist() == padded(labels, -100, 32)
    assert batch["attention_mask"].tolist() == padded([[1] * len(row) for row in rows], 0, 32)
    assert {batch[name].dtype.name for name in ("input_ids", *ALIGNED)} == {"int64"}

    # The index alone gives the lengths, and a whole chunk gives what each example does.
    examples = Examples(stream.table, np.arange(4))
    for name, expected in ("input_ids", rows), ("labels", labels):
        feature = stream.builder.features[name]
        assert feature.has_known_length
        assert feature.lengths(examples).tolist() == list(map(len, rows))
        chunk = Chunk(examples, slice(1, 4), Stopwatch())
        assert feature.get_joined(chunk).tolist() == [id for row in expected[1:] for id in row]
        assert [feature.get(example).tolist() for example in chunk] == expected[1:]


def test_labels_and_mask_are_padded_on_the_side_of_their_field(make, corpus):
    fields = {"codes": HIDDEN} | sequence(1, CODES | {"labels": True}, pad_side="left") | ALIGNED
    batch = fetch(make(corpus, fields), "c0", "c1")
    assert batch["input_ids"][1].tolist() == [0] * 6 + [1, *interleaved(1)]
    assert batch["labels"][1].tolist() == [-100] * 7 + interleaved(1)
    assert batch["attention_mask"][1].tolist() == [0] * 6 + [1] * 4


def test_parts_and_whole_sequences_may_come_from_a_prompt(make, corpus):
    prompt = {"from": "prompt"}
    fields = {"codes": HIDDEN, "voice": HIDDEN | prompt | {"array": "codes"}} | ALIGNED
    fields |= sequence(CODES | {"field": "voice"}, 1, CODES | {"labels": True})
    fields |= {"other": sequence(1, CODES | {"labels": True}, **prompt)["input_ids"]}
    fields |= {"other_labels": {"kind": "labels", "of": "other"}}
    fields |= {"other_id": {"kind": "column", "column": "id"} | prompt}
    (built,) = epoch(make(corpus, fields, related={"prompt": {"same": "speaker"}}))
    batch = built.values
    own, others = ([interleaved(IDS.index(i)) for i in x] for x in (built.ids, batch["other_id"]))
    rows = [[*other, 1, *codes] for other, codes in zip(others, own, strict=True)]
    labels = [[-100] * (len(other) + 1) + codes for other, codes in zip(others, own, strict=True)]
    assert batch["input_ids"].tolist() == padded(rows, 0)
    assert batch["labels"].tolist() == padded(labels, -100)
    assert batch["attention_mask"].sum(axis=1).tolist() == list(map(len, rows))
    assert batch["other_labels"].tolist() == padded([[-100, *other] for other in others], -100)


def test_sequences_are_packed(make, corpus):
    fields = {"codes": HIDDEN} | sequence(1, 2, CODES | {"labels": True})
    settings = {"pack_length": 50, "budget_field": "input_ids"}
    (batch,) = epoch(make(corpus, fields | {"labels": {"kind": "labels"}}, **settings))
    rows = [[-100, -100, *interleaved(IDS.index(id))] for id in batch.ids]
    assert batch.values["labels"].tolist() == [[id for row in rows for id in row]]


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ((None, None, None), [1, 2, 3]),
        ((None, True, None), [-1, 2, -1]),
        ((False, None, None), [-1, 2, 3]),
        ((False, True, None), [-1, 2, -1]),
    ],
)
def test_which_parts_count(make, corpus, marks, expected):
    parts = [{"ids": [n + 1], "labels": mark} for n, mark in enumerate(marks)]
    stream = make(corpus, sequence(*parts) | {"labels": {"kind": "labels", "pad_value": -1}})
    assert fetch(stream, "c0")["labels"].tolist() == [expected]


def test_labels_of_an_array_keep_its_axes(make, corpus):
    fields = {"input_ids": {"kind": "array", "array": "codes", "time_first": True}} | ALIGNED
    batch = fetch(make(corpus, fields), "c0", "c1")
    assert batch["labels"][0].tolist() == codes_of(0).T.tolist()
    assert batch["labels"][1].tolist() == [*codes_of(1).T.tolist(), *[[-100] * 3] * 2]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]


def test_ignored_ids_count_as_padding(make, corpus):
    fields = {name: field | {"ignore": [7, 30]} for name, field in ALIGNED.items()}
    batch = fetch(make(corpus, fields | {"input_ids": {"kind": "array", "array": "row"}}), "c3")
    assert batch["labels"].tolist() == [[10, 11, 12, -100, 20, 8, -100, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0, 1, 1, 0, 0]]


def test_until_splits_a_field(make, corpus):
    row = {"field": "row"}
    parts = row | {"until": 7}, 1, row | {"until": 8, "labels": True}, 2, row | {"until": 7}, 3, row
    batch = fetch(make(corpus, {"row": HIDDEN} | sequence(*parts) | ALIGNED), *IDS)
    for clip in range(4):
        before, middle = [*range(10, 10 + clip), 1], [7, *range(20, 24 - clip)]
        assert batch["input_ids"][clip].tolist() == [*before, *middle, 2, 8, 3, 7, 30]
        assert batch["labels"][clip].tolist() == [-100] * len(before) + middle + [-100] * 5


def test_an_id_in_the_next_row_does_not_split_this_one(make, corpus):
    fields = {"row": HIDDEN} | sequence({"field": "row", "until": 11}, {"field": "row"})
    with pytest.raises(DataError, match=r"'c1'.*lacks the id 11"):
        fetch(make(corpus, fields), "c2", "c1", "c3")


def test_a_clip_without_a_part_or_over_the_limit_is_left_out(make, corpus):
    fields = {"rare": HIDDEN, "codes": HIDDEN} | ALIGNED
    stream = make(corpus, fields | sequence(1, 2, {"field": "rare"}, CODES))
    assert ids(stream) == ["c1", "c3"]
    assert stream.builder.full_lengths("labels", stream.table).tolist() == [-1, 6, -1, 18]
    assert ids(make(corpus, {"codes": HIDDEN} | sequence(1, CODES, max_length=10))) == ["c0", "c1"]


def function(name, **settings):
    field = {"kind": "function", "function": f"mine:{name}", "inputs": ["raw"], "hidden": True}
    return {"raw": HIDDEN | {"array": "codes"}, "codes": field | settings}


FUNCTIONS = """
def same(clip, generator): return clip["raw"]
def floats(clip, generator): return clip["raw"] / 2
def cube(clip, generator): return clip["raw"][None]
def transposed(clip, generator): return clip["raw"].T
"""


def test_a_part_may_come_from_a_function(make, corpus):
    batch = fetch(make(corpus, function("same") | sequence(1, CODES) | ALIGNED, FUNCTIONS), *IDS)
    rows = [[1, *interleaved(clip)] for clip in range(4)]
    assert batch["labels"].tolist() == padded(rows, -100)
    assert batch["attention_mask"].sum(axis=1).tolist() == list(map(len, rows))


def test_a_stored_function_gives_exact_lengths_for_a_budget(tmp_path):
    project = Project(tmp_path, 6)
    project.define("def codec(clip, generator): return np.ones((3, len(clip.text)), np.int16)")
    fields = {"codes": project.function("codec", hidden=True), "text": {"kind": "column"}}
    fields |= sequence(1, CODES, max_length=1000) | ALIGNED
    settings = {"recipe": "tts", "batch_tokens": 1000, "budget_field": "input_ids"}
    project.configure(train=settings | {"fields": fields})
    with pytest.raises(FeederError, match="feeder prepare"):
        epoch(project.stream())
    assert project.prepare() == {"codes": (6, 0, 0)}
    stream = project.stream()
    assert stream.builder.features["labels"].has_known_length
    (batch,) = epoch(stream)
    rows = [[1, *[1001, 1201, 1401] * len(text)] for text in batch.values["text"]]
    assert batch.values["labels"].tolist() == padded(rows, -100)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("floats", "part 1 needs ids, and `codes` holds float32"),
        ("cube", r"`codes` has the shape \[1, 3, T\]"),
        ("transposed", "Put time on the last axis"),
    ],
)
def test_a_function_must_give_codes(make, corpus, name, message):
    with pytest.raises(FeederError, match=message):
        fetch(make(corpus, function(name) | sequence(CODES), FUNCTIONS), *IDS)


def test_a_code_outside_its_codebook_names_the_clip(make, corpus):
    size = int(codes_of(1).max())
    assert codes_of(2).max() < size
    stream = make(corpus, {"codes": HIDDEN} | sequence(CODES | {"codebook_size": size}))
    with pytest.raises(DataError, match=rf"'c1'.*`codebook_size = {size}` allows 0 to {size - 1}"):
        fetch(stream, "c2", "c1")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (sequence(), "`parts"),
        (sequence(1, -2), "part 2: `ids"),
        (sequence({"feild": "row"}), "part 1: unknown setting `feild`. Did you mean `field`"),
        (sequence({"labels": True}), "either `ids` or `field`"),
        (sequence({"ids": [1], "offset": 2}), "are for a `field`"),
        (sequence({"field": "rows"}), "Did you mean `row`"),
        (sequence({"field": "input_ids"}), "made from itself"),
        (sequence({"field": "mel"}), "`mel` holds float32"),
        (sequence({"field": "codes"}), r"\[3, T\].*Set `codebook_size`"),
        (sequence("<go>"), "only a stream with a `tokens` field"),
        (sequence({"field": "row", "until": 7}), "no later part takes the rest"),
        (sequence({"field": "row", "until": 7}, {"field": "row", "offset": 1}), "Remove `offset`"),
        (sequence(40_000, dtype="int16"), "cannot hold the id 40000"),
        (sequence(CODES | {"offset": 32_500}, dtype="int16"), "cannot hold the id 33099"),
        (function("same") | sequence(CODES, max_length=5), "not known beforehand"),
        ({"labels": {"kind": "labels", "of": "mel"}}, "`mel` holds float32"),
        ({"labels": {"kind": "labels", "of": "row", "dtype": "uint8"}}, "fits uint8"),
        ({"labels": {"kind": "labels", "of": "row", "pad_multiple": 8}}, "unknown setting"),
        ({"mask": {"kind": "mask", "of": "mel", "ignore": [0]}}, "`ignore` needs ids"),
        ({"mask": {"kind": "mask", "of": "codes", "ignore": [0]}}, "one id at each position"),
        ({"mask": {"kind": "mask"}}, "`of` names `input_ids`, which is not a field that"),
    ],
)
def test_mistakes(make, corpus, fields, message):
    arrays = {"row": HIDDEN, "codes": HIDDEN, "mel": HIDDEN}
    with pytest.raises(SettingsError, match=message):
        fetch(make(corpus, arrays | fields, FUNCTIONS), "c0")


MEL = {"kind": "mel", "preset": "vocos"}
WAV = {"kind": "waveform", "sample_rate": 24_000}


@pytest.mark.parametrize(
    ("field", "settings"),
    [
        (WAV, {}),
        (WAV | {"channel_axis": True, "length_multiple": 300}, {}),
        (WAV, {"transforms": [{"kind": "speed"}, {"kind": "trim", "top_db": 3}]}),
        (MEL | {"time_first": True, "pad_multiple": 32}, {"sort_rows_by": "x"}),
        (WAV, {"crop_samples": 2048}),
        (MEL, {"crop_samples": 2048}),
        (MEL, {"crop_frames": 70}),
        (MEL | {"crop": "frames"}, {"crop_frames": 70}),
        (MEL | {"array": "absent"}, {"crop_frames": 8}),
        (MEL, {"crop_frames": 500, "short_clips": "reflect"}),
        (MEL | {"from": "prompt"}, {"related": {"prompt": {"same": "speaker"}}}),
        ({"kind": "tokens", "blanks": True, "pad_extra": 2}, {}),
    ],
)
def test_a_mask_is_one_up_to_the_lengths_of_its_field(make, recordings, field, settings):
    fields = {"mask": {"kind": "mask", "of": "x", "dtype": "bool"}, "x": field}
    for built in epoch(make(recordings, fields, **settings)):
        batch = built.values
        width = batch["x"].shape[-2 if field.get("time_first") else -1]
        assert batch["mask"].dtype == bool
        assert np.array_equal(batch["mask"], np.arange(width) < batch["x_lengths"][:, None])


def test_a_mask_is_zero_where_a_short_clip_was_lengthened(make, recordings):
    fields = {"wav": WAV, "mel": MEL, "whole": WAV | {"crop": "none"}}
    fields |= {f"{name}_mask": {"kind": "mask", "of": name} for name in fields}
    (built,) = epoch(make(recordings, fields, crop_frames=500, short_clips="pad"))
    batch, samples = built.values, built.values["whole_lengths"][:, None]
    assert np.array_equal(batch["wav_mask"], np.arange(500 * 256) < samples)
    assert np.array_equal(batch["mel_mask"], 256 * np.arange(501) < samples)
    assert batch["whole_mask"].shape == batch["whole"].shape


def test_labels_and_masks_follow_the_crop_of_an_array(make, corpus):
    fields = {"input_ids": {"kind": "array", "array": "codes", "sample_rate": 16_000}} | ALIGNED
    fields["input_ids"] |= {"hop_length": 200}
    (built,) = epoch(make(corpus, fields, crop_frames=2, short_clips="pad"))
    batch = built.values
    assert sorted(batch["attention_mask"].tolist()) == [[1, 0], [1, 1], [1, 1], [1, 1]]
    expected = np.where(batch["attention_mask"][:, None], batch["input_ids"].astype(int), -100)
    assert np.array_equal(batch["labels"], expected)

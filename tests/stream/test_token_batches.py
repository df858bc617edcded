"""Token budgets, packing and left padding, on streams without a daemon."""

import numpy as np
import pytest

from feeder import SettingsError
from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._wire.address import EpochLayout
from tests.support.corpora import make_corpus
from tests.support.streams import epoch, fetch, ids, left_out_clips
from tests.support.tokens import log_normal_lengths, make_tokens

IDS = {"input_ids": {"kind": "array"}}
WITH_LABELS = IDS | {"labels": {"kind": "array", "array": "input_ids"}}
BUDGET = {"batch_size": None, "budget_field": "input_ids"}
PACKED = {"pack_length": 64, "budget_field": "input_ids"}
# Its length runs against that of its input.
MIRROR = "def mirror(clip, generator):\n    return np.arange(70 - len(clip['input_ids']))"
MIRRORED = {"kind": "function", "function": "mine:mirror", "inputs": ["input_ids"]}


@pytest.fixture
def rows(tmp_path):
    return make_tokens(tmp_path / "tokens", log_normal_lengths(120, 16, longest=64))


@pytest.fixture
def corpus(tmp_path, rows):
    return tmp_path / "tokens"


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("speech"), 16)


def test_a_token_budget_pads_under_3_percent(tmp_path, make):
    lengths = log_normal_lengths(20_000)
    make_tokens(tmp_path / "many", lengths)
    batches = epoch(make(tmp_path / "many", IDS, batch_tokens=16_384, **BUDGET))
    sizes = [batch.values["input_ids"].size for batch in batches]
    assert max(sizes) <= 16_384
    assert 1 - lengths.sum() / sum(sizes) < 0.03
    assert len({id for batch in batches for id in batch.ids}) == len(lengths)


def test_a_budget_may_be_a_sum_of_lengths(make, corpus, rows):
    batches = epoch(make(corpus, IDS, batch_tokens=200, count_padding=False, **BUDGET))
    assert max(batch.values["input_ids_lengths"].sum() for batch in batches) <= 200
    assert max(batch.values["input_ids"].size for batch in batches) > 200
    assert sorted(id for batch in batches for id in batch.ids) == sorted(rows)


def test_a_budget_counts_the_padded_width(make, corpus):
    fields = {"input_ids": {"kind": "array", "pad_multiple": 32}}
    batches = epoch(make(corpus, fields, batch_tokens=128, **BUDGET))
    assert max(batch.values["input_ids"].size for batch in batches) == 128


def test_a_budget_counts_frames_after_a_crop(make, speech):
    settings = {"batch_size": None, "batch_tokens": 60, "budget_field": "mel", "crop_frames": 12}
    batches = epoch(make(speech, {"mel": {"kind": "mel"}}, **settings))
    assert max(batch.values["mel"].shape for batch in batches) == (5, 80, 12)


@pytest.mark.parametrize("sorts", [False, True])
def test_rows_hold_their_examples(make, corpus, rows, sorts):
    fields = {
        "input_ids": {"kind": "array", "pad_value": -1},
        "left": {"kind": "array", "array": "input_ids", "pad_side": "left", "pad_multiple": 8},
    }
    for batch in epoch(make(corpus, fields, sampler="random", sort_rows_by="left" * sorts or None)):
        for id, right, left in zip(batch.ids, *map(batch.values.get, fields), strict=True):
            own = rows[id].tolist()
            assert right.tolist() == own + [-1] * (len(right) - len(own))
            assert left.tolist() == [0] * (len(left) - len(own)) + own


def test_audio_and_text_can_be_padded_on_the_left(make, speech):
    plain = {"mel": {"kind": "mel", "time_first": True, "pad_value": -9}, "t": {"kind": "tokens"}}
    left = {f"left_{name}": field | {"pad_side": "left"} for name, field in plain.items()}
    for batch in epoch(make(speech, plain | left, sampler="random")):
        for name in plain:
            lengths = batch.values[f"{name}_lengths"]
            expected = [np.roll(r, -n, 0) for r, n in zip(batch.values[name], lengths, strict=True)]
            np.testing.assert_array_equal(batch.values[f"left_{name}"], expected)


def check_packed(batch, rows, width=64):
    """Compare a batch with one that is made slowly from its ids."""
    values, seq_idx = batch.values, batch.values["seq_idx"]
    tokens, positions = np.zeros((2, *seq_idx.shape), np.int64)
    labels = np.full(seq_idx.shape, -100)
    edges = {seq_idx.size}
    for number, id in enumerate(batch.ids):
        at = np.flatnonzero(seq_idx == number)
        assert at[-1] - at[0] + 1 == len(rows[id]) == values["input_ids_lengths"][number]
        assert at[0] // width == at[-1] // width
        tokens.flat[at], positions.flat[at] = rows[id], range(len(at))
        labels.flat[at[1:]] = rows[id][1:]
        edges |= {at[0], at[-1] + 1}
    for name, expected in (("input_ids", tokens), ("labels", labels), ("position_ids", positions)):
        np.testing.assert_array_equal(values[name], expected, strict=True)
    for name in "qk":
        assert values[f"cu_seq_lens_{name}"].dtype == np.int32
        assert values[f"cu_seq_lens_{name}"].tolist() == sorted(edges)
        assert batch.numbers[f"max_length_{name}"] == np.diff(sorted(edges)).max()


def test_packed_batches_hold_each_example_once(make, corpus, rows):
    batches = epoch(make(corpus, WITH_LABELS, **PACKED))
    for batch in batches:
        check_packed(batch, rows)
    assert sorted(id for batch in batches for id in batch.ids) == sorted(rows)
    assert max(batch.values["input_ids"].shape for batch in batches) == (4, 64)


@pytest.mark.parametrize(
    ("name", "field", "ignored"),
    [
        ("targets", {"kind": "labels", "pad_value": -1}, -1),
        ("labels", {"kind": "labels", "pad_value": 0}, 0),
        ("labels", {"kind": "array", "array": "input_ids", "pad_value": -1}, -1),
        ("targets", {"kind": "array", "array": "input_ids", "pad_value": -100}, -100),
    ],
)
def test_packed_labels_begin_with_their_own_ignored_value(make, corpus, name, field, ignored):
    for batch in epoch(make(corpus, IDS | {name: field}, **PACKED)):
        expected = np.where(batch.values["position_ids"], batch.values["input_ids"], ignored)
        np.testing.assert_array_equal(batch.values[name], expected)


def test_floats_that_are_padded_with_minus_100_are_no_labels(make, speech):
    fields = {"mel": {"kind": "mel", "time_first": True, "pad_value": -100}}
    for batch in epoch(make(speech, fields, pack_length=200, budget_field="mel")):
        is_padding = (batch.values["mel"] == -100).all(-1)
        np.testing.assert_array_equal(is_padding, batch.values["seq_idx"] < 0)


def test_audio_that_is_slowed_down_is_refused_before_it_overflows_a_row(make, speech):
    fields, packed = {"mel": {"kind": "mel"}}, {"pack_length": 200, "budget_field": "mel"}
    with pytest.raises(SettingsError, match="`speed` transform makes `mel` longer"):
        make(speech, fields, transforms=[{"kind": "speed"}], **packed)
    faster = make(speech, fields, transforms=[{"kind": "speed", "factor": [1.1, 1.2]}], **packed)
    assert sum(len(batch.ids) for batch in epoch(faster)) == 16


@pytest.mark.parametrize(
    ("field", "settings"),
    [
        ({"kind": "array"}, {}),
        ({"kind": "array"}, PACKED),
        ({"kind": "array", "padded": False}, {}),
        ({"kind": "array", "length_multiple": 2}, {}),
        ({"kind": "array", "sample_rate": 8000}, {"crop_frames": 4, "short_clips": "pad"}),
        ({"kind": "sequence", "parts": [{"field": "input_ids", "offset": 1}]}, {}),
    ],
)
def test_ids_never_wrap_around_in_a_narrow_dtype(make, tmp_path, field, settings):
    make_tokens(tmp_path / "wide", [2], input_ids=[[7, 32_767]], out=[[7, 32_768]])

    def build(dtype):
        fields = IDS | {"out": field | {"dtype": dtype}}
        return epoch(make(tmp_path / "wide", fields, **settings))[0].values["out"]

    assert build("int32")[0, 1] == 32_768
    with pytest.raises(SettingsError, match="`out` has the value 32768, which int16 cannot hold"):
        build("int16")


def test_seconds_of_a_corpus_without_timing_are_explained(make, tmp_path, speech):
    make_tokens(tmp_path / "few", [5, 30, 30], other=[[1], [], [1]])
    fields = IDS | {"other": {"kind": "array"}}
    assert not make(tmp_path / "few", fields).filter_result.warnings
    assert not make(speech, {"mel": {"kind": "mel"}}, min_seconds=0.1).filter_result.warnings
    stream = make(tmp_path / "few", fields, min_seconds=0.1)
    (warning,) = stream.filter_result.warnings
    assert "how long its clips last, so for `min_seconds`, 100 frames" in warning
    short, empty = (clip.cause for clip in left_out_clips(stream))
    assert short.startswith("shorter than min_seconds: 0.05 s, if 100 frames")
    assert empty == "too short for one frame of `other`: a length of 0"


def test_a_token_budget_gives_whole_packed_rows(make, corpus):
    stream = make(corpus, IDS, batch_size=None, batch_tokens=200, **PACKED)
    assert max(batch.values["input_ids"].shape for batch in epoch(stream)) == (3, 64)
    address = stream.epoch()
    with pytest.raises(SettingsError, match="less than one packed row"):
        stream.plan(type(address)(address.stream_version, 0, 0, EpochLayout(1, budget=63)))


def test_fetch_packs_in_the_given_order(make, corpus, rows):
    stream = make(corpus, WITH_LABELS, **PACKED)
    batch = stream.fetch(list(rows)[:20]).build(Stopwatch())
    assert batch.ids == list(rows)[:20]
    check_packed(batch, rows)


def test_an_example_that_is_too_long_is_reported_and_not_cut(make, corpus, rows):
    stream = make(corpus, IDS, pack_length=30, budget_field="input_ids")
    too_long = {id: len(tokens) for id, tokens in rows.items() if len(tokens) > 30}
    assert set(ids(stream)) == rows.keys() - too_long.keys() != rows.keys()
    causes = [f"longer than pack_length: {length} in `input_ids`" for length in too_long.values()]
    assert [clip.cause for clip in left_out_clips(stream)] == causes


def test_frames_are_packed_and_other_fields_stay_with_their_examples(make, speech):
    fields = {
        "mel": {"kind": "mel", "time_first": True},
        "text": {"kind": "tokens", "ragged": True},
        "speaker": {"kind": "speaker"},
    }
    plain = make(speech, fields)
    for batch in epoch(make(speech, fields, pack_length=200, budget_field="mel", batch_size=2)):
        assert batch.values["mel"].shape[1:] == (200, 80)
        for number, id in enumerate(batch.ids):
            alone = fetch(plain, id)
            frames = batch.values["mel"][batch.values["seq_idx"] == number]
            np.testing.assert_allclose(frames, alone["mel"][0], atol=1e-5)
            assert batch.values["text"][number].tolist() == alone["text"][0].tolist()
            assert batch.values["speaker"][number] == alone["speaker"][0]


@pytest.mark.parametrize("marks", [{}, {"start": "^", "end": "$"}, {"end": "$", "blanks": True}])
def test_text_is_packed_with_its_marks(make, speech, marks):
    fields = {"text": {"kind": "tokens"} | marks}
    plain = make(speech, fields)
    for batch in epoch(make(speech, fields, pack_length=40, budget_field="text")):
        expected = np.concatenate([fetch(plain, id)["text"][0] for id in batch.ids])
        np.testing.assert_array_equal(batch.values["text"][batch.values["seq_idx"] >= 0], expected)


@pytest.mark.parametrize("shortest", [False, True])
def test_an_unreadable_clip_in_a_packed_row_is_replaced(make, tmp_path, shortest):
    speech = make_corpus(tmp_path / "own", 12)
    stream = make(speech, {"mel": {"kind": "mel"}}, pack_length=120, budget_field="mel")
    lost = ids(stream)[np.argsort(stream.lengths)[0 if shortest else -1]]
    (speech.parent / lost).write_bytes(b"damaged")
    batches = epoch(stream)
    assert sum(batch.repeated.sum() for batch in batches) == 1
    for batch in batches:
        assert lost not in batch.ids
        counts = np.bincount(batch.values["seq_idx"][batch.values["seq_idx"] >= 0])
        assert counts.tolist() == batch.values["mel_lengths"].tolist()


def test_buckets_go_by_the_length_of_a_functions_output(make, corpus, rows):
    settings = {"buckets": [20, 50, 60], "bucket_by": "out"}
    stream = make(corpus, IDS | {"out": MIRRORED}, MIRROR, **settings)
    assert set(ids(stream)) == {id for id, each in rows.items() if 20 < 70 - len(each) <= 60}
    for batch in epoch(stream):
        assert len(set(batch.values["out_lengths"] > 50)) == 1


def test_a_functions_output_can_be_packed(make, corpus, rows):
    fields = {"input_ids": {"kind": "array", "hidden": True}, "out": MIRRORED}
    batches = epoch(make(corpus, fields, MIRROR, pack_length=128, budget_field="out"))
    for batch in batches:
        np.testing.assert_array_equal(batch.values["out"], batch.values["position_ids"])
        assert batch.values["out_lengths"].tolist() == [70 - len(rows[id]) for id in batch.ids]
    assert sorted(id for batch in batches for id in batch.ids) == sorted(rows)


def test_a_packed_length_must_not_be_random(make, corpus):
    code = "def mirror(clip, generator):\n    return np.arange(generator.integers(1, 60))"
    fields = {"input_ids": {"kind": "array", "hidden": True}, "out": MIRRORED}
    with pytest.raises(SettingsError, match="must not be random"):
        epoch(make(corpus, fields, code, pack_length=64, budget_field="out"))


def test_packed_fields_must_be_equally_long(make, corpus, speech):
    with pytest.raises(SettingsError, match=r"`out` has \d+ positions .* `ragged = true`"):
        epoch(make(corpus, IDS | {"out": MIRRORED}, MIRROR, **PACKED))
    fields = {"mel": {"kind": "mel"}, "text": {"kind": "tokens"}}
    with pytest.raises(DataError, match=r"`text` is not as long as `mel`.*`ragged = true`"):
        make(speech, fields, pack_length=200, budget_field="mel")


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        (IDS, {"batch_size": None, "batch_tokens": 9}, "needs the name of the field"),
        (IDS, {"batch_tokens": 9, "budget_field": "input_ids"}, "are both set"),
        (IDS, BUDGET | {"batch_seconds": 9}, "Give `batch_tokens` in place"),
        (IDS, {"budget_field": "input_id"}, "Did you mean `input_ids`"),
        (IDS, {"pack_length": 9}, "needs the name of the field"),
        (IDS, PACKED | {"sampler": "sorted"}, "remove `sampler`"),
        (IDS, PACKED | {"sort_rows_by": "input_ids"}, "Remove `sort_rows_by`"),
        (IDS | {"position_ids": IDS["input_ids"]}, PACKED, "`pack_length` already adds"),
        (IDS | {"attention_mask": IDS["input_ids"]}, PACKED, "attend to each other"),
        ({"input_ids": {"kind": "array", "pad_side": "left"}}, PACKED, "cannot have `pad_side`"),
    ],
)
def test_mistakes_are_explained(make, corpus, fields, settings, message):
    with pytest.raises(SettingsError, match=message):
        make(corpus, fields, **settings)

"""Padding, axes, types and the order of rows and fields."""

import numpy as np
import pytest

from feeder import SettingsError
from feeder._core.stopwatch import Stopwatch
from tests.support.arrays import make_arrays, stored_mel
from tests.support.streams import epoch, fetch, ids, left_out_clips

MEL = {"kind": "array"}


@pytest.mark.parametrize(
    ("settings", "width"),
    [
        ({}, 52),
        ({"pad_multiple": 8}, 56),
        ({"pad_extra": 1, "pad_multiple": 2}, 54),
        ({"width_of": "wav", "width_scale": 0.01}, 104),
    ],
)
def test_the_width_is_the_longest_plus_extra_rounded_and_scaled(make, arrays, settings, width):
    wav = {"kind": "waveform", "sample_rate": 16_000, "hidden": True}
    stream = make(arrays, {"mel": MEL | settings | {"pad_value": -4}, "wav": wav})
    batch = fetch(stream, "c0", "c2")
    assert list(batch) == ["mel", "mel_lengths"]
    assert batch["mel"].shape == (2, 3, width)
    np.testing.assert_array_equal(batch["mel"][0, :, :30], stored_mel(arrays, "c0"))
    assert (batch["mel"][0, :, 30:] == -4).all()


def test_a_narrower_width_cuts_rows_and_context_is_padding(make, arrays):
    mel = MEL | {"width_of": "pitch", "width_scale": 0.5, "context": 2, "pad_value": -4}
    batch = fetch(make(arrays, {"mel": mel, "pitch": MEL}), "c2", "c3")
    assert batch["mel_lengths"].tolist() == [26, 9]
    assert batch["mel"][0, 0].tolist() == [-4, -4, *range(2000, 2026), -4, -4]


def test_length_multiple_cuts_each_end(make, arrays):
    batch = fetch(make(arrays, {"mel": MEL | {"length_multiple": 2}}), "c1", "c3")
    assert batch["mel_lengths"].tolist() == [40, 8]
    assert batch["mel"][1, 0, 7:9].tolist() == [3007, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "float64"])
@pytest.mark.parametrize("kind", ["array", "mel"])
def test_axes_and_types_hold_the_same_values(make, arrays, dtype, kind):
    shaped = {"dtype": dtype, "time_first": True, "channel_axis": True, "lengths_dtype": "int32"}
    source = {"kind": kind, "array": "mel"} if kind == "array" else {"kind": kind}
    stream = make(arrays, {"plain": source, "shaped": source | shaped})
    batch = fetch(stream, "c0", "c1")
    expected = batch["plain"].transpose(0, 2, 1)[:, None].astype(batch["shaped"].dtype)
    assert (batch["shaped"].dtype.name, batch["shaped_lengths"].dtype.name) == (dtype, "int32")
    assert batch["shaped"].tobytes() == expected.tobytes()
    bands = batch["plain"].shape[1]
    assert stream.info()["fields"]["shaped"]["shape"] == [None, 1, None, bands]


def test_ragged_and_unpadded_fields(make, arrays):
    fields = {"mel": MEL | {"ragged": True, "time_first": True}}
    batch = fetch(make(arrays, fields | {"embedding": MEL | {"padded": False}}), "c3", "c1")
    for row, id in zip(batch["mel"], ["c3", "c1"], strict=True):
        np.testing.assert_array_equal(row, stored_mel(arrays, id).T)
    assert batch["embedding"].tolist() == [[3, 3], [1, 1]]
    assert "embedding_lengths" not in batch


def test_sorted_rows_take_their_ids_and_values_along(make, arrays):
    fields = {
        "mel": MEL,
        "embedding": MEL | {"padded": False},
        "text": {"kind": "column"},
        "position": {"kind": "position"},
    }
    stream = make(arrays, fields, sort_rows_by="mel", order=[True, "mel_lengths", "", "mel"])
    batch = stream.fetch(["c0", "c3", "c2", "c0"]).build(Stopwatch())
    assert batch.ids == ["c2", "c0", "c0", "c3"]
    assert batch.values["position"].tolist() == [2, 0, 3, 1]
    assert batch.values["mel"][:, 0, 0].tolist() == [2000, 0, 0, 3000]
    assert batch.values["mel_lengths"].tolist() == [52, 30, 30, 9]
    assert batch.values["embedding"][:, 0].tolist() == [2, 0, 0, 3]
    assert [len(text) for text in batch.values["text"]] == [6, 2, 2, 8]
    assert batch.order == (True, "mel_lengths", "", "mel")


def test_marks_join_a_derived_table_and_can_pad(make, arrays):
    marks = {"kind": "tokens", "start": "<S>", "end": "<E>", "pad_value": "<E>"}
    stream = make(arrays, {"tokens": marks, "spread": marks | {"blanks": True}})
    batch, symbols = fetch(stream, "c0", "c1"), stream.info()["symbols"]
    assert [symbols[id] for id in batch["tokens"][0]] == ["<S>", "a", "b", "<E>", "<E>", "<E>"]
    assert batch["tokens_lengths"].tolist() == [4, 6]
    assert batch["spread"][1, 1::2].tolist() == batch["tokens"][1].tolist()
    assert not batch["spread"][1, ::2].any()


def test_length_limits_and_unknown_ids_leave_clips_out(make, arrays):
    language = {"kind": "column", "ids": {"eng": 1709}, "channel_axis": True}
    mel = MEL | {"min_length": 30, "max_length": 51}
    stream = make(arrays, {"mel": mel, "language": language})
    assert ids(stream) == ["c0"]
    assert fetch(stream, "c0")["language"].tolist() == [[1709]]
    assert sorted(entry.cause for entry in left_out_clips(stream)) == [
        "over the max_length of `mel`: 52",
        "under the min_length of `mel`: 9",
        "with a `language` that is not in `ids`: 'deu'",
    ]


def test_noise_is_standard_normal_over_the_width_and_new_in_each_epoch(make, arrays):
    noise = {"kind": "noise", "width_of": "mel", "width_scale": 200}
    stream = make(arrays, {"mel": MEL, "noise": noise})
    first, again, second = (epoch(stream, n)[0].values["noise"] for n in (0, 0, 1))
    assert first.shape == (4, 52 * 200)
    assert np.abs(first.mean(axis=1)).max() < 0.05
    assert np.abs(first.std(axis=1) - 1).max() < 0.05
    assert first.tobytes() == again.tobytes()
    assert len({*first[:, 0], *second[:, 0]}) == 8


def test_an_array_is_used_where_a_corpus_has_it_and_computed_elsewhere(make, corpus, tmp_path):
    arrays = make_arrays(tmp_path / "made", bands=80)
    computed = {"kind": "mel", "preset": "tacotron"}
    stream = make({"a": arrays, "b": corpus}, {"mel": computed | {"array": "mel"}, "own": computed})
    batch = fetch(stream, "c2", "wavs/000.wav")
    np.testing.assert_array_equal(batch["mel"][0, :, :52], stored_mel(arrays, "c2"))
    length = batch["own_lengths"][1]
    np.testing.assert_array_equal(batch["mel"][1, :, :length], batch["own"][1, :, :length])

    only_arrays = make({"a": arrays, "b": corpus}, {"mel": MEL})
    assert ids(only_arrays) == ["c0", "c1", "c2", "c3"]
    assert next(left_out_clips(only_arrays)).cause == "without the array `mel`: wavs/000.wav"


def test_length_of_repeats_the_last_frame_or_cuts(make, arrays):
    spec = {"kind": "spectrogram", "preset": "tacotron", "hidden": True}
    batch = fetch(make(arrays, {"spec": spec, "mel": MEL | {"length_of": "spec"}}), "c3")
    assert batch["mel"][0, 0].tolist() == [*range(3000, 3009), 3008]
    short = spec | {"framing": "same", "drop_last_frame": True}
    batch = fetch(make(arrays, {"spec": short, "mel": MEL | {"length_of": "spec"}}), "c3")
    assert batch["mel"][0, 0].tolist() == [*range(3000, 3008)]


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"mell": MEL}, {}, "hold no array `mell`. Did you mean `mel`"),
        ({"mel": MEL | {"hop_length": 256}}, {}, "hop_length = 200, and the field has hop_length"),
        ({"mel": {"kind": "mel", "array": "mel"}}, {}, "made with sample_rate = 16000, hop_"),
        ({"mel": {"kind": "mel", "array": "mel", "preset": "tacotron"}}, {}, r"\[3\].*\[80\]"),
        ({"mel": MEL | {"width_of": "mell"}}, {}, "`width_of` names `mell`.*Did you mean `mel`"),
        ({"mel": MEL}, {"order": ["mel_length"]}, "Did you mean `mel_lengths`"),
        ({"mel": MEL}, {"sort_rows_by": "text"}, "`sort_rows_by` names `text`"),
        ({"mel": MEL | {"dtype": "int8", "pad_value": 200}}, {}, "whole number that fits int8"),
        ({"noise": {"kind": "noise"}}, {}, "noise needs `width_of`"),
        ({"a": {"kind": "windows", "of": "a"}}, {}, r"made from itself \(a -> a\)"),
        ({"mel": MEL}, {"requires": ["symbols"]}, "needs `symbols`"),
    ],
)
def test_what_cannot_work_is_refused(make, arrays, fields, settings, message):
    with pytest.raises(SettingsError, match=message):
        make(arrays, fields, **settings)

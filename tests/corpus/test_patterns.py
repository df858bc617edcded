"""Pattern folders of every variant."""

import json
import pickle
import random

import numpy as np
import pytest

from feeder._core.errors import DataError
from feeder._corpus.formats.trainers import hangul
from feeder._corpus.parsing.symbol_tables import read_token_yaml
from tests.support import prepared
from tests.support.corpora import make_corpus
from tests.support.damage import damage_bytes, damage_value
from tests.support.prepared import PATTERN_VARIANTS, make_patterns, write_pickle

ARRAYS = {"Token": "tokens"} | {k: k.lower() for k in ("Mel", "Spectrogram", "Pitch", "Silence")}


def assert_holds(index, stored, time_last=False):
    assert (index.format, list(index.ids), index.skipped) == ("patterns", list(stored), ())
    for row, pattern in enumerate(stored.values()):
        for key in ARRAYS.keys() & pattern.keys():
            values, expected = index.arrays[ARRAYS[key]].read(row), pattern[key]
            np.testing.assert_array_equal(values, expected if time_last else expected.T)
            assert values.dtype == expected.dtype
        audio = pattern.get("Audio", pattern.get("Signal"))
        assert index.has_audio == (audio is not None)
        if audio is not None:
            np.testing.assert_array_equal(index.read(row), audio)
        if "Note" not in pattern:
            assert index.texts[row] == pattern.get("Text", "")
        labels = {name: column[row] for name, column in index.extras.items()}
        expected = {"dataset": pattern.get("Dataset"), "speaker_id": pattern.get("Speaker_ID")}
        speaker = pattern.get("Speaker", pattern.get("Singer", ""))
        if (singer := pattern.get("Singer_ID")) is not None:
            expected |= {"speaker_id": singer, "mel_speaker_id": singer}
            speaker = f"S{singer}"
        assert labels == {name: str(each) for name, each in expected.items() if each is not None}
        assert index.speakers.name_of(row) == speaker


def change(file, **values):
    write_pickle(file, pickle.loads(file.read_bytes()) | values)


def causes(index):
    return [each.cause for each in index.skipped]


@pytest.mark.parametrize("variant", PATTERN_VARIANTS)
def test_each_variant_is_detected_from_its_keys(tmp_path, index_of, variant):
    stored = make_patterns(tmp_path, variant, 4)
    index = index_of(tmp_path)
    assert_holds(index, stored, time_last=variant == "speaker-2024")
    frames = index.arrays["spectrogram" if variant == "singing" else "mel"]
    assert (frames.sample_rate, frames.hop_length) == PATTERN_VARIANTS[variant]
    assert set(index.sample_rates) == {frames.sample_rate}
    if not index.has_audio:
        np.testing.assert_array_equal(index.frames, frames.lengths * frames.hop_length)
    tables = {
        "tacotron": prepared.TACOTRON_SYMBOLS,
        "multispeaker": prepared.MULTISPEAKER_SYMBOLS,
        "singing": hangul.SYMBOLS,
    }
    assert list(index.symbols or ()) == list(tables.get(variant, ()))


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("tacotron-linear", {"n_fft": 2048, "win_length": 1102}),
        ("speaker-2021", {"n_fft": 1024, "win_length": 1024}),
        (
            "singing-mel",
            {"n_fft": 2048, "win_length": 960, "fmin": 0, "fmax": 22050}
            | {"min_value": -4, "max_value": 4},
        ),
    ],
)
def test_mel_settings_are_stated_in_samples(tmp_path, index_of, variant, settings):
    make_patterns(tmp_path, variant, 1)
    rate, hop = PATTERN_VARIANTS[variant]
    common = {"sample_rate": rate, "hop_length": hop, "n_mels": 80}
    assert index_of(tmp_path).arrays["mel"].made_with == common | settings


def test_the_hop_of_conversion_follows_from_its_lengths(tmp_path, index_of, monkeypatch):
    monkeypatch.setitem(PATTERN_VARIANTS, "conversion", (24000, 120))
    make_patterns(tmp_path, "conversion", 2, frames=(200, 300))
    assert index_of(tmp_path).arrays["pitch"].hop_length == 120


@pytest.mark.parametrize(
    ("variant", "text", "expected"),
    [
        (
            "singing",
            ("달", "<X>", "이"),
            ("ㄷ ㅏ ㄹ_ <X> ㅇ ㅣ _", [4, 4, 3, 5, 3, 4, 3], [62, 62, 62, 0, 65, 65, 65]),
        ),
        ("singing-mel", ("ㄷ", "<X>", "_"), ("ㄷ <X> _", [11, 5, 10], [62, 0, 65])),
    ],
)
def test_scores_have_a_note_and_a_duration_for_each_token(
    tmp_path, index_of, variant, text, expected
):
    (name,) = make_patterns(tmp_path, variant, 1, frames=(20, 21))
    change(tmp_path / name, Text=text, Duration=(11, 5, 10), Note=(62, 0, 65))
    index = index_of(tmp_path)
    durations, notes = (index.arrays[name].read(0).tolist() for name in ("durations", "notes"))
    assert (index.texts[0], durations, notes) == expected


def test_only_hangul_is_split():
    assert hangul.split_score([3], ["\u1100\u1161"], [60])[0] == ["ㄱ", "ㅏ", "_"]
    with pytest.raises(ValueError, match='"la" is neither'):
        hangul.split_score([3], ["la"], [60])


def test_bad_patterns_are_reported_and_the_rest_served(tmp_path, index_of):
    stored = make_patterns(tmp_path, "tacotron", 7)
    (tmp_path / "METADATA.PICKLE").rename(tmp_path / "Metadata.pickle")
    names = list(stored)
    files = [tmp_path / name for name in names]
    mel = stored[names[0]]["Mel"]
    change(files[0], Mel=mel[1:])
    change(files[1], Mel=stored[names[1]]["Mel"][:, :40])
    change(files[2], Token=stored[names[2]]["Token"] + 42)
    change(files[3], Mel=["/some/file", "<f4", [40, 80]])
    files[4].write_bytes(files[4].read_bytes()[:2000])
    files[5].unlink()
    index = index_of(tmp_path)
    assert list(index.ids) == names[6:]
    assert [each.file for each in index.skipped] == list(map(str, files[:6]))
    expected = [f"mel is {len(mel) - 1}, but METADATA.PICKLE says {len(mel)}", "40 bands"]
    expected += ["outside the table", "`Mel` is not an array", "at offset", "not found"]
    for cause, part in zip(causes(index), expected, strict=True):
        assert part in cause


def test_listed_paths_cannot_leave_the_folder(tmp_path, index_of):
    folder = tmp_path / "train"
    ((name, pattern),) = make_patterns(folder, "speaker-2020", 1).items()
    write_pickle(tmp_path / "out", pattern)
    outside = ["../../out", "..\\..\\out", str(tmp_path / "out"), "C:out", "out"]
    datasets = dict.fromkeys([name, *outside], "VCTK") | {"out": ".."}
    listed = [name, *outside, "a\0", "\ud800", name]
    change(folder / "METADATA.PICKLE", File_List=listed, Dataset_Dict=datasets)
    index = index_of(folder)
    assert list(index.ids) == [name]
    expected = ["points outside the folder"] * 5 + ["not a path"] * 2 + ["duplicate id"]
    for cause, part in zip(causes(index), expected, strict=True):
        assert part in cause


def test_links_in_the_folder_are_followed(tmp_path, index_of):
    stored = make_patterns(tmp_path / "disk", "multispeaker", 3)
    (tmp_path / "view").mkdir()
    for child in (tmp_path / "disk").iterdir():
        (tmp_path / "view" / child.name).symlink_to(child)
    assert_holds(index_of(tmp_path / "view"), stored)


def test_tokens_that_are_no_integers_are_not_rounded(tmp_path, index_of):
    (name, pattern), _ = make_patterns(tmp_path, "tacotron", 2).items()
    change(tmp_path / name, Token=pattern["Token"] + 0.5)
    assert causes(index_of(tmp_path)) == ["its tokens are not integers"]


def test_strings_that_are_no_unicode_are_reported(tmp_path, index_of):
    (name, pattern), _ = make_patterns(tmp_path, "singing", 2).items()
    change(tmp_path / name, Text=["\ud800"] * len(pattern["Text"]), Note=["\ud800"])
    assert "are not symbols and integers" in causes(index_of(tmp_path))[0]
    change(tmp_path / "METADATA.PICKLE", Token_Index_Dict={"\ud800": 0})
    with pytest.raises(DataError, match=r"holds '\\ud800', which is not valid Unicode"):
        index_of(tmp_path)
    change(tmp_path / "METADATA.PICKLE", **{"\ud800": 1})
    with pytest.raises(DataError, match="is not the index"):
        index_of(tmp_path)


def test_bad_metadata_is_refused(tmp_path, index_of):
    make_patterns(tmp_path, "tacotron", 1)
    change(tmp_path / "METADATA.PICKLE", Token_Index_Dict={"A": 0, "B": 2})
    with pytest.raises(DataError, match="each id from 0 to 1 once"):
        index_of(tmp_path)
    change(tmp_path / "METADATA.PICKLE", Sample_Rate="fast")
    with pytest.raises(DataError, match=r"METADATA\.PICKLE is not the index.*Sample_Rate"):
        index_of(tmp_path)


def test_another_tools_metadata_does_not_take_over_a_corpus(tmp_path, index_of):
    make_corpus(tmp_path, 3)
    write_pickle(tmp_path / "metadata.pickle", {"clips": 3})
    assert len(index_of(tmp_path)) == 3


def test_an_empty_token_table_is_refused(tmp_path):
    (tmp_path / "Token.yaml").touch()
    with pytest.raises(DataError, match="holds no tokens"):
        read_token_yaml(tmp_path / "Token.yaml")


def test_token_tables_are_read_as_yaml_writes_them(tmp_path):
    lines = [
        "' ': 2",
        "'''': 3",
        "<S>: 0  # start",
        '"\\u3131_": 1',
        "':': 4",
        '"\\xE9": 5',
        "ㅏ: 6",
    ]
    (file := tmp_path / "Token.yaml").write_text("\n".join(lines), "utf-8")
    assert read_token_yaml(file) == ["<S>", "ㄱ_", " ", "'", ":", "é", "ㅏ"]
    file.write_text("A: 0\n- B\n")
    with pytest.raises(DataError, match="line 2"):
        read_token_yaml(file)


def test_symbols_that_yaml_has_other_types_for_stay_text(tmp_path):
    symbols = ["no", "on", "1", "01", "1.0", "~", "null", "=", "<<", "-", "?"]
    file = tmp_path / "Token.yaml"
    file.write_text("---\n" + "".join(f"{each}: {id}\n" for id, each in enumerate(symbols)))
    assert read_token_yaml(file) == symbols


@pytest.mark.parametrize(
    "line", ["B 1", "B: one", "B: [1]", "[B]: 1", "'B: 1", "! : 1", "&B : 1", "\x7f: 1", "*: 1"]
)
def test_a_bad_line_of_a_token_table_is_named(tmp_path, line):
    (tmp_path / "Token.yaml").write_text(f"A: 0\n{line}\nC: 2\n")
    with pytest.raises(DataError, match=r"Token\.yaml, line 2 is not like"):
        read_token_yaml(tmp_path / "Token.yaml")


@pytest.mark.parametrize("variant", ["tacotron", "speaker-2020", "conversion", "singing"])
def test_damage_gives_readable_clips_or_a_data_error(tmp_path, index_of, variant):
    rng = random.Random(0)
    for trial in range(12):
        folder = tmp_path / str(trial)
        (name,) = make_patterns(folder, variant, 1, frames=(2, 3))
        file = next(folder.rglob(rng.choice(["METADATA.PICKLE", name.rpartition("/")[2]])))
        if trial % 3:
            write_pickle(file, damage_value(pickle.loads(file.read_bytes()), rng))
        else:
            file.write_bytes(damage_bytes(file.read_bytes(), rng))
        try:
            index = index_of(folder, format="patterns")
        except DataError as error:
            assert str(folder) in str(error)  # noqa: PT017
        else:
            for array in index.arrays.values():
                assert array.read(0).shape[-1] == array.lengths[0]


@pytest.mark.parametrize(("variant", "hop"), [("tacotron", 200), ("multispeaker", 256)])
def test_real_folders(shared, index_of, variant, hop):
    golden = shared / "golden/patterns"
    names = json.loads((golden / f"expected/{variant}_metadata.json").read_text())["File_List"]
    index = index_of(golden / variant)
    assert_holds(index, {n: pickle.loads((golden / variant / n).read_bytes()) for n in names})
    assert index.arrays["mel"].hop_length == hop
    if variant == "tacotron":
        table = json.loads((golden / "Token_Index_Dict.json").read_text())
        assert {symbol: i for i, symbol in enumerate(index.symbols)} == table
    else:
        assert list(index.symbols) == ["<S>", "<E>", *" ,ABCDEGHIMNOPRSTUV"]


def test_real_scores(shared):
    file = shared / "golden/patterns/expected/singing_inference_batch.json"
    golden = json.loads(file.read_text("utf-8"))
    assert {symbol: i for i, symbol in enumerate(hangul.SYMBOLS)} == golden["token_table"]
    for score, row in zip(golden["scores"], golden["restoring"], strict=True):
        symbols, durations, notes = hangul.split_score(*zip(*score, strict=True))
        assert symbols == golden["decomposed_texts"][row]
        assert durations == golden["durations"][row][: len(symbols)]
        assert notes == golden["notes"][row][: len(symbols)]

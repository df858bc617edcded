import json

import numpy as np
import pytest

from feeder import DataError, Loader, SettingsError
from feeder.recipes._tacotron import SYMBOLS, filtered
from tests.support import streams
from tests.support.corpora import settings
from tests.support.pattern_streams import as_tuple, assert_same, padded, served, write_tone
from tests.support.prepared import TACOTRON_SYMBOLS, make_patterns, write_pickle

KEYS = ("Is_Training", "Token", "Token_Length", "Mel", "Mel_Length", "Speaker_Embedding_Mel")
GOLDEN_STREAMS = [
    (["VCTK", "TIMIT"], ["train_main_0", "train_main_1"]),
    (["LJ"], ["train_pre_0"]),
]


@pytest.fixture
def golden(shared):
    return shared / "golden/patterns"


@pytest.fixture(scope="module")
def patterns(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tacotron")
    return folder, make_patterns(folder, "tacotron", 18, frames=(20, 260))


def assert_golden(found, file, atol):
    expected = np.load(file)
    for value, key in zip(found, KEYS, strict=True):
        assert_same(value, expected[key], atol)


def by_length(stream):
    return sorted(streams.epoch(stream), key=lambda batch: batch.values["mel"].shape[1])


@pytest.mark.parametrize(("datasets", "names"), GOLDEN_STREAMS)
def test_patterns_give_upstreams_batches(golden, datasets, names):
    stream = served("tacotron", golden / "tacotron", batch_size=3, where={"dataset": datasets})
    for batch, name in zip(by_length(stream), names, strict=True):
        file = golden / f"expected/{name}.npz"
        assert batch.ids == np.load(file)["files"].tolist()
        assert_golden(as_tuple(batch), file, 0)


@pytest.mark.parametrize(("datasets", "names"), GOLDEN_STREAMS)
def test_raw_audio_gives_the_same_batches(golden, datasets, names):
    stream = served("tacotron", {name: golden / "corpus" / name for name in datasets}, batch_size=3)
    for batch, name in zip(by_length(stream), names, strict=True):
        assert_golden(as_tuple(batch), golden / f"expected/{name}.npz", 1e-3)


def test_librispeech_gets_its_patterns_mel_with_spectral_subtraction(golden):
    fields = {"mel": {"spectral_subtraction": 0.1}}
    (raw,) = streams.epoch(served("tacotron", golden / "corpus/LS", fields=fields))
    (stored,) = streams.epoch(served("tacotron", golden / "tacotron", where={"dataset": "LS"}))
    for found, expected in zip(as_tuple(raw), as_tuple(stored), strict=True):
        assert_same(found, expected, 1e-3)


def test_the_table_and_the_text_filter_are_upstreams_but_nothing_is_cut_off(golden):
    table = json.loads((golden / "Token_Index_Dict.json").read_text())
    assert {symbol: id for id, symbol in enumerate(SYMBOLS)} == table
    for case in json.loads((golden / "expected/text_filter.json").read_text("utf-8")):
        text, result = filtered(case["input"]), case["tacotron"].get("result")
        if result is None or case["input"] in ("born in 1455", "1455 was the year", "café"):
            assert not text or set(text) - set(SYMBOLS)  # either leaves the clip out
        else:
            assert text == result


def test_windows_are_upstreams_but_for_its_stride(golden, tmp_path):
    cases = json.loads((golden / "expected/speaker_windows_centre.json").read_text())
    for length in {case["length"] for case in cases}:
        mel = np.arange(1, length + 1, dtype=np.float32)[:, None].repeat(80, 1)
        write_pickle(tmp_path / f"{length}.PICKLE", {"Mel": mel, "Token": np.int32([14])})
    names = sorted(path.name for path in tmp_path.iterdir())
    write_pickle(tmp_path / "METADATA.PICKLE", index_of(names))
    for case in cases:
        count, frames, overlap = case["samples"], case["frame"], case["overlap"]
        fields = {"windows": {"count": count, "frames": frames, "overlap": overlap}}
        stream = served("tacotron", tmp_path, min_seconds=0, fields=fields)
        found = streams.fetch(stream, f"{case['length']}.PICKLE")["windows"][:, :, 0] - 1
        spare = case["length"] - count * (frames - overlap) - overlap
        if spare < 0 or 2 * overlap == frames:
            assert found.tolist() == case["rows"]
        else:
            starts = spare // 2 + (frames - overlap) * np.arange(count)
            assert np.array_equal(found, starts[:, None] + np.arange(frames))


def index_of(names, **changes):
    index = {"Sample_Rate": 16000, "Spectrogram_Dim": 1025, "Mel_Dim": 80, "File_List": names}
    table = {symbol: id for id, symbol in enumerate(TACOTRON_SYMBOLS)}
    return index | {"Frame_Shift": 12.5, "Frame_Length": 50, "Token_Index_Dict": table} | changes


def test_sorted_batches_keep_their_members_and_hold_their_patterns(patterns):
    folder, stored = patterns
    where = {"dataset": ["VCTK", "TIMIT"]}
    stream = served("tacotron", folder, batch_size=2, where=where, min_seconds=1, max_seconds=3)
    frames = {name: len(p["Mel"]) for name, p in stored.items() if p["Dataset"] != "LJ"}
    wanted = sorted((name for name in frames if 80 <= frames[name] <= 240), key=frames.get)
    assert 4 < len(wanted) < len(frames)
    orders = [[batch.ids for batch in streams.epoch(stream, number)] for number in range(4)]
    groups = sorted(wanted[first : first + 2] for first in range(0, len(wanted), 2))
    assert all(sorted(order) == groups for order in orders)
    assert any(order != orders[0] for order in orders)
    for batch in streams.epoch(stream):
        is_training, tokens, token_lengths, mel, mel_lengths, windows = as_tuple(batch)
        marked = [np.int32([0, *stored[name]["Token"], 1]) for name in batch.ids]
        mels = [stored[name]["Mel"] for name in batch.ids]
        assert is_training is True
        assert_same(tokens, padded(marked, 1))
        assert_same(token_lengths, np.int32([len(row) for row in marked]))
        assert_same(mel, padded([each.T for each in mels], 0).swapaxes(1, 2))
        assert_same(mel_lengths, np.int32([len(each) for each in mels]))
        starts = [
            (each, (len(each) - 192) // 2 + 32 * k if len(each) >= 192 else 0)
            for each in mels
            for k in range(5)
        ]
        assert_same(windows, [each[start : start + 64] for each, start in starts])


def test_shuffled_batches_change_their_members(patterns):
    stream = served("tacotron", patterns[0], batch_size=4, sampler="random")
    first, second = ({frozenset(b.ids) for b in streams.epoch(stream, n)} for n in range(2))
    assert first != second
    assert frozenset.union(*first) == frozenset.union(*second)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Sample_Rate": 22050}, "made with sample_rate = 22050"),
        ({"Spectrogram_Dim": 513}, "made with n_fft = 1024"),
        ({"Frame_Shift": 10}, "made with hop_length = 160"),
        ({"Frame_Length": 25}, "made with win_length = 400"),
        ({"Mel_Dim": 40}, "made with n_mels = 40"),
        (
            {"Token_Index_Dict": {symbol: id for id, symbol in enumerate(TACOTRON_SYMBOLS[::-1])}},
            "prepared with ']' as symbol 0",
        ),
    ],
)
def test_metadata_that_disagrees_is_refused(tmp_path, change, message):
    mel = np.zeros((60, change.get("Mel_Dim", 80)), np.float32)
    write_pickle(tmp_path / "A.PICKLE", {"Mel": mel, "Token": np.int32([14])})
    write_pickle(tmp_path / "METADATA.PICKLE", index_of(["A.PICKLE"], **change))
    with pytest.raises(SettingsError, match=message):
        served("tacotron", tmp_path)


def test_raw_texts_are_filtered_and_those_left_out_are_reported(tmp_path):
    texts = ['He said "go" , now', "salt & pepper", "born in 1455", "'Tis fine"]
    for number in range(len(texts)):
        write_tone(tmp_path / f"{number}.wav", 16000, 200 + number, 0.8, silence=0.5)
    lines = (f"{number}.wav|{text}\n" for number, text in enumerate(texts))
    (tmp_path / "list.txt").write_text("".join(lines))
    stream = served("tacotron", tmp_path / "list.txt")
    (batch,) = streams.epoch(stream)
    assert [SYMBOLS[id] for id in batch.values["tokens"][0]] == ["<S>", *"HE SAID GO, NOW", "<E>"]
    assert 64 < batch.values["mel_lengths"][0] < 80  # of 145, with the silences
    assert sorted(
        (line, cause.rpartition(": ")[2]) for _, line, cause in streams.left_out_clips(stream)
    ) == [
        (2, "'&'"),
        (3, "'1', '4', '5'"),
        (4, "3.wav"),
    ]


@pytest.fixture(scope="module")
def inference(patterns):
    config = settings(patterns[0], train={"recipe": "tacotron-inference"})
    with Loader(config, output="numpy") as loader:
        yield loader


def test_infer_gives_upstreams_inference_batch(golden, inference):
    expected = np.load(file := golden / "expected/inference.npz")
    pairs = zip(expected["texts"].tolist(), expected["wavs"].tolist(), strict=True)
    batch = inference.infer([{"text": text, "audio": golden / wav} for text, wav in pairs])
    assert_golden(batch.as_tuple(), file, 1e-3)


def test_infer_keeps_the_order_and_names_what_an_item_lacks(inference, tmp_path):
    audio = write_tone(tmp_path / "voice.wav", 22050, 220, 0.5, silence=0.3)
    batch = inference.infer([{"text": text, "audio": audio} for text in ("a", "(b)")])
    is_training, tokens, token_lengths, mel, mel_lengths, windows = batch.as_tuple()
    assert is_training is False
    assert_same(tokens, np.int32([[0, 14, 1, 1, 1], [0, 6, 15, 7, 1]]))
    assert_same(token_lengths, np.int32([3, 5]))
    assert_same(mel, np.zeros((2, 1, 80), np.float32))
    assert_same(mel_lengths, np.int32([0, 0]))
    assert windows.shape == (10, 64, 80)
    assert np.count_nonzero(windows.any(axis=2), axis=1).tolist() == [41] * 10  # trimmed
    for items, message in (
        (["a"], "`audio` of a voice"),
        ([{"text": "a", "audio": audio}, {"text": "b"}], "'1' has no `audio`"),
        ([{"text": "r&b", "audio": audio, "id": "song"}], "'song' has symbols .* '&'"),
    ):
        with pytest.raises(DataError, match=message):
            inference.infer(items)

"""Scores and inference lists, and the manifests of trainers that need no reader of their own."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from feeder._core.errors import DataError
from feeder._corpus.formats.trainers.glow_list import clean_text
from tests.corpus.files import clips, noise, write, write_clips
from tests.support.prepared import write_pickle


def table(path, *rows):
    return write(path, "".join("\t".join(map(str, row)) + "\n" for row in rows))


def score(path, *rows):
    return table(path, ("Duration", "Text", "Note"), *rows)


def columns(index):
    return {name: list(column) for name, column in index.extras.items()}


def test_a_folder_of_scores_gives_tokens_notes_and_durations(tmp_path, index_of):
    score(tmp_path / "a.txt", (11, " 달 ", 62, ""), (), (4.0, "<X>", 0))
    table(tmp_path / "more/no header.TSV", (3, "가", 60))
    index = index_of(tmp_path)
    assert clips(index) == [("a.txt", "", "ㄷ ㅏ ㄹ_ <X>"), ("more/no header.TSV", "", "ㄱ ㅏ _")]
    assert columns(index) == {"frames": ["15", "3"], "syllables": ["달 <X>", "가"]}
    assert index.arrays["durations"].read(0).tolist() == [4, 4, 3, 4]
    assert index.arrays["notes"].read(0).tolist() == [62, 62, 62, 0]
    assert clips(index_of(tmp_path / "a.txt")) == clips(index)[:1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ((3, "la", 60), '"la" is neither one Hangul syllable nor the rest'),
        ((-3, "가", 60), 'the duration "-3" is not a whole number'),
        ((3, "가", "C4"), 'the note "C4" is not a whole number'),
        ((3, "가"), "too few tab-separated fields: 2 for duration, syllable, note"),
    ],
)
def test_a_bad_line_skips_only_its_own_score(tmp_path, index_of, row, cause):
    score(tmp_path / "a.txt", (3, "가", 60))
    faulty = score(tmp_path / "b.txt", (3, "가", 60), row)
    empty = score(tmp_path / "c.txt")
    index = index_of(tmp_path)
    assert list(index.ids) == ["a.txt"]
    assert [each[:2] for each in index.skipped] == [(str(faulty), 3), (str(empty), 0)]
    assert index.skipped[0].cause.startswith(cause)


def test_columns_that_changed_places_are_refused(tmp_path, index_of):
    table(tmp_path / "a.txt", ("Note", "Text", "Duration"), (60, "가", 3))
    with pytest.raises(DataError, match='line 1 has "Note" as column 1'):
        index_of(tmp_path, format="scores")


def test_real_scores_split_as_upstream(shared, tmp_path, index_of):
    file = shared / "golden/patterns/expected/singing_inference_batch.json"
    batch = json.loads(file.read_text("utf-8"))
    for number, rows in enumerate(batch["scores"]):
        score(tmp_path / f"{number}.txt", *rows)
    index = index_of(tmp_path)
    assert index.symbols == list(batch["token_table"])
    for clip, row in enumerate(batch["restoring"]):
        count = batch["token_lengths"][row] - 1
        assert index.texts[clip].split() == batch["decomposed_texts"][row]
        assert index.extras["syllables"][clip].split() == batch["texts"][row]
        assert index.extras["frames"][clip] == str(batch["feature_lengths"][row])
        for name in ("notes", "durations"):
            assert index.arrays[name].read(clip).tolist() == batch[name][row][:count]


def test_a_glow_list_gives_filtered_texts_and_names_its_bad_lines(tmp_path, index_of):
    write_clips(tmp_path, "w/s.wav", "w/p.wav", "w/f.wav")
    files = ("w\\s.wav", "./w/p.wav", "w/f.wav")
    path = table(
        tmp_path / "list.txt",
        ("Any", "words"),
        ("One ", ' He\xa0said: "go" (now) , twice!', "1,5", 7, *files),
        (),
        ("Two", "Born in 1455", 1, 7, *files),
        ("Three", "Go.", "nan", 7, *files),
        ("Four", "Go.", 1, "bo", *files),
        ("Five", "Go.", 1, 7, *files[:2], "w/gone.wav"),
        ("Six", "()", 1, 7, *files),
    )
    index = index_of(path, format="glow-list")
    assert clips(index) == [("list.txt:2", "", "HE SAID GO NOW, TWICE!")]
    assert_array_equal(index.read(0), noise("p"))
    assert columns(index) == {
        "label": ["One"],
        "length_scale": ["1.5"],
        "speaker_id": ["7"],
        "speaker_audio": ["w/s.wav"],
        "pitch_audio": ["w/f.wav"],
    }
    assert [(line, cause.partition(";")[0]) for _, line, cause in index.skipped] == [
        (4, 'the text "Born in 1455" holds "1"'),
        (5, 'the length_scale "nan" is not a number above 0'),
        (6, 'the speaker_id "bo" is not a whole number from 0, of up to 9 digits'),
        (7, 'the pitch_audio "w/gone.wav" is not a file'),
        (8, 'the text "()" is empty, or begins with an apostrophe'),
    ]


def test_one_recording_may_serve_many_lines_of_a_glow_list(tmp_path, index_of):
    write_clips(tmp_path, "a.wav")
    rows = [("Label", text, 1, 0, *["a.wav"] * 3) for text in ("Go.", "Stop.")]
    index = index_of(table(tmp_path / "list.txt", *rows), format="glow-list")
    assert list(index.texts) == ["GO.", "STOP."]


def test_the_text_filter_is_upstreams_but_cuts_nothing_off(shared):
    file = shared / "golden/patterns/expected/text_filter.json"
    for case in json.loads(file.read_text("utf-8")):
        text, result = case["input"], case["multispeaker"]["result"]
        if result is None or text in ("born in 1455", "1455 was the year", "café"):
            with pytest.raises(ValueError, match=r"holds|is empty"):
                clean_text(text)
        else:
            assert clean_text(text) == result


def song(path, protocol=4, frames=10, hop=256):
    rng = np.random.default_rng(0)
    pattern = {
        "Signal": rng.uniform(-1, 1, (frames - 1) * hop + 100).astype(np.float32),
        "Mel": rng.uniform(-4, 4, (80, frames)).astype(np.float32).T,
        "Pitch": rng.uniform(0, 1, frames).astype(np.float32),
    }
    write_pickle(path, pattern, protocol)
    return pattern


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_conversion_list_cuts_its_patterns(tmp_path, index_of, protocol):
    pattern = song(tmp_path / "p/A.PICKLE", protocol)
    ranges = [(2, 5), (2, 5), (7, 10)]
    rows = [("ann", "p/A.PICKLE", f"to {n}", n, *each) for n, each in enumerate(ranges)]
    index = index_of(table(tmp_path / "list.txt", ("A header",), *rows))
    assert columns(index) == {
        "source_label": ["ann"] * 3,
        "target_label": ["to 0", "to 1", "to 2"],
        "speaker_id": ["0", "1", "2"],
    }
    for row, (start, end) in enumerate(ranges):
        assert_array_equal(index.arrays["mel"].read(row), pattern["Mel"][start:end].T)
        assert_array_equal(index.arrays["pitch"].read(row), pattern["Pitch"][start:end])
        assert_array_equal(index.read(row), pattern["Signal"][256 * start : 256 * end])
    assert set(index.sample_rates) == {24000}
    rows[0] = (*rows[0][:4], 3, 6)
    assert index_of(table(tmp_path / "list.txt", ("A header",), *rows)).digest != index.digest


def test_a_conversion_list_names_its_bad_lines(tmp_path, index_of):
    song(tmp_path / "A.PICKLE")
    song(tmp_path / "HOP.PICKLE", hop=128)
    write_pickle(tmp_path / "MEL.PICKLE", {"Mel": np.zeros((5, 80), np.float32)})
    write(tmp_path / "CUT.PICKLE", (tmp_path / "A.PICKLE").read_bytes()[:500])
    faults = {
        ("A", 5, 5): "frames 5 to 5 are outside its 10 frames",
        ("A", 5, 11): "frames 5 to 11 are outside its 10 frames",
        ("HOP", 0, 2): "its 1,252 samples are not 10 frames of 256",
        ("MEL", 0, 2): "it has no audio",
        ("CUT", 0, 2): "offset",
        ("GONE", 0, 2): "is not a file",
    }
    rows = [("a", f"{name}.PICKLE", "b", 1, *span) for name, *span in [("A", 0, 1), *faults]]
    index = index_of(table(tmp_path / "list.txt", *rows))
    assert list(index.ids) == ["list.txt:1"]
    for line, (skipped, cause) in enumerate(zip(index.skipped, faults.values(), strict=True), 2):
        assert (skipped.line, cause in skipped.cause) == (line, True)


def test_a_conversion_list_takes_its_rate_from_beside_the_patterns(tmp_path, index_of):
    rows = []
    for rate in (16000, 48000):
        song(tmp_path / f"{rate}/A.PICKLE")
        write_pickle(tmp_path / f"{rate}/METADATA.PICKLE", {"Sample_Rate": rate, "File_List": []})
        rows.append(("a", f"{rate}/A.PICKLE", "b", 1, 0, 2))
    assert list(index_of(table(tmp_path / "one.txt", rows[0])).sample_rates) == [16000]
    with pytest.raises(DataError, match="several sample rates"):
        index_of(table(tmp_path / "both.txt", *rows))


def test_a_vocoder_list_is_a_table(tmp_path, index_of):
    write_clips(tmp_path, "w/a.wav")
    path = table(tmp_path / "list.txt", ("Label", "Path"), (" One ", "./w/a.wav "))
    index = index_of(path, columns=("label", "audio"))
    assert (list(index.ids), columns(index)) == (["./w/a.wav"], {"label": ["One"]})
    assert not index.skipped


@pytest.mark.parametrize(
    ("content", "speaker"),
    [
        ("\ufeffaudio_file|text\n{root}/data/set/wavs/a.wav|Go on, then.\n", ""),  # F5-TTS
        ("data/set/wavs/a.wav|Go on, then.\n", ""),  # Matcha-TTS, from its working folder
        ("data/set/wavs/a.wav|10|Go on, then.\n", "10"),
    ],
)
def test_the_lists_of_f5_and_matcha_need_no_settings(tmp_path, index_of, content, speaker):
    write_clips(tmp_path, "data/set/wavs/a.wav")
    index = index_of(write(tmp_path / "data/lists/train.txt", content.format(root=tmp_path)))
    assert [clip[1:] for clip in clips(index)] == [(speaker, "Go on, then.")]
    assert_array_equal(index.read(0), noise("a"))

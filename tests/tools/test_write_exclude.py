"""`feeder check` with `where` and `exclude`, and writing the exclude file."""

import numpy as np
import soundfile

from tests.support.corpora import RATE, clip_id, make_corpus, write_config

TRAIN = {"recipe": "tts", "batch_size": 2, "exclude": "bad.txt"}


def make_silent(folder, number):
    file = folder / clip_id(number)
    soundfile.write(file, np.zeros(soundfile.info(file).frames, np.int16), RATE)


def test_flagged_clips_are_added_and_no_line_is_lost(feeder, here, tmp_path):
    corpus = make_corpus(tmp_path / "corpus", 6)
    make_silent(corpus.parent, 1)
    write_config(here, corpus, train=TRAIN)
    assert feeder("check").failed_with("`exclude`", "bad.txt")
    assert "Added 1 clip to bad.txt" in feeder("check", "--write-exclude", "bad.txt").out
    first = (here / "bad.txt").read_text()
    assert first.startswith("# silence: ")
    assert first.endswith(f"\n{clip_id(1)}\n")

    (here / "bad.txt").write_text(first + "my own", encoding="utf-16")
    make_silent(corpus.parent, 4)
    for added in (1, 0):  # without the config, the listed clips are flagged again
        result = feeder("check", str(corpus), "--write-exclude", "bad.txt", "--json").json
        assert (result["newly_excluded"], len(result["findings"])) == (added, 2)
    assert (here / "bad.txt").read_text().startswith(first + "my own\n# silence")

    result = feeder("check", "--deep", "--strict")
    assert result.code == 0
    assert "Not selected: 2 clips listed in `exclude`" in result.out
    assert "bad.txt:3: 'my own' names no clip" in result.out


def test_an_id_that_two_corpora_have_is_written_with_its_corpus(feeder, here, tmp_path):
    corpora = {"a": make_corpus(tmp_path / "a", 3), "b": make_corpus(tmp_path / "b", 2, first=2)}
    make_silent(tmp_path / "b", 2)
    write_config(here, corpora, train=TRAIN)
    assert feeder("check", "--write-exclude", "bad.txt").code == 0
    assert (here / "bad.txt").read_text().splitlines()[1:] == [f"b:{clip_id(2)}"]
    assert feeder("check", "--deep", "--json").json["findings"] == []


def test_source_files_are_not_written(feeder, here, tmp_path):
    corpus = make_corpus(tmp_path / "corpus", 3)
    make_silent(corpus.parent, 1)
    config = write_config(here, corpus.parent)
    for file in (corpus, config, corpus.parent / clip_id(0)):
        before = file.read_bytes()
        assert feeder("check", "--write-exclude", str(file)).failed_with(file.name)
        assert file.read_bytes() == before


def test_clips_that_are_not_chosen_pass_a_strict_check(feeder, here, corpus):
    write_config(here, corpus, train={"recipe": "tts", "where": {"speaker": "ann"}})
    result = feeder("check", "--strict", "--json", "--items")
    assert (result.code, result.json["clips"], result.json["skipped"]) == (0, 20, [])
    assert list(result.json["not_chosen"]["train"].values()) == [40]

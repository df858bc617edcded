"""`feeder init`."""

import json
import os
import re
import shutil
import sys

import pytest

from feeder._config.config import load_config
from feeder._stream.catalog import StreamCatalog
from tests.support.batches import numpy_loader, real_ids
from tests.support.corpora import clip_id, make_corpus, write_config
from tests.tools.audio_files import make_list, noise, save


def id_table(here, name):
    return json.loads((here / f"{name}.json").read_text("utf-8"))


def served_clips(feeder):
    """Builds a batch of each stream, and returns the number of clips in each."""
    result = feeder("check", "--json", "--strict")
    assert result.code == 0, result.err
    streams = result.json["streams"]
    assert all(feeder("show", "--stream", name).code == 0 for name in streams)
    return {name: stream["clips"] for name, stream in streams.items()}


def test_from_a_folder_to_batches(feeder, here, corpus):
    result = feeder("init", corpus.parent)
    assert "60 clips" in result.out
    assert 'Loader("config.toml", "train")' in result.out
    assert id_table(here, "symbols") == ["<pad>", *"abcdefgh"]
    assert id_table(here, "speakers") == ["ann", "bob", "cy"]
    ids = {}
    for stream in ("train", "dev"):
        with numpy_loader(here / "config.toml", stream) as loader:
            ids[stream] = real_ids(loader)
    assert sorted(ids["train"] + ids["dev"]) == list(map(clip_id, range(60)))
    assert 0 < len(ids["dev"]) < 12


@pytest.mark.parametrize(
    ("name", "clips"),
    [("ljspeech", 32), ("digits", 300), ("librispeech", 1), ("lhotse", 4), ("kaldi/digits", 10)],
)
def test_real_corpora_serve_as_written(shared, feeder, name, clips):
    assert feeder("init", shared / "corpora" / name).code == 0
    assert sum(served_clips(feeder).values()) == clips


@pytest.mark.parametrize(("clips", "expected"), [(1, {"train": 1}), (2, {"train": 1, "dev": 1})])
def test_tiny_corpora_of_one_unnamed_speaker(feeder, here, tmp_path, clips, expected):
    result = feeder("init", make_list(tmp_path / "My Voice", *[(12.5, "hello")] * clips))
    assert ("too few clips" in result.out) == (clips == 1)
    assert served_clips(feeder) == expected
    assert id_table(here, "speakers") == ["my-voice"]


def test_a_corpus_without_transcripts_gets_crops_at_its_own_rate(feeder, here, tmp_path):
    for number in range(3):
        save(tmp_path / f"audio/{number}.wav", noise(2, number))
    assert "no transcripts" in feeder("init", "../audio").out
    assert not (here / "symbols.json").exists()
    assert sum(served_clips(feeder).values()) == 3
    builder = load_config(here / "config.toml").stream("train").batch_spec.unbound_builder
    assert list(builder.fields) == ["mel", "wav", "speaker"]
    assert (builder.crop.samples, builder.crop.sample_rate) == (8192, 8000)


def test_a_few_long_clips_are_left_out_and_init_says_so(feeder, tmp_path):
    result = feeder("init", make_list(tmp_path, (1, "a"), (31, "b"), (2, "c")))
    assert "1 of 3 clips last over 30 s, so they are left out" in result.out
    assert "--segment" in result.out
    assert feeder("check", "--json").json["left_out"] == {"longer than max_seconds": 1}


def test_a_transcript_under_an_unknown_name_is_pointed_out(feeder, here, tmp_path):
    make_list(tmp_path, (1, "a"), (40, "b"))
    files = sorted(tmp_path.rglob("*.wav"))
    (here / "m.csv").write_text(f"file,Said\n{files[0]},zero\n{files[1]},one\n")
    out = feeder("init", "m.csv").out
    assert re.search(r"Said +extra column +zero", out)
    assert "no transcripts" in out
    assert "--columns 'text=NAME'" in out


def test_only_long_recordings_still_serve(feeder, tmp_path):
    assert "without transcripts" in feeder("init", make_list(tmp_path, (40, "a"))).out
    assert served_clips(feeder) == {"train": 1}


def test_ids_are_those_that_the_daemon_has_already_given(feeder, here, tmp_path):
    manifest = make_corpus(tmp_path / "grown", 3, letters="xy", speakers=("p10", "p2"))
    earlier = load_config(write_config(tmp_path, manifest))
    StreamCatalog(earlier)
    make_corpus(tmp_path / "grown", 3, first=3, letters="a", speakers=("p1",))
    feeder("init", manifest)
    assert id_table(here, "symbols") == ["<pad>", "x", "y", "a"]
    assert id_table(here, "speakers") == ["p2", "p10", "p1"]


def test_a_second_try_forgets_the_symbols_of_the_first(feeder, here, tmp_path):
    feeder("init", make_list(tmp_path, (1, "a#")))
    for file in here.iterdir():
        file.unlink()
    feeder("init", make_list(tmp_path, (1, "a")))
    assert id_table(here, "symbols") == ["<pad>", "a"]


def test_tables_are_closed_until_the_user_appends(feeder, here, tmp_path):
    feeder("init", make_corpus(tmp_path / "grown", 8, letters="a"))
    assert "until you append" in (here / "config.toml").read_text()
    make_corpus(tmp_path / "grown", 1, first=8, letters="z")
    assert feeder("check", "--json").json["left_out"] == {
        "with symbols that are not in the symbol table": 1
    }
    (here / "symbols.json").write_text(json.dumps([*id_table(here, "symbols"), "z"]))
    assert sum(served_clips(feeder).values()) == 9


def test_the_advice_in_the_comments_works(feeder, here, corpus):
    feeder("init", corpus)
    config = here / "config.toml"
    written = config.read_text()
    for old, new in (('recipe = "tts"', 'recipe = "vits"'), ("# fields.", "fields.")):
        assert old in written
        config.write_text(written.replace(old, new))
        assert sum(served_clips(feeder).values()) == 60


@pytest.mark.parametrize("place", ["inside", "../données 'x'", "./~", "."])
def test_relative_paths_hold_from_any_folder(feeder, here, tmp_path, monkeypatch, place):
    make_list(here / place, (1, "a"), (1, "b"))
    assert feeder("init", here / place if "~" in place else place).code == 0
    monkeypatch.chdir(tmp_path)
    assert feeder("check", here / "config.toml", "--json").json["clips"] == 2


def test_a_project_moves_with_its_corpus(feeder, here, tmp_path):
    feeder("init", make_list(here / "data", (1, "a")))
    moved = shutil.copytree(here, tmp_path / "moved")
    (item,) = feeder("check", moved / "config.toml", "--json", "--items").json["items"]
    assert item["path"] == str(moved / "data/1.wav")


def test_options_go_into_the_config(feeder, here, tmp_path):
    save(tmp_path / "elsewhere/deep/a.wav", noise(1))
    (tmp_path / "list.txt").write_bytes("你好|a.wav\n".encode("gbk"))
    assert feeder("init", "../list.txt").failed_with("UTF-8", "--encoding")
    options = ["--encoding=gbk", "--columns=text,audio", "--audio-root=../elsewhere/deep"]
    feeder("init", "../list.txt", "--format=list", *options)
    assert id_table(here, "symbols") == ["<pad>", "你", "好"]
    assert served_clips(feeder) == {"train": 1}


@pytest.mark.parametrize("name", ["config.toml", "symbols.json", "speakers.json", "segments.jsonl"])
def test_nothing_is_overwritten(feeder, here, corpus, name):
    (here / name).write_text("mine")
    assert feeder("init", corpus, "--segment").failed_with(name, "another folder")
    assert [(file.name, file.read_text()) for file in here.iterdir()] == [(name, "mine")]


def test_a_late_failure_removes_the_written_files(feeder, here, corpus, monkeypatch):
    def full_disk_for_speakers(entries):
        if "ann" in entries:
            raise OSError("No space left on device")
        return "[]"

    monkeypatch.setattr("feeder._tools.init.project.table_to_json", full_disk_for_speakers)
    assert feeder("init", corpus).failed_with("No space")
    assert not list(here.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode names")
def test_a_path_that_a_config_cannot_hold(feeder, here, tmp_path):
    make_list(tmp_path / "plain", (1, "a"))
    odd = (tmp_path / "plain").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    assert feeder("init", odd).failed_with("not UTF-8", "Rename")
    assert not list(here.iterdir())


def test_bad_corpora(feeder, here, tmp_path, config):
    assert feeder("init", "nowhere").failed_with("no file or folder at nowhere")
    assert feeder("init", ".").failed_with("no clips")
    assert feeder("init", config).failed_with("is a config")
    assert feeder("init", make_list(tmp_path, (0.001, "a"))).failed_with("too short")
    assert not list(here.iterdir())


def test_a_name_that_begins_with_a_tilde(feeder, here):
    assert feeder("check", "~data").failed_with("no file or folder at ~data")
    make_list(here / "~data", (1, "a"))
    assert feeder("check", "~data", "--json").json["clips"] == 1
    assert feeder("init", "~data").code == 0
    assert served_clips(feeder) == {"train": 1}


def test_the_manifest_is_named_and_pinned(feeder, tmp_path):
    manifest = make_list(tmp_path / "data", (1, "a"), (1, "b"))
    assert f"{manifest}, read as" in feeder("check", manifest.parent).out
    assert f"Read {manifest} as" in feeder("init", manifest.parent).out
    (tmp_path / "data/metadata.csv").write_text("1|a")
    (corpus,) = feeder("check", "--json").json["corpora"].values()
    assert (corpus["manifest"], corpus["clips"]) == (str(manifest), 2)


def test_the_format_is_pinned(feeder, tmp_path):
    for name in "ab":
        save(tmp_path / f"data/{name}.wav", noise(1))
    feeder("init", "../data")
    (tmp_path / "data/bad_files.txt").write_text("a.wav")
    assert sum(served_clips(feeder).values()) == 2


def test_unread_text_files_are_named(feeder, tmp_path):
    save(tmp_path / "data/a.wav", noise(1))
    (tmp_path / "data/README.txt").write_text("Hello.")
    (script := tmp_path / "data/script.txt").write_text("Go on.")
    for command in ("check", "init"):
        assert f"did not read {script}. " in feeder(command, "../data").out

"""`feeder check` without decoding."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import SHARED
from tests.support.batches import numpy_loader
from tests.support.corpora import write_config
from tests.tools.audio_files import make_list, noise, save

CASES = sorted(path.parent.name for path in SHARED.glob("manifest-cases/*/expected.json"))
TTS = {"recipe": "tts", "batch_size": 2}


def skipped_lines(report):
    return [(clip["line"], clip["cause"]) for clip in report["skipped"]]


@pytest.fixture
def flawed_manifest(tmp_path):
    manifest = make_list(
        tmp_path / "flawed", (0.5, "ann|ab"), (1.5, "bob|ba"), (1, "ann|aa"), (3.5, "ann|abc")
    )
    (manifest.parent / "3.wav").unlink()
    save(manifest.parent / "2.wav", noise(1.5, rate=16_000), 16_000)
    return manifest


@pytest.mark.parametrize("case", CASES or ["absent"])
def test_manifest_case(shared, feeder, case):
    folder = shared / "manifest-cases" / case
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    result = feeder("check", folder / expected.get("manifest", "list.txt"), "--json", "--items")
    if "error" in expected:
        assert result.failed_with("list.txt, line", "UTF-8", "--encoding")
        assert list(result.json) == ["error"]
        return
    assert result.code == 0
    found = [
        (Path(item["path"]).stem, item["text"], item["speaker"], pytest.approx(item["seconds"]))
        for item in result.json["items"]
    ]
    assert found == [(i["id"], i["text"], i["speaker"], i["seconds"]) for i in expected["items"]]
    assert [line for line, _ in skipped_lines(result.json)] == [
        s["line"] for s in expected["skipped"]
    ]


def test_report_of_a_corpus_without_a_config(feeder, flawed_manifest):
    report = feeder("check", flawed_manifest, "--json", "--items").json
    assert (report["error"], report["clips"], report["streams"]) == (None, 3, {})
    assert report["hours"] == pytest.approx(5.5 / 3600)
    assert report["speakers"] == {"ann": 2, "bob": 1}
    assert report["sample_rates"] == {"8000": 2, "16000": 1}
    assert [tuple(bar.values()) for bar in report["lengths"] if bar["clips"]] == [
        (0.5, 1, 1),
        (1.5, 2, 1),
        (3.5, 4, 1),
    ]
    assert report["left_out"] == {"audio file not found": 1}
    second = str(flawed_manifest.parent / "2.wav")
    assert report["items"][1] == {
        "id": "2.wav",
        "path": second,
        "text": "ba",
        "speaker": "bob",
        "seconds": 1.5,
    }
    assert [(clip["file"], clip["line"]) for clip in report["skipped"]] == [
        (str(flawed_manifest), 3)
    ]


def test_one_long_clip_does_not_flatten_the_histogram(feeder, tmp_path):
    manifest = make_list(tmp_path, *[(0.25, "a"), (0.55, "a")] * 40, (20, "a"))
    bars = [tuple(bar.values()) for bar in feeder("check", manifest, "--json").json["lengths"]]
    assert [bar for bar in bars if bar[2]] == [(0.2, 0.3, 40), (0.5, 0.6, 40), (1.2, 20.1, 1)]


def test_speakers_that_are_spelt_almost_alike_are_pointed_out(feeder, tmp_path):
    names = ["Zo\u00eb", "Zoe\u0308", "ann", "Ann.", "p1-11", "p11-1"]
    manifest = make_list(tmp_path, *[(0.1, f"{name}|a") for name in names])
    options = manifest, "--columns", "audio,speaker,text"
    similar = feeder("check", *options, "--json").json["similar_speakers"]
    assert similar == [["Ann.", "ann"], ["Zoe\u0308", "Zo\u00eb"]]
    assert "'Ann.', 'ann'" in feeder("check", *options).out


def test_the_report_gives_file_line_and_cause_and_only_strict_fails(
    feeder, flawed_manifest, corpus
):
    result = feeder("check", flawed_manifest)
    assert (result.code, result.err) == (0, "")
    assert "3 clips, 5.5 s" in result.out
    assert f"{flawed_manifest}:3: audio file not found" in result.out
    assert feeder("check", flawed_manifest, "--strict").failed_with("1 clip left out")
    assert feeder("check", corpus, "--strict").code == 0


def test_long_lists_are_cut_short_unless_items_are_asked_for(feeder, flawed_manifest):
    with flawed_manifest.open("a") as manifest:
        manifest.writelines(f"gone{number}.wav|ann|a\n" for number in range(14))
    assert "... and 5 more" in feeder("check", flawed_manifest).out
    everything = feeder("check", flawed_manifest, "--items").out
    assert f"{flawed_manifest}:18: " in everything
    assert "2.wav  1.50 s  bob  ba\n" in everything


@pytest.mark.parametrize("without_config", [True, False])
def test_a_file_that_broke_since_indexing_is_noticed(feeder, here, flawed_manifest, without_config):
    path = flawed_manifest if without_config else write_config(here, flawed_manifest, train=TTS)
    assert feeder("check", path, "--json").json["clips"] == 3
    (flawed_manifest.parent / "1.wav").write_bytes(b"<html>")
    assert feeder("check", path, "--json").json["clips"] == 2


def test_what_streams_leave_out_is_listed_once(feeder, here, flawed_manifest):
    limits = {"recipe": "tts", "batch_seconds": 2}
    config = write_config(here, flawed_manifest, train=limits | {"min_seconds": 1}, other=limits)
    report = feeder("check", config, "--json", "--items").json
    assert [item["id"] for item in report["items"]] == ["1.wav", "2.wav"]
    assert skipped_lines(report) == [
        (1, "shorter than min_seconds: 0.5 s (in `train`)"),
        (3, f"audio file not found: {flawed_manifest.parent / '3.wav'}"),
        (4, "longer than batch_seconds: 3.5 s"),
    ]
    assert [stream["clips"] for stream in report["streams"].values()] == [1, 2]


def test_unknown_symbols_come_with_their_first_line(feeder, here, flawed_manifest):
    (here / "symbols.json").write_text('["_", "a", "b"]')
    config = write_config(here, flawed_manifest, train=TTS | {"symbols": "symbols.json"}, other=TTS)
    assert feeder("check", config, "--json").json["unknown_symbols"] == [
        {"symbol": "c", "clips": 1, "file": str(flawed_manifest), "line": 4}
    ]
    assert "'c' (U+0063 latin small letter c) in 1 clip" in feeder("check").out


def test_a_stream_that_cannot_be_served_does_not_hide_the_rest(feeder, here, flawed_manifest):
    (here / "symbols.json").write_text('["_", "b", "c"]')
    streams = {
        "train": TTS | {"symbols": "symbols.json"},
        "audio": {"fields": {"mel": {"kind": "mel"}}},
        "tight": {"fields": {"mel": {"kind": "mel"}}, "batch_seconds": 0.1},
        "lost": {"fields": {"speaker": {"kind": "speaker"}}, "speakers": "gone.json"},
    }
    for name in ("train", "audio", "tight"):
        streams[name] |= {"speakers": "symbols.json"}
    result = feeder(
        "check", write_config(here, flawed_manifest, **streams), "--json", "--items", "--deep"
    )
    assert result.failed_with("[streams.train] has no clips", "batch_seconds = 0.1", "gone.json")
    report = result.json
    assert [name for name, stream in report["streams"].items() if "error" not in stream] == [
        "audio"
    ]
    assert [(each["symbol"], each["clips"]) for each in report["unknown_symbols"]] == [("a", 3)]
    assert [line for line, cause in skipped_lines(report) if "symbols" in cause] == [1, 2, 4]
    assert "Stream `train` cannot be served" in feeder("check").out


def test_a_config_that_serves_nothing_still_gets_a_report(feeder, here, flawed_manifest):
    config = write_config(here, flawed_manifest, train=TTS | {"max_seconds": 0.1})
    result = feeder("check", config, "--deep")
    assert result.failed_with("no clips to serve")
    assert f"{flawed_manifest}:4: longer than max_seconds: 3.5 s" in result.out


def test_the_stream_report_matches_the_served_batches(feeder, config, daemon):
    reported = feeder("check", config, "--json", "--world-size", 2).json["streams"]["vits"]
    batches = {}
    for rank in range(2):
        with numpy_loader(daemon.address, "vits", rank=rank, world_size=2) as loader:
            batches |= {(batch.step, rank): batch for batch in loader}
    assert reported["steps"] == len(batches) / 2
    real = sum(batch["wav_lengths"].sum() for batch in batches.values())
    sizes = {place: batch["wav"].size for place, batch in batches.items()}
    assert reported["padding"] == pytest.approx(1 - real / sum(sizes.values()))
    largest = reported["largest_batch"]
    batch = batches[largest["step"], largest["rank"]]
    assert batch["wav"].size == max(sizes.values())
    assert largest["rows"] == len(batch.ids)
    assert largest["bytes"] == sum(array.nbytes for array in batch.values())


def test_filler_is_counted_where_ranks_outnumber_clips(feeder, here, flawed_manifest):
    result = feeder(
        "check", write_config(here, flawed_manifest, train=TTS), "--json", "--world-size", 8
    )
    stream = result.json["streams"]["train"]
    assert (stream["steps"], stream["filler_rows"]) == (1, 5)


def test_a_batch_too_large_to_send_is_an_error(feeder, here, flawed_manifest):
    fields = {"mel": {"kind": "mel", "pad_multiple": 2**24}}
    config = write_config(here, flawed_manifest, train={"fields": fields})
    assert feeder("check", config).failed_with("GiB", "Make the batches smaller")
    assert feeder("show", config).failed_with("GiB", "Make the batches smaller")


def test_a_text_function_that_prints_leaves_the_json_whole(feeder, here, flawed_manifest):
    (here / "chatty.py").write_text("def split(text):\n    print(text)\n    return text\n")
    config = write_config(here, flawed_manifest, train=TTS | {"text_function": "chatty:split"})
    assert feeder("check", config, "--json").json["clips"] == 3


def test_options_replace_the_settings_of_a_config(feeder, tmp_path):
    save(tmp_path / "elsewhere/deep/a.wav", noise(1))
    (tmp_path / "list.txt").write_bytes("你好|a.wav\n".encode("gbk"))
    options = ["--encoding", "gbk", "--columns", "text, audio", "--format", "list"]
    options += ["--audio-root", "../elsewhere/deep"]
    (item,) = feeder("check", "../list.txt", "--json", "--items", *options).json["items"]
    assert (item["text"], item["speaker"]) == ("你好", None)


def test_bad_arguments(feeder, here, flawed_manifest, config):
    assert feeder("check").failed_with("config.toml", "feeder init")
    assert feeder("check", "nowhere").failed_with("no file or folder at nowhere")
    assert feeder("check", flawed_manifest, "--format", "xml").failed_with("xml", "ljspeech")
    assert feeder("check", config, "--encoding", "gbk").failed_with("[corpora.NAME]")
    (here / "settings.cfg").write_text("[corpora.a]\npath = 3 4\n")
    result = feeder("check", "settings.cfg", "--json")
    assert result.failed_with("not valid TOML", "line 2")
    assert "not valid TOML" in result.json["error"]


def test_text_is_escaped_for_any_terminal(feeder, tmp_path, monkeypatch):
    manifest = make_list(tmp_path, (1, "ann|[red]\x1b[2J:smile: 你"), (1, "ann|a"))
    narrow = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", narrow)
    assert feeder("check", manifest, "--items").code == 0
    assert rb"[red]\x1b[2J:smile: \u4f60" in narrow.buffer.getvalue()


def test_help_loads_no_heavy_package():
    code = "import sys, feeder._cli; print({'numba', 'soundfile', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

"""`feeder init --segment`."""

import json
import tarfile
from itertools import pairwise

import numpy as np
import pytest

from tests.tools.audio_files import RATE, damage, make_list, noise, quiet, save


def make_recording(*seconds, pause=quiet):
    """Alternates pauses and sound of the given lengths, starting with a pause."""
    parts = (
        noise(length, number) if number % 2 else pause(length)
        for number, length in enumerate(seconds)
    )
    return np.concatenate(list(parts))


def records(here):
    return [json.loads(line) for line in (here / "segments.jsonl").read_text("utf-8").splitlines()]


def spans(here):
    return np.array([(r["offset"], r["offset"] + r["duration"]) for r in records(here)])


@pytest.mark.parametrize(
    "pause",
    [quiet, lambda seconds: np.zeros(round(seconds * RATE)), lambda s: noise(s, level=0.01)],
    ids=["quiet", "digital", "noisy"],
)
def test_spans_hold_the_sound_and_not_the_long_pauses(feeder, here, tmp_path, pause):
    # The click at 20 s is dropped, and the last sound lies across two chunks.
    save(
        tmp_path / "talks/ann/a.flac",
        make_recording(2, 4, 0.4, 3, 10.6, 0.04, 36.96, 6, 2, pause=pause),
    )
    result = feeder("init", "../talks", "--segment")
    assert "cut into 2 segments" in result.out
    np.testing.assert_allclose(spans(here), [(1.84, 9.56), (56.84, 63.16)], atol=0.021)
    assert 'path = "segments.jsonl"' in (here / "config.toml").read_text()
    items = feeder("check", "--json", "--items", "--strict").json["items"]
    assert [(item["id"], item["speaker"]) for item in items] == [
        ("ann/a.flac#1", "ann"),
        ("ann/a.flac#2", "ann"),
    ]
    assert feeder("show").code == 0


def test_running_speech_is_cut_in_its_longest_pauses(feeder, here, tmp_path):
    save(tmp_path / "talks/a.wav", make_recording(0, 5, 0.2, 4, 0.6, 4, 0.2, 8, 0.4, 9))
    assert "no silence" not in feeder("init", "../talks", "--segment").out
    expected = [(0, 9.36), (9.64, 22.16), (22.24, 31.4)]
    np.testing.assert_allclose(spans(here), expected, atol=0.021)


def test_sound_without_a_pause_is_cut_all_the_same(feeder, here, tmp_path):
    save(tmp_path / "talks/a.wav", noise(47.013))
    assert "no silence was found" in feeder("init", "../talks", "--segment").out
    found = spans(here)
    assert (found[0, 0], found[-1, 1]) == (0, pytest.approx(47.013, abs=1e-4))
    assert all(one[1] == pytest.approx(next[0]) for one, next in pairwise(found))
    assert np.diff(found).min() >= 2
    assert np.diff(found).max() <= 15


def test_spans_of_a_part_count_from_the_start_of_its_file(feeder, here, tmp_path):
    save(tmp_path / "a.wav", make_recording(1, 3, 16, 5, 30))
    part = {"audio_filepath": "a.wav", "offset": 10, "duration": 40, "lang": "de", "mood": "calm"}
    (tmp_path / "m.jsonl").write_text(json.dumps(part))
    feeder("init", "../m.jsonl", "--segment")
    np.testing.assert_allclose(spans(here), [(19.84, 25.16)], atol=0.021)
    assert [(r["language"], r["mood"]) for r in records(here)] == [("de", "calm")]


def test_short_clips_keep_their_text_and_spans_wait_for_theirs(feeder, here, tmp_path):
    manifest = make_list(tmp_path, (1, "ab"), (make_recording(1, 3, 30), "all of it"), (2, "ba"))
    assert "left out until you fill it in" in feeder("init", manifest, "--segment").out
    assert [record["text"] for record in records(here)] == ["ab", "", "ba"]
    assert feeder("check", "--json").json["left_out"] == {"empty text": 1}
    edited = (here / "segments.jsonl").read_text().replace('"text": ""', '"text": "abba"')
    (here / "segments.jsonl").write_text(edited)
    assert feeder("check", "--json", "--strict").json["clips"] == 3


def test_transcripts_of_whole_recordings_are_not_put_on_spans(feeder, here, tmp_path):
    manifest = make_list(tmp_path, (make_recording(1, 3, 30, 2), "all of it"))
    assert "The transcripts stay in the corpus" in feeder("init", manifest, "--segment").out
    assert [record["text"] for record in records(here)] == ["", ""]
    assert feeder("check", "--json", "--strict").json["clips"] == 2


def test_short_clips_need_no_manifest(feeder, here, corpus):
    assert "cut nothing" in feeder("init", corpus, "--segment").out
    assert not (here / "segments.jsonl").exists()


def test_silent_and_damaged_recordings_are_named(feeder, here, tmp_path):
    save(tmp_path / "talks/empty.wav", np.zeros(31 * RATE))
    assert feeder("init", "../talks", "--segment").failed_with("empty.wav is silent")
    assert not list(here.iterdir())
    damage(save(tmp_path / "talks/broken.flac", noise(31)))
    save(tmp_path / "talks/good.wav", make_recording(1, 3, 30))
    result = feeder("init", "../talks", "--segment")
    assert "empty.wav is silent" in result.out
    assert "broken.flac: " in result.out
    assert [record["id"] for record in records(here)] == ["good.wav#1"]


def test_an_archive_is_rejected(feeder, tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        archive.add(save(tmp_path / "a.wav", noise(31)), "a.wav")
    assert feeder("init", "../shard.tar", "--segment").failed_with("shard.tar", "Unpack")

"""Corpora without a manifest: trees of files, and tar shards."""

import io
import json
import sys
import tarfile

import pytest

from feeder._errors import DataError
from tests.corpus.files import (
    assert_holds,
    assert_skips,
    clips,
    encoded,
    noise,
    write,
    write_clips,
)


def test_librispeech(tmp_path, index_of):
    chapter = tmp_path / "dev-clean/19/198"
    write_clips(chapter, "19-198-0000.flac", "19-198-0001.flac", "19-198-0003.flac")
    write(chapter / "19-198.trans.txt", "19-198-0000 GO ON\n19-198-0001 NO\n19-198-0002 LOST\n")
    write(tmp_path / "SPEAKERS.TXT", ";ID |SEX| NAME\n19  | F | Al\n")
    index = index_of(tmp_path)
    assert index.format == "librispeech"
    assert clips(index) == [("19-198-0000", "19", "GO ON"), ("19-198-0001", "19", "NO")]
    assert_holds(index, "19-198-0000", "19-198-0001")
    assert_skips(index, (3, "not found"), (0, "no transcript"))


def test_libritts(tmp_path, index_of):
    chapter = tmp_path / "train/19/198"
    write_clips(chapter, "19_198_01_02.wav")
    write(chapter / "19_198_01_02.original.txt", "Mr. Bo")
    write(chapter / "19_198_01_02.normalized.txt", "mister Bo")
    index = index_of(tmp_path)
    assert (index.format, clips(index)) == ("libritts", [("19_198_01_02", "19", "mister Bo")])


@pytest.mark.parametrize(
    ("audio", "suffixes"),
    [("wav48", [".wav"]), ("wav48_silence_trimmed", ["_mic1.flac", "_mic2.flac"])],
)
def test_vctk(tmp_path, index_of, audio, suffixes):
    write_clips(tmp_path / audio, *(f"p225/p225_001{suffix}" for suffix in suffixes))
    write_clips(tmp_path / audio, f"p315/p315_001{suffixes[0]}")
    write(tmp_path / "txt/p225/p225_001.txt", "Go on.\n")
    index = index_of(tmp_path)
    assert (index.format, clips(index)) == ("vctk", [("p225_001", "p225", "Go on.")])
    assert_holds(index, "p225_001" + suffixes[0].partition(".")[0])
    assert_skips(index, (0, "no transcript"))


def test_timit(tmp_path, index_of):
    for speaker in ("FAKS0", "MBO0"):
        folder = tmp_path / "TEST/DR1" / speaker
        write(folder / "SA1.WAV", encoded(noise(speaker), "NIST"))
        write(folder / "SA1.WAV.wav", encoded(noise(speaker)))
        write(folder / "SA1.TXT", "0 1600 Go on 2 times.\n")
    index = index_of(tmp_path)
    assert index.format == "timit"
    assert clips(index)[1] == ("TEST/DR1/MBO0/SA1.WAV", "MBO0", "Go on 2 times.")
    assert_holds(index, "FAKS0", "MBO0")


def test_a_folder_with_speakers_and_transcripts(tmp_path, index_of):
    write_clips(tmp_path, "wavs/bo/day/b.flac", "wavs/bo/a.WAV", "al/c.wav", "al/d.wav", "al/e.wav")
    write(tmp_path / "wavs/bo/a.TXT", "Go\r\non.\r\n".encode("utf-16"))
    write(tmp_path / "wavs/bo/day/b.lab", "See a.wav, then.")
    write(tmp_path / "al/c.txt", "No.")
    write(tmp_path / "al/d.txt", "Café".encode("cp1252"))
    write(tmp_path / "al/._c.wav", b"resource fork")
    write(tmp_path / "README.txt", "Listen to c.wav")
    index = index_of(tmp_path)
    assert index.format == "folder"
    assert clips(index) == [
        ("al/c.wav", "al", "No."),
        ("wavs/bo/a.WAV", "bo", "Go on."),
        ("wavs/bo/day/b.flac", "bo", "See a.wav, then."),
    ]
    assert_holds(index, "c", "a", "b")
    assert_skips(index, (0, "d.txt, line 1 is not UTF-8"), (0, "no transcript"))
    assert index.origin(0) == (str(tmp_path / "al/c.wav"), 0)


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_links_are_followed_once(tmp_path, index_of):
    write_clips(tmp_path, "corpus/a.wav", "outside/b.wav")
    (tmp_path / "corpus/bo").symlink_to(tmp_path / "outside")
    (tmp_path / "corpus/loop").symlink_to(tmp_path / "corpus")
    assert clips(index_of(tmp_path / "corpus")) == [("a.wav", "", ""), ("bo/b.wav", "bo", "")]


@pytest.mark.parametrize(
    ("manifests", "message"),
    [
        (["train.txt", "val.txt"], r"several manifests: train\.txt, val\.txt"),
        (["lists/train.txt"], r"a manifest further down: .*train\.txt"),
    ],
)
def test_manifests_are_not_passed_over_unasked(tmp_path, index_of, manifests, message):
    write_clips(tmp_path, "wavs/a.wav")
    for name in manifests:
        write(tmp_path / name, "wavs/a.wav|Go.")
    with pytest.raises(DataError, match=message):
        index_of(tmp_path)
    assert clips(index_of(tmp_path, format="folder")) == [("wavs/a.wav", "", "")]


def test_an_empty_folder_is_refused(tmp_path, index_of):
    with pytest.raises(DataError, match="holds no clips"):
        index_of(tmp_path)


def tar(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def test_webdataset(tmp_path, index_of):
    metadata = {"text": "No.", "speaker": "al", "start": 17.5, "id": "old", "score": 3.5}
    first = {
        "x/a.txt": b"Go on.\n",
        "x/a.wav": encoded(noise("a")),
        "x/b.flac": encoded(noise("b"), "FLAC"),
        "x/b.json": json.dumps(metadata).encode(),
    }
    second = {"c.txt": b"Lost.", "d.wav": b"<html>", "e.wav": b"", "e.json": b"{"}
    write(tmp_path / "shards/0.tar", tar(first))
    write(tmp_path / "shards/1.tar", tar(second))
    index = index_of(tmp_path)
    assert index.format == "webdataset"
    assert clips(index) == [("x/a", "", "Go on."), ("x/b", "al", "No.")]
    assert {name: list(column) for name, column in index.extras.items()} == {"score": ["", "3.5"]}
    assert_holds(index, "a", "b")
    assert list(index.read(1, 700, 900)) == list(noise("b")[700:900])
    assert_skips(index, (0, "0 audio files"), (0, "not audio"), (0, "unreadable text or JSON"))


@pytest.mark.parametrize("size", [2 * 4096, 2 * 4096 + 100, 2 * 4096 + 1000])
def test_a_cut_shard_is_reported(tmp_path, index_of, size):
    whole = tar({f"{name}.wav": encoded(noise(name)) for name in "abc"})  # 4,096 bytes each
    index = index_of(write(tmp_path / "0.tar", whole[:size]))
    assert_holds(index, "a", "b")
    assert "truncated" in index.skipped[-1].cause


def test_a_compressed_shard_is_refused_but_a_download_beside_a_corpus_is_not(tmp_path, index_of):
    write(tmp_path / "0.tar.gz", tar({"a.wav": encoded(noise("a"))}, "w:gz"))
    with pytest.raises(DataError, match=r"0\.tar\.gz is compressed"):
        index_of(tmp_path)
    write_clips(tmp_path, "wavs/a.wav")
    assert index_of(tmp_path).format == "folder"

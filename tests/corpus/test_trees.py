"""Corpora without a manifest: trees of files, and tar shards."""

import io
import json
import sys
import tarfile

import pytest

from feeder._core.errors import DataError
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
        (["lists/train.txt"], r"a manifest in a subfolder: .*train\.txt"),
    ],
)
def test_manifests_are_not_silently_ignored(tmp_path, index_of, manifests, message):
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


def test_a_shards_keys_are_named_by_pairs_and_a_list_of_names_gives_a_warning(
    tmp_path, index_of, caplog
):
    members = {"a.wav": encoded(noise("a")), "a.json": b'{"words": "Go."}'}
    shard = write(tmp_path / "0.tar", tar(members))
    assert clips(index_of(shard, columns=("text=words",))) == [("a", "", "Go.")]
    assert not caplog.text
    assert clips(index_of(shard, columns=("audio", "text"))) == [("a", "", "")]
    assert f"{shard} have no order, so `columns` is ignored" in caplog.text


def test_a_shards_members_may_lie_in_any_order(tmp_path, index_of):
    members = {f"{name}.wav": encoded(noise(name)) for name in "ab"}
    members |= {"b.txt": b"No.", "a.txt": b"Go.", "a.json": b'{"normalized": true}'}
    index = index_of(write(tmp_path / "0.tar", tar(members)))
    assert (clips(index), index.skipped) == ([("a", "", "Go."), ("b", "", "No.")], ())
    assert_holds(index, "a", "b")


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_a_link_to_itself_spoils_nothing_else(tmp_path, index_of):
    write_clips(tmp_path, "a.wav")
    for name in ("x", "b.wav"):
        (tmp_path / name).symlink_to(name)
    index = index_of(tmp_path)
    assert_holds(index, "a")
    assert [each.file for each in index.skipped] == [str(tmp_path / "b.wav")]


@pytest.mark.parametrize(
    ("folders", "speakers"),
    [
        (["MyData/s0", "MyData/s1/day"], ["s0", "s1"]),
        (["wav16/s0", "wav48/s1"], ["s0", "s1"]),
        (["al/day", "bo/day"], ["al", "bo"]),
        (["bo", "bo/day"], ["bo", "bo"]),
    ],
)
def test_the_speaker_is_the_level_at_which_clips_differ(tmp_path, index_of, folders, speakers):
    write_clips(tmp_path, *(f"{folder}/a.wav" for folder in folders))
    assert [speaker for _, speaker, _ in clips(index_of(tmp_path))] == speakers


@pytest.mark.parametrize(
    ("format", "audio", "text"),
    [
        ("folder", "bo/a{}.wav", "bo/a{}.lab"),
        ("folder", "s{}/a.wav", "s{}/a.txt"),
        ("folder", "wavs/a{}.wav", "txt/a{}.txt"),
        ("folder", "bo/audio/a.{}.wav", "bo/transcripts/a.{}.txt"),
        ("libritts", "1/2/1_2_{}.wav", "1/2/1_2_{}.normalized.txt"),
        ("timit", "BO0/SA{}.WAV", "BO0/SA{}.TXT"),
        ("vctk", "wav48/p1/p1_{}.wav", "txt/p1/p1_{}.txt"),
    ],
)
def test_a_transcript_without_audio_is_reported(tmp_path, index_of, format, audio, text):
    write_clips(tmp_path, audio.format(1))
    write(tmp_path / "notes.txt", "Recorded in May.")
    write(tmp_path / text.format(1), "Go.")
    lost = write(tmp_path / text.format(2), "No.")
    index = index_of(tmp_path)
    assert (index.format, list(index.texts)) == (format, ["Go."])
    assert index.skipped == ((str(lost), 0, "a transcript without audio"),)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.tsv", "a\tGo on.\nb\tNo."),
        ("train.csv", "id,text\na,Go on.\nb,No."),
        ("transcripts.txt", "a.wav Go on.\nb.wav No."),
        ("list.txt", "a | Go on.\nb | No."),
        ("all.jsonl", '{"id": "a", "text": "Go on."}\n{"id": "b", "text": "No."}'),
    ],
)
def test_a_folders_transcripts_are_found_under_any_name(tmp_path, index_of, name, content):
    write_clips(tmp_path, "wavs/a.wav", "wavs/b.wav")
    write(tmp_path / "speakers.tsv", "a\tbo\nb\tal")
    write(tmp_path / "prompts.tsv", "p1\tSay this.\np2\tSay that.")
    manifest = write(tmp_path / name, content)
    index = index_of(tmp_path)
    assert (index.manifest, list(index.texts)) == (str(manifest), ["Go on.", "No."])
    assert_holds(index, "a", "b")


@pytest.mark.parametrize(
    ("listed", "sidecars", "message"),
    [
        ("a", "", "lists only 1 of the 3 clips"),
        ("abc", "bo", "lists clips without text"),
        ("abc", "txt/bo", "lists clips without text"),
    ],
)
def test_an_unrelated_list_is_not_taken_for_the_manifest(
    tmp_path, index_of, listed, sidecars, message
):
    write_clips(tmp_path, "bo/a.wav", "bo/b.wav", "bo/c.wav")
    for name in "abc" if sidecars else "":
        write(tmp_path / f"{sidecars}/{name}.txt", "Go.")
    stray = write(tmp_path / "bad_files.txt", "".join(f"bo/{name}.wav\n" for name in listed))
    with pytest.raises(DataError, match=rf'bad_files\.txt {message}.*`path`.*format = "folder"'):
        index_of(tmp_path)
    assert_holds(index_of(tmp_path, format="folder"), *"abc")
    assert_holds(index_of(stray), *listed)


def test_copies_of_the_audio_do_not_make_a_list_look_incomplete(tmp_path, index_of):
    write_clips(tmp_path, "wavs/a.wav", "raw/a.flac", "16k/a.wav")
    write(tmp_path / "list.txt", "wavs/a.wav|Go.")
    assert clips(index_of(tmp_path)) == [("wavs/a.wav", "", "Go.")]


def test_a_hugging_face_folder_with_one_split(tmp_path, index_of):
    write_clips(tmp_path, "train/a.wav")
    write(tmp_path / "train/metadata.csv", "file_name,transcription\na.wav,Go.")
    assert clips(index_of(tmp_path)) == [("a.wav", "", "Go.")]
    write_clips(tmp_path, "validation/b.wav")
    with pytest.raises(DataError, match="a manifest in a subfolder"):
        index_of(tmp_path)

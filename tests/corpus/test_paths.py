"""Listed paths resolve to the intended files, never to other files of the same name."""

import sys

import pytest

from feeder._core.errors import DataError
from tests.corpus.files import assert_holds, assert_skips, write, write_clips

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file names")


@pytest.mark.parametrize(
    "listed",
    [
        "wavs\\é 1.wav",
        ".\\wavs//é 1.wav",
        "wavs/../wavs/é 1.wav",
        "WAVS/É 1.WAV",
        "wavs/e\u0301 1.wav",
        "wavs/é 1",
        "wavs/é 1.mp3",
        "{root}/wavs/é 1.wav",
        "{uri}/wavs/%C3%A9%201.wav",
    ],
)
def test_spellings_of_a_path(tmp_path, index_of, listed):
    write_clips(tmp_path, "wavs/é 1.wav", "wavs/b.wav")
    listed = listed.format(root=tmp_path, uri=tmp_path.as_uri())
    index = index_of(write(tmp_path / "list.txt", f"wavs/b.wav|No.\n{listed}|Go."))
    assert index.ids[1] == listed
    assert_holds(index, "b", "é 1")


@linux_only
def test_two_spellings_of_one_file_are_a_repeat(tmp_path, index_of):
    write_clips(tmp_path, "a.wav")
    index = index_of(write(tmp_path / "list.txt", "a.wav|Go.\nA.WAV|No."))
    assert_skips(index, (2, "duplicate audio"))


@linux_only
def test_a_spelling_that_fits_two_files_takes_neither(tmp_path, index_of):
    write_clips(tmp_path, "ab.wav", "AB.wav")
    index = index_of(write(tmp_path / "list.txt", "AB.wav|Go.\nAb.wav|No."))
    assert_holds(index, "AB")
    assert_skips(index, (2, "not found"))


def test_ids_may_have_dots_and_files_any_suffix(tmp_path, index_of):
    write_clips(tmp_path, "wavs/a.1.flac", "wavs/a.2.wav")
    assert_holds(index_of(write(tmp_path / "list.txt", "a.1|Go.\na.2|No.")), "a.1", "a.2")


def test_commas_in_names_are_not_delimiters(tmp_path, index_of):
    write_clips(tmp_path, "Smith, Al/a.wav", "b, c.wav")
    assert_holds(index_of(write(tmp_path / "list.txt", "Smith, Al/a.wav\nb, c.wav")), "a", "b, c")


def test_one_folder_serves_all_lines(tmp_path, index_of):
    write_clips(tmp_path, "data/a.wav", "data/b.wav", "lists/data/c.wav")
    lines = "data/a.wav\ndata/b.wav\ndata/c.wav"
    index = index_of(write(tmp_path / "lists/train.txt", lines))
    assert_holds(index, "a", "b")
    assert_skips(index, (3, "not found"))


@pytest.mark.parametrize("lead", ["DUMMY1/", "/mnt/old/disk/", "D:\\voice\\"])
def test_audio_root_replaces_another_machines_folder(tmp_path, index_of, lead):
    write_clips(tmp_path, "elsewhere/bo/a.wav", "elsewhere/al/b.wav")
    manifest = write(tmp_path / "list.txt", f"{lead}bo/a.wav|Go.\n{lead}al/b.wav|No.")
    with pytest.raises(DataError, match=r"(?s)line 1: audio file not found.*`audio_root`"):
        index_of(manifest)
    assert_holds(index_of(manifest, audio_root=str(tmp_path / "elsewhere")), "a", "b")


def test_a_missing_corpus_or_audio_root_is_named(tmp_path, index_of):
    with pytest.raises(DataError, match=r"nowhere does not exist.*`path`"):
        index_of(tmp_path / "nowhere")
    with pytest.raises(DataError, match=r"nowhere does not exist.*`audio_root`"):
        index_of(tmp_path, audio_root=str(tmp_path / "nowhere"))


@linux_only
def test_names_that_are_not_unicode(tmp_path, index_of):
    corpus = tmp_path / "caf\udce9"
    write_clips(corpus, "a.flac")
    write(corpus / "\udce9.wav", b"")
    index = index_of(corpus)
    assert_holds(index, "a")
    assert_skips(index, (0, "not valid Unicode"))
    assert index.skipped[0].file.endswith("\\udce9.wav")


def _neighbours(tmp_path, own):
    """Writes a manifest of eight clips in alice/, the files `own`, and same-named files above."""
    write_clips(tmp_path, *(f"wavs/{number}.wav" for number in range(8)), frames=800)
    write_clips(tmp_path / "alice", *own)
    return write(tmp_path / "alice/metadata.csv", "".join(f"{n}|Go on.\n" for n in range(8)))


@pytest.mark.parametrize(("folder", "count"), [("wavs", 7), ("wavs", 3), ("wav22k", 8)])
def test_same_named_files_above_do_not_replace_nearer_ones(tmp_path, index_of, folder, count):
    index = index_of(_neighbours(tmp_path, [f"{folder}/{n}.wav" for n in range(count)]))
    assert_holds(index, *map(str, range(count)))
    assert_skips(index, *((n + 1, "not found") for n in range(count, 8)))


@pytest.mark.parametrize(
    "own", [["wavs/0.wav"], [f"{folder}/{n}.wav" for folder in ("raw", "clean") for n in range(8)]]
)
def test_paths_that_fit_two_folders_need_audio_root(tmp_path, index_of, own):
    manifest = _neighbours(tmp_path, own)
    with pytest.raises(DataError, match=r"fit different files in .*alice.* and in .*`audio_root`"):
        index_of(manifest)
    assert list(index_of(manifest, audio_root=str(tmp_path)).frames) == [800] * 8


def test_absolute_paths_do_not_hinder_resolving_relative_ones(tmp_path, index_of):
    write_clips(tmp_path, "x/a.wav", "x/b.wav", "x/c.wav")
    lines = f"{tmp_path}/x/a.wav\n{tmp_path}/x/b.wav\nx/c.wav"
    assert_holds(index_of(write(tmp_path / "lists/train.txt", lines)), "a", "b", "c")

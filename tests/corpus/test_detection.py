"""Prepared features inside a corpus of recordings must not change its detected format."""

import tarfile

import numpy as np
import pytest

from tests.corpus.files import write, write_clips
from tests.support.prepared import make_patterns

SCORE = "Duration\tText\tNote\n10\t<X>\t0\n"


def as_list(folder, clips):
    write(folder / "metadata.csv", "".join(f"{clip}|some words\n" for clip in clips))


def as_kaldi(folder, clips):
    write(folder / "wav.scp", "".join(f"{clip.stem} {clip}\n" for clip in clips))


def as_webdataset(folder, clips):
    with tarfile.open(folder / "shard.tar", "w") as archive:
        for clip in clips:
            archive.add(clip, clip.name)


def as_folder(folder, clips):
    write_clips(folder, *(clip.name for clip in clips))


@pytest.fixture
def recordings(tmp_path):
    write_clips(tmp_path, "a.wav", "b.wav")
    return [tmp_path / "a.wav", tmp_path / "b.wav"]


@pytest.mark.parametrize("write_corpus", [as_list, as_kaldi, as_webdataset, as_folder])
def test_prepared_files_in_a_folder_change_nothing(tmp_path, recordings, index_of, write_corpus):
    (folder := tmp_path / "corpus").mkdir()
    write_corpus(folder, recordings)
    before = index_of(folder)
    make_patterns(folder, "tacotron", 1)
    write(folder / "tts_train_cache.pt", b"PK\3\4")
    write(folder / "x_train_0000_of_0001.tfrecord", b"")
    write(folder / "song.txt", SCORE)
    np.save(folder / "statistics.npy", np.zeros((2, 80)))
    after = index_of(folder, verify=True)
    assert (after.format, after.digest) == (
        write_corpus.__name__.removeprefix("as_"),
        before.digest,
    )
    assert len(index_of(folder, format="patterns")) == 1


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("lengths.tsv", "duration\tpath\tnotes\n", "0.1\t{}\tfine\n"),
        ("features.tsv", "path\tfeatures\ttext\n", "{}\tmel.pickle\tsome words\n"),
        ("train.pt", "", "{}|bom dia\n"),
    ],
)
def test_a_manifest_may_resemble_a_prepared_file(tmp_path, recordings, index_of, name, header, row):
    write(tmp_path / name, header + "".join(map(row.format, recordings)))
    index = index_of(tmp_path / name)
    assert (index.format, len(index)) == ("list", 2)


def test_scores_are_found_beside_other_text(tmp_path, index_of):
    for name, text in {"README.txt": "Songs.", "notes.txt": "To do.", "song.txt": SCORE}.items():
        write(tmp_path / name, text)
    assert list(index_of(tmp_path).ids) == ["song.txt"]

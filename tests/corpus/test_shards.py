"""Each shard is indexed by itself, once, and the index can be shared between nodes."""

import logging
import shutil

import numpy as np
import pytest

from feeder import DataError, SettingsError
from feeder._corpus.index import large_arrays, parts, shard_workers, shards
from feeder._corpus.index.cache import open_index, open_snapshot
from feeder._corpus.index.shard_workers import run_locally
from feeder._corpus.settings import CorpusSettings
from tests.support.corpora import make_shards, write_config
from tests.support.processes import error_of, feeder
from tests.support.ray_cluster import assert_passes_with_ray


@pytest.fixture
def indexed():
    """Indexes a corpus, and returns the index and the names of the shards that were read."""

    def indexed(path, cache, *, stop_after=None, share=False, verify=False, **settings):
        def run_shards(corpus, tasks):
            for task, result in run_locally(1, corpus, tasks):
                if len(names) == stop_after:
                    raise KeyboardInterrupt
                names.append(task.shard.files[0].rpartition("/")[2])
                yield task, result

        names, corpus = [], CorpusSettings(path=str(path), **settings)
        options = {"run_shards": run_shards, "share": share, "verify": verify}
        return open_index(corpus, cache, workers=1, **options), sorted(names)

    return indexed


def test_only_new_and_changed_shards_are_read(tmp_path, cache, indexed):
    folder = make_shards(tmp_path / "corpus", 3)
    assert indexed(folder, cache)[1] == ["000.tar", "001.tar", "002.tar"]
    make_shards(folder, 1, first=3)
    assert indexed(folder, cache)[1] == ["003.tar"]
    make_shards(folder, 1, first=1, clips=5)
    (folder / "000.tar").unlink()
    index, names = indexed(folder, cache, verify=True)
    assert names == ["001.tar"]
    assert index.digest == indexed(folder, tmp_path / "empty")[0].digest
    assert len(index) == 5 + 8 + 8


def test_a_stopped_run_goes_on_and_a_damaged_result_is_not_used(tmp_path, cache, indexed):
    folder = make_shards(tmp_path / "corpus", 5)
    with pytest.raises(KeyboardInterrupt):
        indexed(folder, cache, stop_after=3)
    saved = next(cache.glob("shards-v1/*"))
    saved.write_bytes(saved.read_bytes().replace(b"clip0", b"clap0"))
    index, names = indexed(folder, cache)
    assert len(names) == 2
    assert list(index.ids) == [f"clip{number:03}" for number in range(40)]


def test_processes_and_temporary_files_give_the_same_index(tmp_path, index_of, monkeypatch):
    folder = make_shards(tmp_path / "corpus", 4)
    shutil.copy(folder / "000.tar", folder / "again.tar")
    expected = index_of(folder)
    monkeypatch.setattr(shard_workers, "SHARDS_PER_PROCESS", 1)
    monkeypatch.setattr(shards, "_index_shard", None)  # so this process cannot do the work
    monkeypatch.setattr(large_arrays, "MAX_BYTES_IN_MEMORY", 16)
    monkeypatch.setattr(large_arrays, "BLOCK_ROWS", 3)
    monkeypatch.setattr(parts, "PART_ENTRIES", 5)
    shown = []
    settings = CorpusSettings(path=str(folder))
    index = open_index(settings, tmp_path / "new", workers=2, progress=lambda *x: shown.append(x))
    assert shown[:5] == [(done, 5) for done in range(1, 6)]
    assert (index.digest, index.skipped) == (expected.digest, expected.skipped)
    assert len(index.skipped) == 8
    np.testing.assert_array_equal(index.read(31), expected.read(31))


def test_ray_gives_the_same_index(tmp_path):
    assert_passes_with_ray("tests.corpus.inside_ray", tmp_path)


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_a_stored_index_serves_other_nodes(tmp_path, bucket, indexed, place, caplog):
    folder = make_shards(tmp_path / "corpus", 2)
    path = bucket.upload(folder) if place == "bucket" else folder
    stored = {"index": f"{path}/.index"}
    first, _ = indexed(path, tmp_path / "a", share=True, **stored)
    index, names = indexed(path, tmp_path / "b", verify=True, **stored)
    assert (index.digest, names) == (first.digest, [])
    np.testing.assert_array_equal(index.read(9), first.read(9))
    assert not caplog.records

    bucket.upload(make_shards(folder, 1, first=2))
    with caplog.at_level(logging.WARNING):
        assert len(indexed(path, tmp_path / "b", **stored)[0]) == 24
    assert "`feeder index` to store an index there" in caplog.text
    assert indexed(path, tmp_path / "a", share=True, **stored)[1] == ["002.tar"]
    index, names = indexed(path, tmp_path / "c", **stored)
    assert (len(index), names) == (24, [])

    settings = CorpusSettings(path=str(path), **stored)
    assert len(open_snapshot(settings, tmp_path / "d", first.digest)) == 16
    assert open_snapshot(settings, tmp_path / "d", "0" * 32) is None


def test_a_damaged_stored_index_is_not_used(tmp_path, indexed, caplog):
    folder, stored = make_shards(tmp_path / "corpus", 1), {"index": str(tmp_path / "stored")}
    indexed(folder, tmp_path / "a", share=True, **stored)
    (file,) = tmp_path.glob("stored/*/*.arrays")
    file.write_bytes(file.read_bytes().replace(b"clip003", b"clap003"))
    index, names = indexed(folder, tmp_path / "b", **stored)
    assert (index.ids[3], names) == ("clip003", ["000.tar"])
    assert "is damaged" in caplog.text


def test_a_place_that_cannot_hold_an_index_is_refused(tmp_path, cache, bucket, indexed):
    folder = make_shards(tmp_path / "corpus", 1)
    with pytest.raises(SettingsError, match="Give it a hidden name"):
        indexed(folder, cache, share=True, index=f"{folder}/index")
    with pytest.raises(SettingsError, match="cannot write to http"):
        indexed(folder, cache, share=True, index=f"{bucket.proxy.url}/index")
    bucket.proxy.fault_of = lambda request: 403 if request.startswith("PUT") else None
    with pytest.raises(DataError, match=f"Cannot write {bucket.url}/index/.*access was refused"):
        indexed(folder, cache, share=True, index=f"{bucket.url}/index")


def test_the_command_names_the_corpus_that_fails(tmp_path):
    (tmp_path / "empty").mkdir()
    corpora = {"good": make_shards(tmp_path / "corpus", 2), "bad": tmp_path / "empty"}
    result = feeder("index", write_config(tmp_path, corpora))
    assert "`good`: 16 clips, and 0 left out" in result.stdout
    assert "The corpus `bad`" in error_of(result)

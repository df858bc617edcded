"""A read that fails for a while is never taken for damage, and a repaired clip comes back."""

import builtins
import errno
import io
import os
from contextlib import contextmanager

import pyarrow
import pytest
import soundfile

from feeder import FeederError
from feeder._config.config import load_config
from feeder._core.errors import StorageUnavailableError
from feeder._corpus import file_watcher
from feeder._corpus.index import failed_reads
from feeder._corpus.index.cache import open_index
from feeder._corpus.settings import CorpusSettings
from feeder._io import source
from feeder._io.failures import read_error
from feeder._prepare.job import PrepareJob
from feeder._prepare.workers import ThreadWorkers
from feeder._stream.catalog import StreamCatalog, no_display
from tests.support.arrays import make_arrays
from tests.support.corpora import clip_id, make_corpus, make_shards
from tests.support.models import Project
from tests.support.streams import catalog, epoch
from tests.support.tokens import make_tokens


@contextmanager
def failing(ending, number):
    """Opening a path with this ending fails, while the file's times stay."""

    def guard(function):
        def call(path, *arguments, **options):
            if str(path).endswith(ending):
                raise OSError(number, os.strerror(number), str(path))
            return function(path, *arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in (os, "open"), (io, "open"), (builtins, "open"), (source, "_LocalFile"):
            patch.setattr(module, name, guard(getattr(module, name)))
        yield


def with_sidecars(folder):
    make_corpus(folder, 4).unlink()
    for path in list(folder.glob("wavs/*.wav")):
        path.with_suffix(".txt").write_text("Say it.")
    return folder


CORPORA = {
    "audio": (lambda folder: make_corpus(folder, 4), "002.wav"),
    "sidecar": (with_sidecars, "002.txt"),
    "arrays": (make_arrays, "c2.npz"),
    "shard": (lambda folder: make_shards(folder, 4, clips=1), "002.tar"),
}


@pytest.fixture
def index_of(tmp_path, monkeypatch):
    monkeypatch.setattr(file_watcher, "TICK_NS", 0)  # so that no content is compared
    return lambda path: open_index(CorpusSettings(path=str(path)), tmp_path / "cache", workers=2)


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENOMEM])
@pytest.mark.parametrize("kind", CORPORA)
def test_a_passing_error_stops_the_indexing(tmp_path, index_of, kind, number):
    make, ending = CORPORA[kind]
    path = make(tmp_path / "corpus")
    with failing(ending, number), pytest.raises(StorageUnavailableError, match=ending):
        index_of(path)
    assert len(index_of(path)) == 4


def test_a_manifest_that_cannot_be_read_is_not_taken_for_none(tmp_path, index_of):
    folder = make_corpus(tmp_path / "corpus", 4).parent
    with failing("list.txt", errno.EIO), pytest.raises(StorageUnavailableError, match="list"):
        index_of(folder)
    assert all(index_of(folder).texts)


def test_a_lack_of_memory_is_no_damage_to_a_table(tmp_path, index_of, monkeypatch):
    def fail(*_):
        raise pyarrow.ArrowMemoryError("malloc failed")

    make_tokens(tmp_path / "corpus", [3, 4])
    with monkeypatch.context() as patch:
        patch.setattr("feeder._corpus.formats.parquet.rows.open_table", fail)
        with pytest.raises(MemoryError):
            index_of(tmp_path / "corpus")
    assert len(index_of(tmp_path / "corpus")) == 2


@pytest.mark.parametrize("kind", CORPORA)
def test_a_refused_file_is_left_out_only_while_it_is_refused(tmp_path, index_of, kind):
    make, ending = CORPORA[kind]
    path = make(tmp_path / "corpus")
    with failing(ending, errno.EACCES):
        assert len(index_of(path)) == len(index_of(path)) == 3
    assert len(index_of(path)) == 4


def test_an_index_that_has_saved_a_passing_error_is_made_again(tmp_path, index_of, monkeypatch):
    path = with_sidecars(tmp_path / "corpus")
    with monkeypatch.context() as patch, failing("002.txt", errno.EIO):
        patch.setattr(failed_reads, "first_passing_failure", lambda *_: None)
        patch.setattr("feeder._corpus.parsing.folders.StorageUnavailableError", KeyError)
        assert len(index_of(path)) == 3
    assert len(index_of(path)) == 4


def test_a_library_that_cannot_read_does_not_show_damage(tmp_path, index_of, monkeypatch):
    def fail(*_, **__):
        raise soundfile.LibsndfileError(2)

    soundfile.write(tmp_path / "a.aiff", [0.5] * 800, 8000)
    (tmp_path / "list.txt").write_text("a.aiff|Say it.")
    with monkeypatch.context() as patch:
        patch.setattr(soundfile.SoundFile, "_open", fail)
        with pytest.raises(StorageUnavailableError, match=r"a\.aiff"):
            index_of(tmp_path / "list.txt")
    assert len(index_of(tmp_path / "list.txt")) == 1


def test_a_failed_read_makes_no_other_key_and_rebuilds_no_cache(tmp_path, index_of):
    index = index_of(path := make_corpus(tmp_path / "corpus", 4))
    with failing("002.wav", errno.EIO), pytest.raises(StorageUnavailableError):
        _ = index.source_hashes
    with failing(".arrays", errno.EMFILE), pytest.raises(StorageUnavailableError, match="read"):
        index_of(path)
    assert [each.name for each in index.folder.glob("index-*")] == ["index-00000000.arrays"]


@pytest.mark.parametrize(
    ("name", "may_substitute"),
    [("ENOENT", True), ("EISDIR", True)]
    + [(name, False) for name in ("EIO", "ENFILE", "ETIMEDOUT", "EACCES", "EPROTO", "ENODEV")],
)
def test_only_a_missing_file_is_the_clips_own_fault(name, may_substitute):
    error = read_error("a.wav", OSError(getattr(errno, name), "Failed"))
    assert isinstance(error, StorageUnavailableError) != may_substitute


def test_preparing_stores_no_passing_error_as_a_failure(tmp_path):
    project = Project(tmp_path, 4)
    project.configure(train={"codes": project.function()})
    job = PrepareJob(StreamCatalog(load_config(project.config), preparing=True))
    with failing("002.wav", errno.EIO), pytest.raises(FeederError, match=r"stopped.*002\.wav"):
        job.run(lambda job: ThreadWorkers(job.streams, 1), no_display)
    (stored,) = job.streams[0].builder.stored
    stored.reload()
    assert stored.missing[2]
    assert not stored.lookup.failed.any()


def test_repaired_clips_come_back(tmp_path):
    def served():
        batches = epoch(streams.latest["train"])
        return {
            id for b in batches for id, again in zip(b.ids, b.repeated, strict=True) if not again
        }

    manifest = make_corpus(tmp_path, 8)
    early, late = tmp_path / clip_id(1), tmp_path / clip_id(2)
    contents = {path: path.read_bytes() for path in (early, late)}
    early.write_bytes(bytes(len(contents[early])))
    streams = catalog(manifest, tmp_path, train={"recipe": "tts", "batch_size": 4})
    late.write_bytes(b"")
    assert len(served()) == 6
    for path, content in contents.items():
        path.write_bytes(content)
    assert len(served()) == 7
    streams.rescan(verify=True)  # as `refresh()` does
    assert len(served()) == 8

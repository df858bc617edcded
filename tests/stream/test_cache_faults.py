"""Caches that are full, read-only, deleted or old, and a process that runs out of descriptors."""

import ctypes
import gc
import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from feeder import DataError, Loader
from feeder._cli import main
from feeder._config.config import load_config
from feeder._core.errors import StorageUnavailableError
from feeder._corpus import file_watcher
from feeder._corpus.index import cache as index_cache
from feeder._corpus.index import large_arrays, pruning
from feeder._io import locks
from feeder._io.cache_files import locked
from feeder._stream.catalog import StreamCatalog
from tests.support.corpora import make_corpus, make_shards, write_config
from tests.support.processes import PATIENCE
from tests.support.streams import epoch

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses limits of Linux")
STORED = {"recipe": "tts", "batch_size": 4, "fields": {"mel": {"store": True}}}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def configure(tmp_path, cache):
    def configure(corpus=None, **streams):
        corpus = corpus or make_corpus(tmp_path / "corpus", 8)
        return write_config(tmp_path, corpus, server={"cache": str(cache)}, **streams)

    return configure


def open_catalog(config, **options):
    return StreamCatalog(load_config(config), **options)


def grow(config, first, **options):
    make_corpus(config.parent / "corpus", 2, first=first, **options)


def age(folder, days=pruning.UNUSED_DAYS + 1):
    for path in [folder, *folder.rglob("*")]:
        os.utime(path, (then := path.stat().st_mtime - days * 86400, then))


@contextmanager
def limited(name, soft):
    import resource

    limit = getattr(resource, name)
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (soft, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(limit, before)


def obey_permissions():
    """Takes from root the capability to ignore them: PR_CAPBSET_DROP of CAP_DAC_OVERRIDE."""
    assert os.geteuid() or not ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)


def write_nothing():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


@on_linux
@pytest.mark.parametrize("fault", [obey_permissions, write_nothing], ids=["read-only", "full"])
def test_a_daemon_with_a_warm_cache_needs_to_write_nothing(configure, cache, start, fault):
    config = configure(train=STORED, dev={"recipe": "tts", "split": "dev"})
    stream = open_catalog(config).latest["train"]
    wanted = {id: row for b in epoch(stream) for id, row in zip(b.ids, b.values["mel_lengths"])}  # noqa: B905
    stream.builder.stored[0].collection.flush()
    os.utime(config.parent / "corpus/wavs")  # so that the index is worth writing again
    for path in [cache, *cache.rglob("*")] if fault is obey_permissions else ():
        path.chmod(path.stat().st_mode & ~0o222)
    daemon = start(config, preexec_fn=fault)
    served = {}
    for rank in range(2):
        with Loader(daemon.address, output="numpy", rank=rank, world_size=2) as loader:
            loader.refresh()
            for batch in loader:
                served |= zip(batch.ids, batch["mel_lengths"], strict=True)
    assert served == wanted
    assert "each start scans" in daemon.log


@on_linux
def test_large_columns_stay_in_memory_when_the_disk_fills(tmp_path, monkeypatch):
    monkeypatch.setattr(large_arrays, "MAX_BYTES_IN_MEMORY", 16)
    joiner = large_arrays.ArrayJoiner(np.int64, tmp_path)
    with limited("RLIMIT_FSIZE", 100):
        for first in range(0, 50, 5):
            joiner.append(np.arange(first, first + 5))
        joined = joiner.finish()
    assert joined.tolist() == list(range(50))


@pytest.mark.skipif(sys.platform == "win32", reason="mapped files cannot be deleted")
def test_deleting_the_cache_changes_no_id_and_loses_no_served_snapshot(configure, cache):
    catalog = open_catalog(config := configure())
    grow(config, 8, letters="AB", speakers=["al"])  # a new list would begin with these
    catalog.rescan()
    before = catalog.latest["train"]
    batches = epoch(before)

    shutil.rmtree(cache)
    assert [batch.ids for batch in epoch(before)] == [batch.ids for batch in batches]
    grow(config, 10)
    catalog.rescan(verify=True)
    assert len(catalog.latest["train"].table) == 12
    assert catalog.latest["train"].vocabulary == before.vocabulary
    restored = open_catalog(config).restore(before.stream_version)
    np.testing.assert_array_equal(epoch(restored)[0].values["mel"], batches[0].values["mel"])

    shutil.rmtree(cache)
    open_catalog(config)
    with pytest.raises(DataError, match="created again with its entries in another order"):
        catalog.rescan()


def test_ranks_with_a_stored_field_share_a_scan_and_write_no_index(configure, cache, monkeypatch):
    monkeypatch.setattr(file_watcher, "TICK_NS", 0)
    index = open_catalog(config := configure(train=STORED)).indexes["main"]
    (file,) = index.folder.glob("index-*")
    scans, rebuild, waiting = [], index_cache._rebuild, threading.Semaphore(0)
    monkeypatch.setattr(index_cache, "_rebuild", lambda *all: scans.append(1) or rebuild(*all))
    monkeypatch.setattr(locks, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(locks.log, "warning", lambda *_: waiting.release())
    with ThreadPoolExecutor(4) as pool:
        with locked(index.folder.parent):
            ranks = [pool.submit(open_catalog, config) for _ in range(4)]
            assert all(waiting.acquire(timeout=PATIENCE) for _ in ranks)
        assert {rank.result().indexes["main"].digest for rank in ranks} == {index.digest}
    assert (len(scans), list(index.folder.glob("index-*"))) == (1, [file])
    open_catalog(config)  # a later start must look at the files itself
    assert len(scans) == 2


@on_linux
def test_corpora_hold_no_descriptors_and_are_mapped_once(configure, tmp_path, cache):
    def mappings():
        with open("/proc/self/maps") as lines:  # noqa: PTH123
            return sum(str(cache) in line for line in lines)

    config = configure({f"c{n}": make_corpus(tmp_path / f"c{n}", 1, first=n) for n in range(6)})
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    catalog = open_catalog(config)
    first = catalog.latest["train"]
    assert mappings() == 12
    catalog.rescan(verify=True)
    assert mappings() == 12
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208

    files = sorted(cache.rglob("*.arrays"))
    with limited("RLIMIT_NOFILE", 3), pytest.raises(StorageUnavailableError) as caught:
        catalog.rescan(verify=True)
    caught.match("Too many open files.*ulimit -n")
    catalog.rescan(verify=True)
    assert catalog.latest["train"].stream_version == first.stream_version
    assert sorted(cache.rglob("*.arrays")) == files

    del catalog, first, caught
    gc.collect()
    assert mappings() == 0


def test_pruning_keeps_all_that_a_saved_state_needs(configure, cache, capsys):
    config = configure()
    released = open_catalog(config, lenient=True).latest["train"]
    for marker in cache.rglob("disposable"):
        marker.unlink()
    grow(config, 8)
    served = open_catalog(config).latest["train"]
    grow(config, 10)
    checked = open_catalog(config, lenient=True).indexes["main"].folder
    grow(config, 12)
    current = open_catalog(config, lenient=True).indexes["main"].folder
    abandoned = current / ".index-00000001.arrays.1234.tmp"
    abandoned.touch()
    versions = [stream.stream_version for stream in (released, served)]
    folders = [stream.table.corpora[0].index.folder for stream in (released, served)]
    del released, served
    gc.collect()
    assert (pruning.prune(cache), abandoned.exists()) == (0, True)

    age(cache)
    assert pruning.prune(cache) > 0
    assert [each.exists() for each in (*folders, checked, current)] == [True, True, False, True]
    assert [any(each.glob("tokens-*")) for each in folders] == [True, False]
    assert not abandoned.exists()
    catalog = open_catalog(config)
    assert [catalog.restore(version).stream_version for version in versions] == versions

    # What a daemon has had mapped for weeks is in use. The rest goes on the user's word.
    gc.collect()
    age(cache)
    pruning.record_mapped_files()
    lists = sorted(cache.glob("memory/*/*.json"))
    with pytest.raises(SystemExit, match="0"):
        main(["store", str(config), "--prune-cache", "7"])
    assert "Freed" in capsys.readouterr().out
    assert [each.exists() for each in (*folders, current)] == [False, False, True]
    assert any(current.glob("tokens-*"))
    assert sorted(cache.glob("memory/*/*.json")) == lists != []


def test_a_daemon_prunes_the_results_of_shards_that_no_corpus_has(configure, tmp_path, cache):
    config = configure(shards := make_shards(tmp_path / "shards", 3, clips=2))
    open_catalog(config)
    (shards / "001.tar").unlink()
    open_catalog(config)
    age(cache)
    open_catalog(config)
    for thread in threading.enumerate():
        if thread.name == "feeder-pruner":
            thread.join(PATIENCE)
    (listed,) = cache.glob("corpus-*/shards")
    assert sorted(p.name for p in cache.glob("shards-v1/*")) == sorted(listed.read_text().split())
    assert len(listed.read_text().split()) == 2
    assert time.time() - (cache / "pruned").stat().st_mtime < 86400

    listed.unlink()  # as in the cache of an earlier release
    age(cache)
    pruning.prune(cache)
    assert len(list(cache.glob("shards-v1/*"))) == 2

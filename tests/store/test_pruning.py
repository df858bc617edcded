"""Removing entries from the store, also while others read and write it."""

import os

import numpy as np
import pytest

from feeder._store import files
from feeder._store.store import FeatureStore
from tests.support.stores import NAME, assert_holds, child, fill, keys_of, reopen, value_of

pytestmark = pytest.mark.skipif(os.name == "nt", reason="files in use cannot be deleted")


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*"))


def test_pruning_frees_what_the_dry_run_says_and_readers_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SEGMENT_BYTES", 3000)
    for start in range(0, 60, 10):
        reader = fill(tmp_path, range(start, start + 10))
    reader.put_failure(keys_of([60])[0], "no speech was found")
    reader.flush()
    store = FeatureStore(tmp_path)
    old = store.collection("0dd", "old settings")
    old.put(keys_of([0])[0], np.ones(500))
    old.flush()
    assert [(u.key, u.description, u.entries, u.failures) for u in store.usage()] == [
        ("0dd", "old settings", 1, 0),
        (NAME, "mel of 4 bands", 61, 1),
    ]
    before, found = size_of(tmp_path), reader.find(keys_of(range(60)))
    assert sum(usage.bytes for usage in store.usage()) == before

    kept = [*range(20, 30), *range(31, 60, 2)]
    keep = {NAME: keys_of([*kept, 60, 999])}
    promised = store.prune(keep, dry_run=True)
    assert size_of(tmp_path) == before
    assert store.prune(keep) == promised == before - size_of(tmp_path) > 0
    assert store.prune(keep) == 0
    assert [(usage.key, usage.entries) for usage in store.usage()] == [(NAME, len(kept) + 1)]

    assert all(np.array_equal(found.read(n), value_of(n)) for n in range(60))
    reader.refresh()
    assert reader.find(keys_of(range(60))).present.nonzero()[0].tolist() == kept
    assert reader.get(keys_of([60])[0]) == "no speech was found"
    assert_holds(reader, kept)


def test_a_writer_goes_on_after_its_collection_was_pruned_away(tmp_path):
    writer = fill(tmp_path, range(5))
    FeatureStore(tmp_path).prune({})
    assert size_of(tmp_path) == 0
    fill(tmp_path, range(10, 20))
    writer.put(keys_of([0])[0], value_of(0))
    writer.flush()
    assert_holds(writer, [0, *range(10, 20)])
    assert not writer.find(keys_of(range(1, 5))).present.any()


def test_readers_and_writers_run_beside_a_pruning_process(tmp_path):
    code = """
import time
print("ready")
while True:
    if FeatureStore(Path(sys.argv[1])).prune({NAME: keys_of(range(0, 400, 2))}):
        print("freed")
    time.sleep(0.005)  # leaves the lock to others
"""
    with child(code, tmp_path) as pruner:
        pruner.stdout.readline()
        for end in range(10, 130, 10):
            fill(tmp_path, range(end - 10, end))
            for _ in range(5):
                assert_holds(reopen(tmp_path), range(0, end, 2))
        assert pruner.stdout.readline() == "freed\n"


def test_a_collection_is_spared_while_another_host_reads_it(tmp_path, caplog):
    fill(tmp_path, range(5))
    code = """
import socket
socket.gethostname = lambda: "another host"
reader = reopen(sys.argv[1])
print("ready")
input()
"""
    with child(code, tmp_path) as reader:
        reader.stdout.readline()
        assert FeatureStore(tmp_path).prune({}) == 0
        assert "in use on another host" in caplog.text
    assert FeatureStore(tmp_path).prune({}) > 0


def test_other_files_are_left_alone(tmp_path):
    for path in tmp_path / "2024" / "1.data", tmp_path / "notes" / "v1.txt":
        path.parent.mkdir()
        path.write_text("mine")
    assert FeatureStore(tmp_path).prune({}) == 0
    assert size_of(tmp_path) == 8

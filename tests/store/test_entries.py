"""Putting entries in a collection, and reading them back."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from feeder._core.errors import DataError
from feeder._store import collection as collections
from feeder._store import files, rows, snapshot
from feeder._store.store import FeatureStore
from tests.support.stores import NAME, assert_holds, fill, keys_of, reopen, value_of

DTYPES = ["?", "u1", "i2", "i4", "u8", "f2", "f4", "f8", "c16", ml_dtypes.bfloat16]
SHAPES = [(), (0,), (1,), (7,), (3, 0), (3, 9), (2, 3, 5)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_come_back_exactly_and_read_only(tmp_path, dtype):
    arrays = [(np.random.default_rng(0).random(shape[::-1]) * 90) for shape in SHAPES]
    arrays = [np.asarray(array).astype(dtype).T for array in arrays]
    keys, writer = keys_of(range(len(arrays))), reopen(tmp_path)
    for key, array in zip(keys, arrays, strict=True):
        writer.put(key, array)
    early = [writer.get(key) for key in keys]
    writer.flush()
    found = reopen(tmp_path).find(keys)
    for index, array in enumerate(arrays):
        for read in early[index], found.read(index):
            assert (read.dtype, read.shape) == (array.dtype, array.shape)
            assert read.tobytes() == array.tobytes()
            assert not read.flags.writeable
    assert found.lengths.tolist() == [1, 0, 1, 7, 0, 9, 5]
    assert len(set(found.checksums.tolist())) == len(arrays)
    assert writer.find(keys_of([0, 99, 0])).scalars().tolist() == [arrays[0], 0, arrays[0]]


def test_find_tells_arrays_failures_and_gaps_apart(tmp_path):
    writer = fill(tmp_path, [0, 1])
    writer.put_failure(keys_of([2])[0], "trop court: é")
    writer.flush()
    found = reopen(tmp_path).find(keys_of([3, 2, 1, 0]))
    assert found.present.tolist() == [False, False, True, True]
    assert found.failed.tolist() == [False, True, False, False]
    assert [found.failure(i) for i in range(3)] == [None, "trop court: é", None]
    assert (found.dtype, found.inner_shape) == (np.float32, (4,))
    for index, reason in enumerate(["feeder prepare", "trop court"]):
        with pytest.raises(DataError, match=reason):
            found.read(index)


def test_mismatched_arrays_and_other_objects_are_refused(tmp_path):
    writer = fill(tmp_path, [0])
    for bad in np.array(["a"]), np.zeros((1, 1, 1, 1)), None:
        with pytest.raises(DataError, match="Cannot store"):
            writer.put(keys_of([1])[0], bad)
    writer.put(keys_of([1])[0], np.ones((5, 2), ">i2"))
    writer.flush()
    found = writer.find(keys_of([0, 1]))
    assert found.read(1).tolist() == [[1, 1]] * 5
    for name in "dtype", "inner_shape":
        with pytest.raises(DataError, match="differ"):
            getattr(found, name)


def test_reading_creates_nothing(tmp_path):
    collection = reopen(tmp_path / "store")
    found = collection.find(keys_of([1]))
    collection.flush()
    assert (found.present.any(), found.dtype, collection.get(keys_of([1])[0])) == (0, None, None)
    assert FeatureStore(tmp_path / "store").usage() == []
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(
    os.name == "nt" or os.geteuid() == 0, reason="permissions are not enforced here"
)
def test_a_read_only_store_can_be_read(tmp_path):
    fill(tmp_path, range(3))
    for path in [*(tmp_path / NAME).iterdir(), tmp_path / NAME]:
        path.chmod(0o555)
    assert_holds(reopen(tmp_path), range(3))
    with pytest.raises(DataError, match="Cannot write"):
        fill(tmp_path, [4])


def test_the_first_value_stays_but_an_array_replaces_a_failure(tmp_path):
    late = reopen(tmp_path)
    first, second = keys = keys_of([0, 1])
    early = fill(tmp_path, [0])
    early.put_failure(second, "out of memory")
    early.flush()
    late.put(first, value_of(0, author=7))
    late.put(second, value_of(1))
    late.flush()
    early.put_failure(second, "again")
    early.flush()
    for collection in early, late, reopen(tmp_path):
        assert_holds(collection, [0, 1])
    assert early.find(keys).checksums.tolist() == late.find(keys).checksums.tolist()


def test_keys_with_one_hash_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "hash_rows", lambda keys: rows.hash_rows(keys) % np.uint64(2))
    collection = fill(tmp_path, range(20))
    assert_holds(collection, range(20))
    assert not collection.find(keys_of(range(20, 30))).present.any()


def test_threads_read_what_they_put_while_flushes_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(collections, "FLUSH_BYTES", 40_000)
    collection = reopen(tmp_path)

    def work(number):
        collection.put(keys_of([number])[0], value_of(number))
        return np.array_equal(collection.get(keys_of([number])[0]), value_of(number))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(400)))
    collection.flush()
    assert_holds(reopen(tmp_path), range(400))


def test_a_flush_happens_on_a_timer_and_its_error_is_not_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(collections, "FLUSH_SECONDS", 0)
    (tmp_path / "file").touch()
    good, bad = reopen(tmp_path), reopen(tmp_path / "file")
    before = set(threading.enumerate())
    for collection in good, bad:
        collection.put(keys_of([0])[0], value_of(0))
    for thread in set(threading.enumerate()) - before:
        if isinstance(thread, threading.Timer):
            thread.join()
    assert_holds(reopen(tmp_path), [0])
    with pytest.raises(DataError, match="Cannot write"):
        bad.flush()


def test_short_runs_share_files_and_full_segments_are_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SEGMENT_BYTES", 10_000)
    for number in range(50):
        fill(tmp_path, [number])
    assert len(list(tmp_path.glob("*/*.data"))) == 3
    assert len(list(tmp_path.glob("*/*"))) < 10
    assert_holds(reopen(tmp_path), range(50))


def test_a_newer_format_is_refused(tmp_path):
    fill(tmp_path, [0])
    (tmp_path / NAME / "v1.txt").rename(tmp_path / NAME / "v2.txt")
    for action in lambda: reopen(tmp_path), lambda: FeatureStore(tmp_path).prune({}):
        with pytest.raises(DataError, match=r"format 2.*Upgrade"):
            action()


def test_format_1_keeps_its_bytes(tmp_path):
    collection = reopen(tmp_path)
    collection.put(keys_of([5])[0], np.arange(6, dtype=np.int16).reshape(2, 3))
    collection.flush()
    values = np.arange(6, dtype="<i2").tobytes()
    assert (tmp_path / NAME / "1.data").read_bytes() == values.ljust(64, b"\0")
    assert (tmp_path / NAME / "1.table").read_bytes().hex() == (
        "0200000000000000050000000000000000000000000000000100000090bbb3a2"
        "07000200010000000200000003000000a2673be264d8a981ff6625abe9f9a11b"
    )

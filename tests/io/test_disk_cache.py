"""The size limit, sharing and integrity of the disk cache."""

import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from feeder._io.disk_cache import DiskCache

MB = 2**20


def entries(folder):
    return list(folder.glob("data-v1/*/*"))


def used(folder):
    return sum(path.stat().st_size for path in entries(folder))


def fill(folder, first):
    cache = DiskCache(folder, MB)
    for number in range(first, first + 300):
        cache.write(str(number), bytes(8000))


def change_counts(folder, started, stop):
    """Stands for the other processes of a host, whose folders fill and become empty."""
    counts = DiskCache(folder)._sizes
    started.set()
    while not stop.is_set():
        for count in (1, 0) * 1000:
            counts[::2] = count


def test_an_entry_is_made_once_for_all_users(tmp_path):
    first = DiskCache(tmp_path).get("key", lambda: [b"ab", b"c"])
    assert DiskCache(tmp_path).get("key", pytest.fail) == first
    assert first.read_bytes() == b"abc"


@pytest.mark.parametrize("size", [4000, 300_000])
def test_the_limit_holds_and_is_used(tmp_path, size):
    cache = DiskCache(tmp_path, MB)
    for number in range(3 * MB // size):
        cache.write(str(number), data := os.urandom(size))
        assert cache.read(str(number)) == data
    assert MB - 3 * size - 30_000 < used(tmp_path) <= MB
    assert cache._evicted_bytes > MB
    assert cache.is_too_small


def test_processes_share_one_limit(tmp_path):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(fill, [tmp_path] * 2, [0, 1000]))
    assert 0.8 * MB < used(tmp_path) < 1.1 * MB


def test_eviction_works_while_another_process_changes_the_counts(tmp_path):
    cache, context = DiskCache(tmp_path, 50_000), get_context("spawn")
    cache.write("first", b"a")
    started, stop = context.Event(), context.Event()
    other = context.Process(target=change_counts, args=(tmp_path, started, stop))
    other.start()
    try:
        assert started.wait(60)
        for number in range(500):
            cache.write(str(number), bytes(8000))
            assert cache.has(str(number))
    finally:
        stop.set()
        other.join()
    assert cache.is_too_small


def test_an_entry_above_the_limit_is_kept_until_the_next(tmp_path):
    cache = DiskCache(tmp_path, MB)
    assert cache.get("large", lambda: [bytes(2 * MB)]).exists()
    small = cache.get("small", lambda: [b"a"])
    assert entries(tmp_path) == [small]


@pytest.mark.parametrize("damage", [lambda data: bytes(len(data)), lambda data: data[:-1]])
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    cache = DiskCache(tmp_path, MB)
    cache.write("key", b"some audio")
    (path,) = entries(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read("key") is None


def test_the_folder_may_be_removed_while_it_is_in_use(tmp_path):
    cache = DiskCache(tmp_path, MB)
    for round in range(2):
        shutil.rmtree(tmp_path / "data-v1", ignore_errors=True)
        for number in range(3):
            cache.write(f"{round} {number}", bytes(300_000))
    assert cache.has("1 2")
    assert used(tmp_path) <= MB


def test_a_folder_that_cannot_be_written_gives_one_warning(tmp_path, caplog):
    (tmp_path / "data-v1").touch()
    cache = DiskCache(tmp_path, MB)
    cache.write("a", b"a")
    cache.write("b", b"b")
    assert cache.read("a") is None
    assert caplog.text.count("data_cache_mb") == 1

"""The store survives killed processes, full disks, concurrent writers and damaged files."""

import os
from contextlib import ExitStack

import numpy as np
import pytest

from feeder._store.snapshot import DamagedEntryError
from feeder._store.store import FeatureStore
from tests.support.stores import NAME, assert_holds, child, fill, keys_of, reopen, value_of

ENDLESS_WRITER = """
for start in range(int(sys.argv[2]), 10**9, 10):
    fill(sys.argv[1], range(start, start + 10))
    print(start + 10)
    if start % 30 == 0:
        FeatureStore(Path(sys.argv[1])).prune({NAME: keys_of(range(1, start + 10))})
        fill(sys.argv[1], [0])
"""
CONCURRENT_WRITER = """
print("ready")
input()
for start in range(0, 100, 10):
    numbers = range(start, start + 10)
    found = fill(sys.argv[1], numbers, int(sys.argv[2])).find(keys_of(numbers))
    print(*found.checksums)
"""
FULL_DISK = """
import resource
from feeder._core.errors import DataError
collection = fill(sys.argv[1], range(10))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_001, resource.RLIM_INFINITY))
for number in range(10, 400):
    collection.put(keys_of([number])[0], eval(sys.argv[2]))
try:
    collection.flush()
except DataError as error:
    print(error)
assert_holds(collection, range(10))
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
collection.put(keys_of([400])[0], value_of(400))
"""


def test_a_killed_writer_or_pruner_loses_nothing_that_was_flushed(tmp_path):
    done = 0
    for lines in 1, 4, 6:
        with child(ENDLESS_WRITER, tmp_path, done) as process:
            for _ in range(lines):
                done = int(process.stdout.readline())
        collection = reopen(tmp_path)
        assert_holds(collection, range(1, done))
        assert not collection.find(keys_of(range(done + 100))).damaged().any()


def test_concurrent_writers_all_use_the_value_that_stays(tmp_path):
    with ExitStack() as stack:
        writers = [
            stack.enter_context(child(CONCURRENT_WRITER, tmp_path, author)) for author in range(3)
        ]
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            print(file=writer.stdin, flush=True)
        seen = [list(map(int, writer.stdout.read().split())) for writer in writers]
    found = reopen(tmp_path).find(keys_of(range(100)))
    assert found.present.all()
    assert not found.damaged().any()
    assert seen == [found.checksums.tolist()] * 3
    assert FeatureStore(tmp_path).prune({NAME: keys_of(range(100))}) == 0


@pytest.mark.skipif(os.name == "nt", reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize("value", ["value_of(number)", "1.5"], ids=["in a segment", "in the table"])
def test_a_full_disk_is_explained_and_the_work_goes_on(tmp_path, value):
    with child(FULL_DISK, tmp_path, value) as process:
        message = process.stdout.read()
        assert process.wait() == 0
    assert str(tmp_path) in message
    assert "Free some space" in message
    collection = fill(tmp_path, [401])
    assert_holds(collection, [*range(10), 400, 401])  # 400 was flushed by the normal exit
    assert not collection.find(keys_of(range(402))).damaged().any()


def test_damage_names_its_place(tmp_path):
    fill(tmp_path, [0, 1])
    with (tmp_path / NAME / "1.data").open("r+b") as file:
        file.seek(140)
        file.write(b"oops")
    collection = reopen(tmp_path)
    with pytest.raises(DamagedEntryError, match=r"1\.data is damaged.*offset 128"):
        collection.get(keys_of([1])[0])
    collection.put(keys_of([1])[0], value_of(1))
    assert np.array_equal(collection.get(keys_of([1])[0]), value_of(1))
    collection.flush()
    assert_holds(collection, [0, 1])


@pytest.mark.parametrize("name", ["1.data", "1.table"])
@pytest.mark.parametrize("damage", ["flip", "cut", "zero"])
def test_damage_never_gives_wrong_values_and_is_fixed_by_putting_again(tmp_path, name, damage):
    numbers, noticed = range(12), 0
    for seed in range(15):
        random, folder = np.random.default_rng(seed), tmp_path / str(seed)
        fill(folder, numbers)
        content = bytearray((folder / NAME / name).read_bytes())
        at = int(random.integers(len(content))) if seed else 0
        if damage == "flip":
            content[at] ^= 1 << int(random.integers(8))
        else:
            content[at : at + 200 if damage == "zero" else None] = bytes(200 * (damage == "zero"))
        (folder / NAME / name).unlink()
        (folder / NAME / name).write_bytes(content)
        found = reopen(folder).find(keys_of(numbers))
        lost = ~found.present | found.damaged()
        for number in found.present.nonzero()[0]:
            if lost[number]:
                with pytest.raises(DamagedEntryError):
                    found.read(number)
            else:
                assert np.array_equal(found.read(number), value_of(number))
        assert lost.sum() <= {"flip": 1, "zero": 5, "cut": 12}[damage]
        noticed += lost.any()
        fill(folder, lost.nonzero()[0].tolist())
        assert_holds(reopen(folder), numbers)
    assert noticed >= 10


def test_a_row_seen_half_written_is_loaded_later(tmp_path):
    fill(tmp_path, range(3))
    with (tmp_path / NAME / "1.table").open("r+b", buffering=0) as file:
        whole = file.read()
        file.seek(70)
        file.write(bytes(20))
        reader = reopen(tmp_path)
        assert reader.find(keys_of(range(3))).present.tolist() == [True, False, True]
        file.seek(0)
        file.write(whole)
    reader.refresh()
    assert_holds(reader, range(3))

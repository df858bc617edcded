"""Atomic writes and cached arrays."""

import errno
import os

import numpy as np
import pytest

from feeder._core.errors import DataError
from feeder._io.cache_files import cached_arrays, write_atomically


def test_arrays_are_built_once_and_again_when_damaged(tmp_path):
    wanted = {
        "strided": np.arange(24, dtype=np.int16).reshape(4, 6).T[::2],
        "scalar": np.array(2.5),
        "empty": np.empty((0, 3), np.float32),
    }
    builds = []

    def check():
        arrays = cached_arrays(tmp_path / "new/tokens", lambda: builds.append(1) or wanted)
        assert arrays.keys() == wanted.keys()
        for name, array in arrays.items():
            np.testing.assert_array_equal(array, wanted[name], strict=True)
            assert array.flags.aligned
            assert not array.flags.writeable

    check()
    check()
    assert len(builds) == 1
    (path,) = tmp_path.rglob("*.arrays")
    path.write_bytes(path.read_bytes().replace(np.float64(2.5).tobytes(), bytes(8)))
    check()
    assert len(builds) == 2


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "speakers.txt"
    write_atomically(path, b"first")
    write_atomically(path, b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(DataError, match=r"speakers\.txt: No space left"):
        write_atomically(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")

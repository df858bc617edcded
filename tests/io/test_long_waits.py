"""A call that waits for a file can be seen from another thread."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from feeder._core import waits
from feeder._io.source import open_file
from tests.support.processes import PATIENCE


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("size", [-1, 2])
def test_a_read_from_a_silent_pipe_is_named_until_it_returns(tmp_path, monkeypatch, size):
    monkeypatch.setattr(waits, "LONG_SECONDS", 0)
    os.mkfifo(pipe := tmp_path / "list.txt")

    def is_named():
        return str(pipe) in [wait.path for wait in waits.long_waits()]

    with ThreadPoolExecutor(1) as thread, pipe.open("r+b", buffering=0) as writer:
        file = open_file(pipe)
        data, deadline = thread.submit(file.read, size), time.monotonic() + PATIENCE
        while not is_named():
            assert time.monotonic() < deadline
        writer.write(b"ab")
    with file:
        assert (data.result(), is_named()) == (b"ab", False)

"""Waiting for a lock that another process holds."""

import signal
import socket
import sys

import pytest

from feeder._io import locks
from feeder._io.cache_files import locked
from tests.support.logs import when_logged
from tests.support.models import Project
from tests.support.processes import Process

HOLD = """
import sys, threading
from pathlib import Path
from feeder._io.cache_files import locked
with locked(Path(sys.argv[1])):
    print("holding")
    threading.Event().wait()
"""
PREPARE = """
import sys
from feeder._cli import main
from feeder._io import locks
locks.QUIET_SECONDS = 0.05
main(["prepare", sys.argv[1]])
"""


def test_a_wait_names_the_holder_and_ends_when_it_dies(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(locks, "QUIET_SECONDS", 0.05)
    with Process([sys.executable, "-c", HOLD, tmp_path]) as holder:
        holder.expect("holding")
        with when_logged("Waiting", holder.kill), locked(tmp_path, "index my corpus"):
            assert holder.popen.wait() is not None
    (message,) = caplog.messages
    assert f"to index my corpus: process {holder.pid} on {socket.gethostname()} holds" in message
    assert str(tmp_path / "lock") in message


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_one_ctrl_c_stops_a_preparation_that_waits_for_the_store(tmp_path):
    project = Project(tmp_path, 4)
    config = project.configure(train={"mel": {"store": True}})
    (stored,) = project.stream().builder.stored
    with locked(stored.collection.folder), Process([sys.executable, "-c", PREPARE, config]) as job:
        job.expect("Waiting for")
        job.popen.send_signal(signal.SIGINT)
        assert job.wait() == 130, job.log
    assert "Traceback" not in job.log

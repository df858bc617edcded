"""A daemon outlives the processes of users' functions, and they do not outlive it."""

import os
import signal
import sys

import pytest

from feeder import FeederError
from tests.support.batches import numpy_loader, real_ids
from tests.support.corpora import clip_id, write_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")

MODULE = f"""
import ctypes, subprocess

def crash(clip, generator):
    if clip.id == "{clip_id(7)}":
        ctypes.string_at(0)
    return [1]

def block(clip, generator):
    subprocess.Popen(["sleep", "1000"])
    print("blocking")
    ctypes.PyDLL(None).pause()  # it holds the GIL
"""


@pytest.fixture
def daemon(tmp_path, corpus, start):
    def stream(name):
        field = {"kind": "function", "function": f"mine:{name}"}
        return {"batch_size": 4, "fields": {"made": field}}

    (tmp_path / "mine.py").write_text(MODULE)
    streams = {name: stream(name) for name in ("crash", "block")}
    plain = {"batch_size": 4, "fields": {"tokens": {"kind": "tokens"}}}
    config = write_config(tmp_path, corpus, server={"workers": 1}, plain=plain, **streams)
    return start(config, start_new_session=True)


def test_a_crash_reaches_its_trainer_and_ctrl_c_ends_the_rest_quietly(daemon):
    with numpy_loader(daemon.address, "crash") as loader:
        with pytest.raises(FeederError, match=f"'{clip_id(7)}' failed: mine:crash crashed"):
            list(loader)
        assert loader.fetch([clip_id(8)])["made"].tolist() == [[1]]
    daemon.expect(r'mine.py", line \d+ in crash')
    with numpy_loader(daemon.address, "plain") as loader:
        assert len(real_ids(loader)) == 60
    os.killpg(daemon.pid, signal.SIGINT)
    assert daemon.wait() == 0  # which waits for every process that shares its output
    assert "Traceback" not in daemon.log


def test_a_hang_spares_other_streams_and_a_killed_daemon_leaves_no_process(daemon):
    with numpy_loader(daemon.address, "block", timeout=0.1) as loader:
        while "blocking" not in daemon.log:
            with pytest.raises(FeederError):
                next(iter(loader))
        with numpy_loader(daemon.address, "plain") as other:
            assert len(real_ids(other)) == 60
        assert "has not returned" not in daemon.log
        daemon.popen.kill()
    # This waits for the end of the output, which the function's process and its child hold open.
    assert daemon.wait() == -signal.SIGKILL

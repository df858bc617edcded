"""A file that does not answer is named, delays no other stream, and cannot keep a process alive."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from feeder import DataError
from feeder._server.process_pool import count_processes
from feeder._wire.refresh_rounds import START_EPOCH
from tests.support.batches import numpy_loader, run, unbroken
from tests.support.corpora import clip_id, make_corpus, write_config
from tests.support.processes import PATIENCE, Daemon, Process, feeder
from tests.support.wire import RawClient, await_status, status

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)

# As on a hard NFS mount, open() does not return, even for a signal, while `PATH.hangs` exists.
HANGING_OPEN = r"""
#include <stdio.h>
int access(const char *, int), usleep(unsigned), openat(int, const char *, int, ...);
int open(const char *path, int flags, int mode) {
    char marker[5000];
    snprintf(marker, sizeof marker, "%s.hangs", path);
    while (access(marker, 0) == 0) usleep(10000);
    return openat(-100, path, flags, mode);
}
int open64(const char *path, int flags, int mode) { return open(path, flags, mode); }
"""

# Build processes import this too.
IMPATIENT = """
from feeder._core import waits
waits.LONG_SECONDS = waits.FIRST_WARNING_SECONDS = 0.3
waits.CHECK_SECONDS = 0.1
from feeder._server import handler, signals
signals._GRACE_SECONDS, signals._MAX_GRACE_SECONDS = 0.3, 1000
handler.MAX_CLIENTS = 12
from feeder._server import build_process
build_process._LOAD_SECONDS = 0.3
from feeder._collate import read_ahead
read_ahead._SLOW = float("inf")
import os
if os.environ.get("READS_AHEAD"):
    read_ahead._SLOW = read_ahead._FAST = -1
    read_ahead._READS_IN_FLIGHT = 2
"""

WORKERS = 1
CLIP = f"nfs/{clip_id(3)}"
HANG = r"The file \S+nfs/wavs/003.wav has not answered for \d+ s"


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hanging")
    command = ["cc", "-shared", "-fPIC", "-w", "-xc", "-o", folder / "open.so", "-"]
    subprocess.run(command, input=HANGING_OPEN, text=True, check=True)
    (folder / "sitecustomize.py").write_text(IMPATIENT)
    return {"LD_PRELOAD": str(folder / "open.so"), "PYTHONPATH": str(folder)}


def configure(folder, workers=WORKERS):
    for name in ("nfs", "local"):
        (folder / name).mkdir()
    corpora = {name: make_corpus(folder / name, 8) for name in ("nfs", "local")}
    fields = {"audio": {"kind": "waveform", "sample_rate": 22_050}}
    streams = {name: {"corpora": [name], "fields": fields, "batch_size": 8} for name in corpora}
    return write_config(folder, corpora, server={"workers": workers, "queue_mb": 8}, **streams)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("corpora")


@pytest.fixture(scope="module")
def daemon(folder, env):
    with Daemon(configure(folder), env=env) as daemon:
        yield daemon


@contextmanager
def hanging(folder, name=CLIP):
    (marker := folder / f"{name}.hangs").touch()
    try:
        yield
    finally:
        marker.unlink()


def await_storage_error(client):
    deadline = time.monotonic() + PATIENCE
    while not (error := client.ask("hello")["storage_error"]):
        assert time.monotonic() < deadline
    return error


def check_end_during_hang(daemon, folder):
    with hanging(folder), RawClient(daemon.address) as client:
        client.send("want", epoch=client.epoch("nfs", seed=6), step=0, rank=0)
        await_storage_error(client)
        daemon.popen.terminate()
        assert daemon.wait() == 0


def check_hang_and_recovery(daemon, folder):
    expected = [unbroken(daemon.address, name) for name in ("nfs", "local")]
    with ThreadPoolExecutor(1) as trainer, numpy_loader(daemon.address, "nfs", seed=1) as loader:
        with hanging(folder):
            seen = trainer.submit(run, loader)
            daemon.expect(HANG)
            assert len(unbroken(daemon.address, "local", seed=2)) == len(expected[1])
            assert "003.wav has not answered" in status(daemon.address)["storage_errors"][0]
            assert not seen.done()
        assert seen.result() == unbroken(daemon.address, "nfs", seed=1)
    assert not await_status(daemon.address, lambda s: not s["storage_errors"])["bad_clips"]


def test_a_hang_is_named_changes_no_batch_and_stops_no_other_stream(daemon, folder):
    check_hang_and_recovery(daemon, folder)


def test_so_it_is_on_a_read_ahead_thread(tmp_path, env):
    with Daemon(configure(tmp_path), env=env | {"READS_AHEAD": "1"}) as daemon:
        check_hang_and_recovery(daemon, tmp_path)
        check_end_during_hang(daemon, tmp_path)


@pytest.mark.skipif(not count_processes(17), reason="build processes need two cores")
def test_so_it_is_in_a_build_process(tmp_path, env):
    with Daemon(configure(tmp_path, workers=17), env=env) as daemon:
        check_hang_and_recovery(daemon, tmp_path)
        with numpy_loader(daemon.address, "local") as loader:
            make_corpus(tmp_path / "nfs", 1, first=8)
            # A time in the future makes every scan open the list.
            os.utime(tmp_path / "nfs/list.txt", (time.time() + 3600,) * 2)
            loader.refresh()
            with hanging(tmp_path, "nfs/list.txt"):  # the processes scan at their next build
                assert unbroken(daemon.address, "local", seed=7)
                daemon.expect("list.txt has not answered")
                daemon.popen.terminate()
                assert daemon.wait() == 0


def test_the_trainers_error_and_the_status_command_name_the_file(daemon, folder):
    with hanging(folder), numpy_loader(daemon.address, "nfs", seed=3, timeout=2.5) as loader:
        with pytest.raises(DataError, match=HANG):
            run(loader)
        assert "003.wav has not answered" in feeder("status", daemon.address).stdout
    await_status(daemon.address, lambda status: not status["storage_errors"])


def test_any_number_of_waiting_clients_takes_few_threads_and_no_room(daemon, folder):
    def threads():
        return psutil.Process(daemon.pid).num_threads()

    def ask_for_batch(seed):
        client = clients.enter_context(RawClient(daemon.address))
        client.send("want", epoch=epoch | {"seed": seed}, step=0, rank=0)
        return client

    with RawClient(daemon.address) as client:
        epoch = client.epoch("nfs")
    unbroken(daemon.address, "local", seed=4)
    before = threads()
    with ExitStack() as clients, hanging(folder):
        first = ask_for_batch(100)
        await_storage_error(first)
        for client in [ask_for_batch(seed) for seed in range(101, 112)]:  # that is MAX_CLIENTS
            await_storage_error(client)
        await_status(daemon.address, lambda s: s["workers_busy"] == s["queue_reserved_bytes"] == 0)
        assert unbroken(daemon.address, "local", seed=5)
        assert "003.wav has not answered" in first.receive()["message"]
        assert threads() <= before + 2 * WORKERS + 2  # a planner and the spare may have started
    await_status(daemon.address, lambda status: not status["storage_errors"])


def test_a_refresh_that_hangs_is_named_and_lets_other_jobs_start(daemon, folder):
    def refresh(client, stream, epoch):
        keys = {"seed": 0, "epoch": epoch, "world_size": 2, "rank": 0, "trainer": "a"}
        client.send("refresh", edition=client.epoch(stream)["edition"], **keys)

    with RawClient(daemon.address) as stuck, RawClient(daemon.address) as other:
        with hanging(folder):
            os.utime(folder / CLIP)
            refresh(stuck, "nfs", 1)
            assert "003.wav has not answered" in await_storage_error(stuck)
            refresh(other, "local", START_EPOCH)
            assert other.receive()["type"] == "opened"
        assert stuck.receive()["info"]["clips"] == 8


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_ends_a_start_that_hangs(tmp_path, env, name):
    config = configure(tmp_path)
    # The first is opened by an indexing thread, and the second by the main thread.
    file = CLIP if name == "SIGTERM" else "nfs/list.txt"
    command = [sys.executable, "-m", "feeder", "serve", config, "--bind", "tcp://127.0.0.1:*"]
    with hanging(tmp_path, file), Process(command, env) as daemon:
        daemon.expect(f"{file} has not answered")
        daemon.popen.send_signal(getattr(signal, name))
        assert daemon.wait() == 0
    assert "Traceback" not in daemon.log

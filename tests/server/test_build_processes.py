"""A daemon with many workers builds in several processes, and behaves like any other daemon."""

import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from feeder import DaemonError, FeederError
from feeder._core.keys import DEFAULT_CLIENT, make_keys
from feeder._server import process_pool
from tests.support.batches import numpy_loader, run, unbroken
from tests.support.corpora import clip_id, make_corpus, write_config
from tests.support.processes import PATIENCE, Daemon
from tests.support.wire import status

WORKERS = 17
PROCESSES = process_pool.count_processes(WORKERS)
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not PROCESSES, reason="build processes need Linux and two cores"
)

FUNCTIONS = """
import os, numpy, psutil

def build_processes():
    lineage = psutil.Process(), *psutil.Process().parents()
    return [each for each in lineage if "_server.build_process" in str(each.cmdline())]

def builder(clip, rng):
    return numpy.array([each.pid for each in build_processes()[-1:]] or [0])

def large(clip, rng):
    return numpy.arange(200_000) + len(clip.text)

def fatal(clip, rng):
    if clip.id.endswith("003.wav"):
        build_processes()[-1].kill()
    return numpy.zeros(1)

def faulty(clip, rng):
    raise ValueError("a typo")
"""

FREEZES_ON_SIGUSR1 = """
import ctypes, signal, sys
if module := sys.modules.get("feeder._server.build_process"):
    module._FROZEN_SECONDS = 5
    signal.signal(signal.SIGUSR1, lambda *_: ctypes.PyDLL(None).pause())  # with the GIL
"""


def stream(function=None, **settings):
    audio = {"kind": "waveform", "sample_rate": 16_000}
    fields = {"tokens": {"kind": "tokens"}, "audio": audio}
    if function:
        fields["value"] = {"kind": "function", "function": f"user_functions:{function}"}
    return {"fields": fields, "batch_size": 2} | settings


STREAMS = {"train": stream()} | {name: stream(name) for name in ("builder", "large", "faulty")}


def configure(folder, server, functions=FUNCTIONS, **streams):
    (folder / "user_functions.py").write_text(functions)
    corpus = make_corpus(folder, 32)
    server = {"workers": WORKERS, "queue_mb": 64} | server
    return write_config(folder, corpus, server=server, **streams)


def build_processes(daemon):
    children = psutil.Process(daemon.pid).children()
    return [child for child in children if "_server.build_process" in str(child.cmdline())]


def builders(address, **options):
    """Returns the ids of the processes that build an epoch's batches. The daemon's own is 0."""
    with numpy_loader(address, "builder", **options) as loader:
        return {int(pid) for batch in loader for pid in batch["value"].flat}


def assert_all_end(processes):
    deadline = time.monotonic() + PATIENCE
    for process in processes:
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            psutil.wait_procs([process], timeout=0.1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("build_processes")


@pytest.fixture(scope="module")
def many(folder):
    with Daemon(configure(folder, {}, **STREAMS, fatal=stream("fatal"))) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def expected(folder, many):
    """The batches of a private daemon, whose workers are always threads."""
    return {name: unbroken(folder / "config.toml", name) for name in ("train", "large")}


@pytest.mark.parametrize(
    ("workers", "cores", "count"), [(16, 64, 0), (17, 64, 3), (64, 64, 8), (256, 4, 4), (64, 1, 0)]
)
def test_the_number_of_processes_follows_workers_and_cores(monkeypatch, workers, cores, count):
    monkeypatch.setattr(process_pool, "usable_cores", lambda: cores)
    assert process_pool.count_processes(workers) == count


def test_batches_are_the_same_and_the_status_is_one_daemons(many, expected, transport):
    for name, batches in expected.items():  # a `large` batch does not fit in its block
        assert unbroken(many.address, name, prefetch=32) == batches
    found = status(many.address)
    assert (found["workers"], found["queue_capacity_bytes"]) == (WORKERS, 64 * 2**20)
    assert found["streams"][0]["batches_built"] >= len(expected["train"])
    assert found["stage_seconds"]["features"] > 0


def test_eight_ranks_are_spread_evenly(many):
    def builders_of(rank):
        return builders(many.address, rank=rank, world_size=8, prefetch=1)

    pids = [pid for rank in range(8) for pid in builders_of(rank)]
    counts = [pids.count(process.pid) for process in build_processes(many)]
    assert (len(pids), sum(counts), len(counts)) == (8, 8, PROCESSES)
    assert max(counts) - min(counts) <= 1


def test_two_jobs_share_builds(many):
    before = status(many.address)
    assert unbroken(many.address, seed=5) == unbroken(many.address, seed=5)
    after = status(many.address)
    built = after["streams"][0]["batches_built"] - before["streams"][0]["batches_built"]
    assert built <= after["batches_sent"] - before["batches_sent"] - 8


def test_fetch_works_and_a_functions_error_reaches_the_trainer(many):
    with numpy_loader(many.address) as loader:
        assert loader.fetch([clip_id(7)]).ids == [clip_id(7)]
    with pytest.raises(FeederError, match=r"user_functions:faulty raised ValueError\('a typo'\)"):
        unbroken(many.address, "faulty")


def test_an_unreadable_clip_is_logged_once_and_listed_until_it_is_back(many, folder):
    file = folder / clip_id(9)
    file.rename(hidden := folder / "hidden")
    try:
        with numpy_loader(many.address, seed=6) as loader:
            assert sum(batch.repeated.sum() for _ in range(2) for batch in loader) == 2
        assert [clip["id"] for clip in status(many.address)["bad_clips"]] == [clip_id(9)]
    finally:
        hidden.rename(file)
    assert len(many.expect("cannot read the clip")) == 1
    unbroken(many.address, seed=7)
    assert status(many.address)["bad_clips"] == []


def test_a_batch_that_kills_its_process_fails_alone_and_processes_are_replaced(many, expected):
    first = {process.pid for process in build_processes(many)}
    with numpy_loader(many.address, "fatal", prefetch=1) as fatal, ThreadPoolExecutor(1) as thread:
        failure = thread.submit(run, fatal)
        with numpy_loader(many.address, prefetch=32) as loader:
            while not failure.done():
                loader.set_epoch(0)
                assert run(loader) == expected["train"]
        with pytest.raises(DaemonError, match=r"`fatal` failed twice, .* with SIGKILL"):
            failure.result()
    many.expect("with SIGKILL.* Starting another build process", 2)
    deadline = time.monotonic() + PATIENCE
    for seed in range(100, sys.maxsize):
        pids = builders(many.address, seed=seed, rank=seed % 4, world_size=4)
        assert 0 not in pids
        assert time.monotonic() < deadline
        if pids - first:
            break


def test_refresh_reaches_the_processes_and_old_runs_go_on(many, folder, expected):
    with numpy_loader(many.address) as old, numpy_loader(many.address, "builder") as loader:
        assert len(old) == len(loader) == 16
        make_corpus(folder, 8, first=32, letters="xyz")
        loader.refresh()
        batches = list(loader)
        assert len(batches) == 20
        assert all(batch["value"].all() for batch in batches)
        assert run(old) == expected["train"]


def test_the_daemon_builds_while_no_process_can_start_and_sigterm_ends_all(many, folder):
    shutil.move(folder / "list.txt", folder / "gone.txt")
    for process in build_processes(many):
        process.kill()
    many.expect("A build process cannot start: it has ended", PROCESSES)
    assert builders(many.address, seed=8) == {0}

    # No process may run other code than the daemon has imported.
    (folder / "user_functions.py").write_text(FUNCTIONS + "# edited")
    many.expect(r"A build process cannot start: \S+user_functions.py has changed")
    shutil.move(folder / "gone.txt", folder / "list.txt")
    children = psutil.Process(many.pid).children(recursive=True)
    many.popen.send_signal(signal.SIGTERM)
    assert many.wait() == 0
    assert_all_end(children)
    assert "Traceback" not in many.log


def test_with_keys_a_frozen_process_is_replaced_and_sigkill_ends_all(tmp_path, start, expected):
    make_keys(tmp_path / "keys", [DEFAULT_CLIENT])
    server = {"keys": "keys", "shared_memory": False}
    config = configure(tmp_path, server, FUNCTIONS + FREEZES_ON_SIGUSR1, **STREAMS)
    daemon = start(config, bind=f"ipc://{tmp_path}/s")
    frozen, *others = build_processes(daemon)
    frozen.send_signal(signal.SIGUSR1)
    # So many requests reach every process.
    with numpy_loader(daemon.address, "large", keys=tmp_path / "keys", prefetch=32) as loader:
        assert run(loader) == expected["large"]
    daemon.expect(r"Timeout(?s:.*)user_functions.py(?s:.*)Starting another build process")
    children = build_processes(daemon)
    assert frozen not in children
    assert len(children) == PROCESSES
    assert set(others) < set(children)

    descendants = psutil.Process(daemon.pid).children(recursive=True)
    others[0].suspend()  # so it cannot notice anything itself
    daemon.kill()
    assert_all_end(descendants)

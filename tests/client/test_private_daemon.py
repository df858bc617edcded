"""The daemon that a Loader starts for itself when it is given settings."""

import sys
import time
from pathlib import Path

import psutil
import pytest

from feeder import DaemonError, SettingsError
from feeder._client.distributed import find_host_ranks
from feeder._core.cores import usable_cores
from tests.support.batches import numpy_loader, run, unbroken
from tests.support.corpora import STREAMS, settings
from tests.support.processes import PATIENCE, Process
from tests.support.wire import status


def private_daemons(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if "feeder._server.private" in str(child.cmdline())]


def address_of(loader):
    return loader._get_session()._daemon.address


def test_a_file_or_a_dict_starts_a_daemon_that_ends_with_the_loader(config, corpus, daemon):
    for source in (config, str(config), settings(corpus, **STREAMS)):
        with numpy_loader(source) as loader:
            assert run(loader) == unbroken(daemon.address)
            assert len(private_daemons()) == 1
        assert private_daemons() == []


def test_it_ends_when_the_trainer_is_killed_though_a_child_lives_on(config):
    script = f"""
import os, sys, feeder
loader = feeder.Loader({str(config)!r}, output="numpy")
next(iter(loader))
if not hasattr(os, "fork") or os.fork():
    print("address", loader._get_session()._daemon.address)
sys.stdin.read()
"""
    with Process([sys.executable, "-c", script], stdin=-1) as trainer, trainer.popen.stdin:
        (address,) = trainer.expect(r"address (\S+)")
        (private,) = private_daemons(trainer.pid)
        trainer.kill()
        deadline = time.monotonic() + PATIENCE
        while private.is_running() and private.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            psutil.wait_procs([private], timeout=0.1)
    assert not address.startswith("ipc") or not Path(address.removeprefix("ipc://")).parent.exists()


def test_it_has_the_trainer_s_path_and_a_function_may_print(tmp_path, corpus, monkeypatch):
    (tmp_path / "loud.py").write_text(
        "def upper(text):\n    print(text)\n    return text.upper()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    train = {"recipe": "tts", "text_function": "loud:upper"}
    with numpy_loader(settings(corpus, train=train)) as loader:
        assert loader.info["symbols"] == ["<pad>", *"ABCDEFGH"]


@pytest.mark.parametrize(
    "names",
    [
        ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
        ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE"),
    ],
)
def test_each_launcher_says_how_many_ranks_share_this_host(monkeypatch, names):
    for name, value in zip(names, "584", strict=True):
        monkeypatch.setenv(name, value)
    assert find_host_ranks().total == 4


def test_it_takes_its_rank_s_share_once_that_is_known(corpus, monkeypatch):
    with numpy_loader(settings(corpus, server={"workers": 9, "queue_mb": 400})) as loader:
        assert loader.info
        assert status(address_of(loader))["workers"] == 9
        for name, value in {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}.items():
            monkeypatch.setenv(name, value)
        assert len(run(loader)) == 2
        found = status(address_of(loader))
    assert (found["workers"], found["queue_capacity_bytes"]) == (2, 100 * 2**20)


def test_the_ranks_that_one_slurm_task_spawns_share_its_cores(corpus, monkeypatch):
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_TASKS_PER_NODE": "1"}
    for name, value in (slurm | {"RANK": "1", "WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    with numpy_loader(settings(corpus) | {"server": {"queue_mb": 400}}) as loader:
        assert loader.info
        found = status(address_of(loader))
    assert found["workers"] == max(usable_cores() // 2, 1)
    assert found["queue_capacity_bytes"] == 200 * 2**20


def test_a_module_in_the_current_folder_shadows_nothing(tmp_path, config, monkeypatch):
    (tmp_path / "queue.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert len(unbroken(config)) == 15


def test_it_falls_back_to_tcp_where_no_socket_file_fits(tmp_path, config, daemon, monkeypatch):
    (deep := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setenv("TMPDIR", str(deep))
    with numpy_loader(config) as loader:
        assert run(loader) == unbroken(daemon.address)
        assert address_of(loader).startswith("tcp://127.0.0.1:")
    assert list(deep.iterdir()) == []


def test_its_errors_and_its_death_reach_the_trainer(config, corpus):
    with pytest.raises(SettingsError, match="If it lists a corpus, `feeder init`"):
        unbroken(corpus)
    with pytest.raises(SettingsError, match="unknown setting `recipie`"):
        unbroken(settings(corpus, train={"recipie": "tts"}))
    with numpy_loader(config, timeout=None) as loader:
        assert loader.info
        private_daemons()[0].kill()
        with pytest.raises(DaemonError, match="private daemon ended with status"):
            run(loader)
        assert len(run(loader)) == 15
    assert private_daemons() == []

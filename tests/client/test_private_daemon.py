"""The daemon that a Loader starts for itself when it is given settings."""

import os
import shutil
import socket
import sys
import tempfile
import time

import psutil
import pytest

from feeder import DaemonError, SettingsError
from feeder._client import private_daemon
from feeder._client.distributed import find_host_ranks
from feeder._core.cores import usable_cores
from tests.support.batches import numpy_loader, run, unbroken
from tests.support.corpora import STREAMS, settings
from tests.support.processes import PATIENCE, Process
from tests.support.wire import status

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def private_daemons(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if "feeder._server.private" in str(child.cmdline())]


def address_of(loader):
    return loader._get_session()._daemon.address


def assert_ends(process):
    deadline = time.monotonic() + PATIENCE
    while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
        if time.monotonic() > deadline:
            process.kill()
            pytest.fail("The private daemon has outlived its trainer")
        psutil.wait_procs([process], timeout=0.1)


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
        trainer.expect("address")
        (private,) = private_daemons(trainer.pid)
        trainer.kill()
        assert_ends(private)


@linux_only
def test_it_ends_with_the_trainer_while_its_own_thread_holds_the_gil(tmp_path, corpus):
    (tmp_path / "stuck.py").write_text(
        "import ctypes, os\n"
        "def hold(text):\n"
        "    ctypes.PyDLL(None).system(b'echo holding in %d; sleep 999' % os.getpid())\n"
    )
    source = settings(corpus, train={"recipe": "tts", "text_function": "stuck:hold"})
    script = f"import feeder; len(feeder.Loader({source!r}, output='numpy'))"
    with Process([sys.executable, "-c", script], cwd=tmp_path) as trainer:
        (holder,) = trainer.expect(r"holding in (\d+)")
        (private,) = private_daemons(trainer.pid)
        assert int(holder) == private.pid
        trainer.kill()
        assert_ends(private)


@linux_only
def test_it_and_its_children_ignore_a_scheduler_s_warnings_from_their_start(tmp_path, corpus):
    """Python runs `sitecustomize` before any of Feeder's code."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal, sys\n"
        "def warn():\n"
        "    os.kill(os.getpid(), signal.SIGUSR1), os.kill(os.getpid(), signal.SIGUSR2)\n"
        "if len(sys.orig_argv) > 3:  # not the trainer\n"
        "    warn()\n"
    )
    (tmp_path / "warned.py").write_text(
        "import numpy, os, signal, sitecustomize\n"
        "def parent(clip, rng):\n"
        "    sitecustomize.warn()\n"
        "    os.kill(os.getppid(), signal.SIGUSR1), os.kill(os.getppid(), signal.SIGUSR2)\n"
        "    return numpy.array([os.getppid()])\n"
    )
    fields = {"parent": {"kind": "function", "function": "warned:parent"}}
    source = settings(corpus, train={"fields": fields, "batch_size": 8})
    script = f"""
import feeder, signal
with feeder.Loader({source!r}, output="numpy") as loader:
    parents = {{int(pid) for batch in loader for pid in batch["parent"].flat}}
    assert parents == {{loader._get_session()._daemon._process.pid}}
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
"""
    with Process([sys.executable, "-c", script], env={"PYTHONPATH": str(tmp_path)}) as trainer:
        assert trainer.wait() == 0, trainer.log
    assert trainer.log == ""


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


@pytest.mark.skipif(os.name != "posix", reason="needs ipc://")
@pytest.mark.parametrize("name", ["x" * 120, "missing"])
def test_it_falls_back_to_tcp_where_no_socket_file_can_be_made(tmp_path, name, monkeypatch):
    (deep := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(private_daemon, "_HAS_SOCKETS_WITHOUT_FILES", False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
    assert private_daemon._choose_address() == "tcp://127.0.0.1:*"
    assert list(deep.iterdir()) == []


@pytest.mark.skipif(os.name != "posix", reason="needs ipc://")
@pytest.mark.parametrize("without_files", [pytest.param(True, marks=linux_only), False])
def test_it_survives_a_cleaner_of_the_temporary_folder(config, daemon, monkeypatch, without_files):
    expected, folder = unbroken(daemon.address), tempfile.mkdtemp()
    monkeypatch.setattr(private_daemon, "_HAS_SOCKETS_WITHOUT_FILES", without_files)
    monkeypatch.setattr(tempfile, "tempdir", folder)
    monkeypatch.setenv("TMPDIR", folder)
    with numpy_loader(config) as loader:
        assert loader.info
        before = private_daemons()
        shutil.rmtree(folder)
        assert status(address_of(loader))["batches_sent"] == 0  # over a new connection
        loader.refresh()
        assert run(loader) == expected
        assert (private_daemons() == before) == without_files


@linux_only
def test_another_user_cannot_connect_to_it(config):
    if os.geteuid():
        pytest.skip("needs root, to act as another user")

    def first_byte(address, user):
        with socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(PATIENCE)
            os.seteuid(user)
            try:
                peer.connect(address.replace("ipc://@", "\0"))
            finally:
                os.seteuid(0)
            return peer.recv(1)

    with numpy_loader(config) as loader:
        assert first_byte(address_of(loader), user=65_534) == b""
        assert first_byte(address_of(loader), user=0) == b"\xff"  # ZeroMQ's greeting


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

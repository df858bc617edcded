"""A daemon in normal use: starting, serving, sharing builds and stopping."""

import signal
import socket
import sys
import time

import numpy as np
import psutil
import pytest

from feeder import DataError, SettingsError
from tests.support.batches import numpy_loader, run, unbroken
from tests.support.corpora import STREAMS, clip_id, make_corpus, write_config
from tests.support.processes import ROOT, Process, error_of, feeder
from tests.support.wire import RawClient, await_status, status

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and Unix sockets")


def test_batches_are_the_same_for_any_workers_queue_and_prefetch(tmp_path, corpus, daemon, start):
    for workers, queue_mb, prefetch in ((1, 1024, 1), (7, 1, 32)):
        server = {"workers": workers, "queue_mb": queue_mb}
        other = start(write_config(tmp_path, corpus, server=server, **STREAMS))
        for stream in ("train", "crops"):
            expected = unbroken(daemon.address, stream, epochs=2)
            assert unbroken(other.address, stream, epochs=2, prefetch=prefetch) == expected


def test_it_logs_where_it_listens_and_what_it_leaves_out(tmp_path, start):
    manifest = make_corpus(tmp_path, 10)
    (tmp_path / clip_id(3)).unlink()
    streams = {"train": {"recipe": "tts", "max_seconds": 0.8}, "dev": {"recipe": "tts"}}
    log = start(write_config(tmp_path, manifest, **streams)).log
    assert "Stream `train` uses 7 clips (0.00 hours) and leaves out 2\n" in log
    assert "2 longer than max_seconds" in log
    assert "Stream `dev` uses 9 clips (0.00 hours)\n" in log
    assert log.count("Feeder cannot use 1 of its 10 clips") == log.count(f"{manifest}:4: ") == 1


def test_a_clip_longer_than_the_budget_is_reported_at_the_start(tmp_path, corpus, start, caplog):
    served = start(write_config(tmp_path, corpus, train={"recipe": "tts", "batch_seconds": 0.9}))
    (count,) = served.expect(r"(\d+) clips are longer than batch_seconds = 0.9 and are left out")
    assert sum(len(ids) for _, _, ids, _ in unbroken(served.address)) == 60 - int(count) < 60
    unbroken(served.address, batch_seconds=0.5)
    assert "longer than batch_seconds=0.5 and are left out" in caplog.text
    with pytest.raises(SettingsError, match="every clip is longer than `batch_seconds"):
        unbroken(served.address, batch_seconds=0.01)


def test_server_py_and_client_py_work_unchanged(tmp_path):
    command = [sys.executable, "server.py", "--bind", "tcp://127.0.0.1:*"]
    with Process(command, cwd=ROOT) as server:
        (address,) = server.expect(r"Listening on (\S+)")
        with Process([sys.executable, "client.py", address, "--epochs", "3"], cwd=ROOT) as client:
            assert client.wait() == 0
            first, _, last = map(float, client.expect(r"loss (\d+\.\d+), [\d.]+ s spent waiting"))
    assert last < first / 2


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_ipc_and_a_clean_end_in_mid_epoch(tmp_path_factory, config, daemon, start, name):
    path = tmp_path_factory.mktemp("ipc") / "s"
    served = start(config, bind=f"ipc://{path}")
    with numpy_loader(served.address) as loader:
        assert run(loader) == unbroken(daemon.address)
        assert "already in use" in error_of(feeder("serve", config, "--bind", served.address))
        next(iter(loader))
        served.popen.send_signal(getattr(signal, name))
        assert served.wait() == 0
    assert served.log.endswith("Stopped\n")
    assert "Traceback" not in served.log
    assert not path.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="counts each thread's context switches")
def test_an_idle_daemon_never_wakes(tmp_path, corpus, start):
    served = start(write_config(tmp_path, corpus, server={"metrics": 0}))

    def wakeups():
        threads = psutil.Process(served.pid).threads()
        return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for thread in threads)

    def sleeps_for(seconds):
        before = wakeups()
        time.sleep(seconds)  # the span that is measured
        return wakeups() == before

    with numpy_loader(served.address) as loader:
        next(iter(loader))
        assert any(sleeps_for(1.5) for _ in range(10))


def test_an_error_in_a_worker_names_the_clip_and_the_daemon_goes_on(tmp_path, start):
    manifest = make_corpus(tmp_path, 8)
    served = start(write_config(tmp_path, manifest, train={"recipe": "tts", "unreadable": "raise"}))
    (tmp_path / clip_id(5)).write_text("gone wrong")
    with numpy_loader(served.address) as loader:
        with pytest.raises(DataError, match=r"Cannot read the clip 'wavs/005\.wav'"):
            run(loader)
        assert loader.fetch([clip_id(1)]).ids == [clip_id(1)]


def test_a_client_written_from_the_protocol_page_gets_the_loader_s_batch(daemon):
    with RawClient(daemon.address) as client, numpy_loader(daemon.address) as loader:
        assert client.ask("hello")["type"] == "welcome"
        epoch, expected = client.epoch(), next(iter(loader))
        assert client.ask("measure", epoch=epoch)["steps"] == len(loader)
        reply = client.ask("want", epoch=epoch, step=0, rank=0)
    assert reply["ids"] == expected.ids
    for (name, (dtype, shape)), frame in zip(reply["fields"], reply["frames"][:-1], strict=True):
        np.testing.assert_array_equal(np.frombuffer(frame, dtype).reshape(shape), expected[name])
    assert reply["frames"][-1] == bytes(len(expected.ids))


def test_jobs_near_one_position_share_builds(config, start):
    served = start(config)
    loaders = [numpy_loader(served.address, prefetch=2) for _ in range(4)]
    epochs = [iter(loader) for loader in loaders]
    for lead, epoch in enumerate(epochs):
        for _ in range(lead):
            next(epoch)
    assert len(list(zip(*epochs, strict=False))) == 12
    for loader in loaders:
        loader.close()
    found = await_status(served.address, lambda status: not status["workers_busy"])
    assert found["batches_sent"] >= 4 * 12
    assert found["streams"][0]["batches_built"] <= 15 + 2


def test_jobs_choose_the_same_replica_for_a_batch(config, start):
    addresses = [start(config).address for _ in range(2)]
    loaders = [numpy_loader(addresses, prefetch=1) for _ in range(4)]

    for loader in loaders:
        with loader:
            run(loader, 4)
    assert sum(status(each)["streams"][0]["batches_built"] for each in addresses) <= 1.5 * 61


def test_bad_input_gives_one_message(tmp_path, config, daemon):
    (tmp_path / "typo.toml").write_text("[server]\nwrokers = 2\n")
    (tmp_path / "precious").write_text("data")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        not_a_corpus = write_config(tmp_path, tmp_path / "precious")
        cases = {
            ("missing.toml",): "There is no file missing.toml",
            (
                "typo.toml",
            ): "typo.toml, [server]: unknown setting `wrokers`. Did you mean `workers`",
            (config, "--bind", f"tcp://127.0.0.1:{port}"): "is already in use. Stop the program",
            (config, "--bind", "5555"): "Write it like tcp://127.0.0.1:5555",
            (config, "--bind", "ipc://precious"): "precious",
            (config, "--replicas", "2"): "--replicas needs --ray",
            (not_a_corpus, "--bind", "tcp://127.0.0.1:*"): "The corpus `main`: ",
        }
        for arguments, message in cases.items():
            printed = error_of(feeder("serve", *arguments, cwd=tmp_path))
            assert message in printed
            assert printed.count("Error: ") == 1
    assert (tmp_path / "precious").read_text() == "data"
    with pytest.raises(SettingsError, match=r"no stream `trian`. Did you mean `train`"):
        unbroken(daemon.address, "trian")

"""A daemon with a low limit on open files, and one that cannot read its key folder."""

import contextlib
import os
import signal
import socket
import sys
import time
import urllib.request
from contextlib import ExitStack

import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from feeder import DaemonError
from feeder._core.endpoints import Endpoint
from feeder._core.keys import client_keys, make_keys
from feeder._server import authentication
from feeder._server.router import Router
from tests.support.batches import numpy_loader, run, unbroken
from tests.support.corpora import STREAMS, write_config
from tests.support.logs import when_logged
from tests.support.processes import PATIENCE, Daemon
from tests.support.wire import RawClient

LIMIT = 100
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def limited_daemon(config, **options):
    import resource

    return Daemon(
        config,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT // 2, LIMIT)),
        **options,
    )


def connect(address):
    endpoint = Endpoint.parse(address)
    peer = socket.socket(socket.AF_UNIX if endpoint.path else socket.AF_INET)
    peer.settimeout(PATIENCE)
    peer.connect(endpoint.path or (endpoint.host, endpoint.port))
    return peer


def once_admitted(loader):
    """The daemon learns a little later that others have left. Its refusals pace the loop."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(DaemonError):
            return run(loader)
    pytest.fail("The client was never admitted")


@linux_only
@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
def test_extra_clients_are_refused_while_the_others_are_served(tmp_path, corpus, daemon, scheme):
    expected, keys = unbroken(daemon.address), tmp_path / "keys" if scheme == "tcp" else None
    make_keys(tmp_path / "keys", ["trainer"])
    server = {"workers": 1, "metrics": 0} | ({"keys": "keys"} if keys else {})
    config = write_config(tmp_path, corpus, server=server, **STREAMS)
    bind = "tcp://127.0.0.1:*" if scheme == "tcp" else f"ipc://{tmp_path}/s"
    with limited_daemon(config, bind=bind) as served, ExitStack() as stack:
        first, late = (
            stack.enter_context(numpy_loader(served.address, keys=keys)) for _ in range(2)
        )
        if keys:  # a trainer waits for a key folder that is away
            away = keys.rename(tmp_path / "away")
            with when_logged("cannot check keys", lambda: away.rename(keys)):
                assert first.info
        assert first.info
        with ExitStack() as crowd:
            refusal = rf"may open only {LIMIT} files.*ulimit -n"  # so the soft limit was raised
            with pytest.raises(DaemonError, match=refusal):  # noqa: PT012
                for _ in range(LIMIT):
                    assert crowd.enter_context(numpy_loader(served.address, keys=keys)).info
            served.expect(refusal)
            with pytest.raises(DaemonError, match=refusal):
                run(late)

            # All of these are waiting when the daemon next looks.
            served.popen.send_signal(signal.SIGSTOP)
            burst = [crowd.enter_context(connect(served.address)) for _ in range(3 * LIMIT)]
            served.popen.send_signal(signal.SIGCONT)
            assert run(first) == expected
            with urllib.request.urlopen(served.expect(r"Metrics at (\S+)")[0]) as metrics:
                assert b"feeder_bad_clips 0" in metrics.read()
            while burst[0].recv(64):  # an extra connection that says nothing is closed
                pass
            assert psutil.Process(served.pid).num_fds() < LIMIT - 10
        assert once_admitted(late) == expected
        served.popen.terminate()
        assert served.wait() == 0
    assert "Traceback" not in served.log


@linux_only
def test_a_daemon_with_no_descriptor_left_makes_clients_wait(tmp_path, config):
    import resource

    with limited_daemon(config, bind=f"ipc://{tmp_path}/s") as served, ExitStack() as stack:
        early = stack.enter_context(RawClient(served.address))
        offer = early.ask("hello", borrow=True)["offer"]
        leases = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(LIMIT)]
        for lease in leases:
            lease.connect(f"\0feeder-{offer['socket']}")
        leases[-1].settimeout(PATIENCE)
        assert leases[-1].recv(1) == b""
        assert psutil.Process(served.pid).num_fds() < LIMIT - 10
        for lease in leases:
            lease.close()

        resource.prlimit(served.pid, resource.RLIMIT_NOFILE, (3, LIMIT))
        waiting = stack.enter_context(RawClient(served.address))
        served.expect("may open only 3 files")
        served.popen.send_signal(signal.SIGUSR1)
        served.popen.send_signal(signal.SIGUSR2)
        assert early.ask("hello")["type"] == "welcome"
        resource.prlimit(served.pid, resource.RLIMIT_NOFILE, (LIMIT, LIMIT))
        assert waiting.ask("hello")["type"] == "welcome"
    assert "Traceback" not in served.log


def handshake(address, folder):
    """Returns the status code of a handshake with the default client's keys."""
    keys = client_keys(folder)
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger = 0
        client.curve_publickey, client.curve_secretkey = keys.public.encode(), keys.secret.encode()
        client.curve_serverkey = keys.daemon.encode()
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        with client.get_monitor_socket(events) as monitor:
            client.connect(address)
            assert monitor.poll(PATIENCE * 1000)
            found = recv_monitor_message(monitor)
            client.disable_monitor()
    return 200 if found["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED else found["value"]


def test_keys_that_cannot_be_read_are_not_wrong_keys(tmp_path, monkeypatch, caplog):
    make_keys(folder := tmp_path / "keys", ["trainer"])
    (folder / "damaged.public").write_text("{")
    with contextlib.closing(Router("tcp://127.0.0.1:*", folder, insecure=False)) as router:
        away = folder.rename(tmp_path / "away")
        assert handshake(router.address, away) == 500
        away.rename(folder)
        for error in (OSError(5, os.strerror(5)), MemoryError()):

            def fail(_, error=error):
                raise error

            with monkeypatch.context() as patch:
                patch.setattr(authentication, "public_key", fail)
                assert handshake(router.address, folder) == 500
        assert "Refused" not in caplog.text
        assert handshake(router.address, folder) == 200
        (folder / "trainer.public").unlink()
        assert handshake(router.address, folder) == 400

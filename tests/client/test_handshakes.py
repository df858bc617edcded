"""Handshakes that fail for other causes than a wrong key, and a trainer without descriptors."""

import socket
import sys
import threading
from contextlib import closing, contextmanager, suppress

import pytest
import zmq

from feeder import DaemonError
from feeder._client import daemon_socket
from feeder._client.connection import Connection
from feeder._core.keys import client_keys, daemon_keys, make_keys
from feeder._wire import messages as wire
from feeder._wire.frames import decode_request, encode
from tests.support.processes import PATIENCE, Process
from tests.support.wire import Relay


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.setattr(daemon_socket, "_MAX_RETRY_SECONDS", 0.05)
    for name in ("ours", "theirs"):
        make_keys(tmp_path / name, ["trainer"])
    return tmp_path


@contextmanager
def encrypted_peer(folder, statuses=(), refusals=()):
    """Answers hellos and speaker requests, after these results of key checks and these refusals."""
    statuses, refusals = iter(statuses), iter(refusals)

    def serve():
        with router, handler, suppress(zmq.ContextTerminated):
            while True:
                readable = dict(zmq.zmq_poll([(router, zmq.POLLIN), (handler, zmq.POLLIN)]))
                if handler in readable:
                    asked = handler.recv_multipart()
                    handler.send_multipart([*asked[:2], next(statuses, b"200"), b"", b"", b""])
                if router in readable:
                    client, *frames = router.recv_multipart()
                    request = decode_request(frames)
                    reply = wire.SpeakersReply(["ann"], id=request.id)
                    if isinstance(request, wire.HelloRequest):
                        refusal = next(refusals, None)
                        reply = wire.ErrorReply("daemon", refusal) if refusal else wire.HelloReply()
                    router.send_multipart([client, encode(reply)])

    context = zmq.Context()
    context.linger = 0
    router, handler = context.socket(zmq.ROUTER), context.socket(zmq.REP)
    handler.bind("inproc://zeromq.zap.01")
    router.curve_server, router.curve_secretkey = True, daemon_keys(folder).secret.encode()
    port = router.bind_to_random_port("tcp://127.0.0.1")
    threading.Thread(target=serve, daemon=True).start()
    try:
        yield f"tcp://127.0.0.1:{port}"
    finally:
        context.term()


def connect(address, folder):
    return closing(Connection([address], client_keys(folder), PATIENCE))


def ask(connection):
    return connection.wait(connection.submit(wire.StatusRequest(), wire.SpeakersReply)).value.names


class DyingRelay(Relay):
    """Like a daemon that is killed again and again, when a client has sent more than `limit`."""

    def __init__(self, target, limit, times):
        self._limit, self.times = limit, times
        super().__init__(target)

    def _forward(self, source, sink):
        count = 0
        with suppress(OSError):
            is_client = source.getsockname() == self._listener.getsockname()
            while data := source.recv(65_536):
                count += len(data)
                if is_client and count > self._limit and self.times:
                    self.times -= 1
                    return self.cut()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
        return None


@pytest.mark.parametrize("limit", [11, 64, 266], ids=["greeting", "hello", "initiate"])
def test_a_cut_handshake_is_tried_again(keys, limit):
    with (
        encrypted_peer(keys / "ours") as address,
        DyingRelay(address, limit, times=12) as relay,
        connect(relay.address, keys / "ours") as connection,
    ):
        assert ask(connection) == ["ann"]
        assert not relay.times


def test_a_key_that_cannot_be_checked_is_tried_again(keys):
    with (
        encrypted_peer(keys / "ours", [b"500"] * 5) as address,
        connect(address, keys / "ours") as connection,
    ):
        assert ask(connection) == ["ann"]


def test_a_restart_with_other_keys_is_reported(keys):
    with (
        encrypted_peer(keys / "ours") as first,
        encrypted_peer(keys / "theirs") as second,
        Relay(first) as relay,
        connect(relay.address, keys / "ours") as connection,
    ):
        assert ask(connection) == ["ann"]
        relay._target = ("127.0.0.1", int(second.rpartition(":")[2]))
        relay.cut()
        with pytest.raises(DaemonError, match="another daemon's key folder"):
            ask(connection)


def test_a_full_daemon_refuses_a_new_client_and_is_waited_for_by_a_running_one(keys):
    with (
        encrypted_peer(keys / "ours", refusals=["No room.", None, *["No room."] * 3]) as address,
        Relay(address) as relay,
        connect(relay.address, keys / "ours") as connection,
    ):
        with pytest.raises(DaemonError, match="No room"):
            ask(connection)
        assert ask(connection) == ["ann"]
        relay.cut()
        assert ask(connection) == ["ann"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on open files")
def test_a_trainer_without_descriptors_is_told_so_and_can_go_on(daemon, config):
    script = f"""
import contextlib, os, resource, feeder
from feeder._client import dispatcher
dispatcher._OUTAGE_SECONDS = 0.1
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

def starved(spare, call):
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(spare):
        os.close(held.pop())
    try:
        print("served", call())
    except feeder.DaemonError as error:
        print(spare, error)
    for each in held:
        os.close(each)

loader = feeder.Loader({daemon.address!r}, output="numpy")
for spare in range(16):
    starved(spare, loader.__len__)
starved(9, feeder.Loader({str(config)!r}, output="numpy").__len__)
starved(16, loader.__len__)
"""
    with Process([sys.executable, "-c", script]) as trainer:
        assert trainer.wait() == 0, trainer.log
    assert trainer.log.count("too many open files to connect") == 17
    assert "served 15" in trainer.log

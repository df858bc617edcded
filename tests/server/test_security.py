"""Keys, encryption, and the limits on what a client may request."""

import os
import pickle
import random
import shutil
from contextlib import ExitStack

import msgpack
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from feeder import DaemonError, SettingsError
from feeder._wire import limits
from tests.support.batches import numpy_loader, run, unbroken
from tests.support.corpora import STREAMS, clip_id, write_config
from tests.support.damage import damage_value
from tests.support.logs import when_logged
from tests.support.processes import Daemon, error_of, feeder, free_address, patched_daemon
from tests.support.wire import RawClient, Relay, status_command


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    assert feeder("keygen", folder / "ours").returncode == 0
    assert feeder("keygen", folder / "ours", "eve", "leaver").returncode == 0
    assert feeder("keygen", folder / "theirs").returncode == 0
    (folder / "ours/eve.public").unlink()
    return folder


@pytest.fixture(scope="module")
def encrypted_daemon(keys, corpus):
    with Daemon(write_config(keys, corpus, server={"keys": "ours"}, **STREAMS)) as served:
        yield served


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "[::]"])
def test_a_public_address_needs_keys_or_insecure(config, host):
    message = error_of(feeder("serve", config, "--bind", f"tcp://{host}:*"))
    assert "open to other hosts" in message
    assert "--insecure" in message


def test_keygen_keeps_secrets_private_and_overwrites_nothing(keys):
    before = {path.name: path.read_bytes() for path in (keys / "theirs").iterdir()}
    assert sorted(before) == ["daemon.secret", "trainer.public", "trainer.secret"]
    assert b"secret" not in before["trainer.public"]
    if os.name == "posix":
        assert {path.stat().st_mode & 0o777 for path in keys.glob("*/*.secret")} == {0o600}
    assert "has keys for `trainer` already" in error_of(feeder("keygen", keys / "theirs"))
    assert "is not a valid client name" in error_of(feeder("keygen", keys / "theirs", "../up"))
    assert {path.name: path.read_bytes() for path in (keys / "theirs").iterdir()} == before


def test_a_listed_client_gets_the_same_batches_encrypted(
    tmp_path, keys, encrypted_daemon, daemon, transport
):
    secret = shutil.copy(keys / "ours/trainer.secret", tmp_path)
    with Relay(encrypted_daemon.address) as hidden, Relay(daemon.address) as plain:
        assert unbroken(hidden.address, keys=secret) == unbroken(plain.address)
    assert b"wavs/000.wav" in plain.seen
    assert b"wavs/" not in hidden.seen
    assert (
        status_command(encrypted_daemon.address, "--keys", keys / "ours")[0]["batches_sent"] >= 15
    )


@pytest.mark.parametrize(
    ("secret", "reason"),
    [
        ("ours/eve.secret", "does not list this client's key"),
        ("theirs/trainer.secret", "another daemon's key folder"),
        (None, "admits only clients with keys"),
    ],
)
def test_a_refused_client_is_told_why_and_does_not_time_out(keys, encrypted_daemon, secret, reason):
    for _ in range(5):
        with pytest.raises(DaemonError, match=reason):
            unbroken(encrypted_daemon.address, keys=secret and keys / secret)


def test_keys_for_a_daemon_that_has_none_and_files_that_are_no_keys(keys, daemon):
    for _ in range(5):
        with pytest.raises(DaemonError, match="uses no keys"):
            unbroken(daemon.address, keys=keys / "ours")
    for name, message in {"trainer.public": "wrong kind", "nobody.secret": "Cannot read"}.items():
        with pytest.raises(SettingsError, match=message):
            numpy_loader(daemon.address, keys=keys / "ours" / name)


def test_a_tunnel_with_no_daemon_yet_is_not_mistaken_for_a_refused_key(
    keys, encrypted_daemon, start
):
    address = free_address()
    with (
        Relay(address) as tunnel,
        when_logged("Waiting for a daemon", lambda: start(keys / "config.toml", bind=address)),
    ):
        assert len(unbroken(tunnel.address, keys=keys / "ours")) == 15


def test_removing_and_adding_a_client_needs_no_restart(keys, encrypted_daemon):
    assert unbroken(encrypted_daemon.address, keys=keys / "ours/leaver.secret")
    away = (keys / "ours/leaver.public").rename(keys / "away")
    with numpy_loader(encrypted_daemon.address, keys=keys / "ours/leaver.secret") as loader:
        with pytest.raises(DaemonError, match="does not list"):
            run(loader)
        away.rename(keys / "ours/leaver.public")
        assert len(run(loader)) == 15


def test_requests_past_the_limits_are_refused_while_a_trainer_goes_on(daemon, corpus):
    with RawClient(daemon.address) as client, numpy_loader(daemon.address) as loader:
        epoch = client.epoch()
        stream_version, position = epoch["edition"], {"step": 0, "rank": 0}
        elsewhere = stream_version | {
            "snapshot": stream_version["snapshot"] | {"corpora": ["../../config"]}
        }
        huge = {"world_size": limits.MAX_WORLD_SIZE + 1, "batch_size": 1}
        half = bytes(limits.MAX_REQUEST_BYTES // 2 + 1)
        path_as_audio = str(corpus.parent / "wavs/000.wav").encode()
        cases = [
            ("protocol version 99", "hello", [], {"version": 99}),
            ("Malformed", "shutdown", [], {}),
            ("header bytes", "hello", [], {"x": bytes(limits.MAX_HEADER_BYTES)}),
            ("1,024 frames", "hello", [b""] * 20_000, {}),
            ("67,108,864 bytes", "hello", [half, half], {}),
            ("world_size", "want", [], position | {"epoch": epoch | {"layout": huge}}),
            ("no step 15", "want", [], position | {"epoch": epoch, "step": 15}),
            ("for rank 1", "want", [], position | {"epoch": epoch, "rank": 1}),
            ("differ in data", "open", [], {"stream": "train", "edition": elsewhere}),
            ("has no clip", "fetch", [], {"edition": stream_version, "ids": [str(corpus)]}),
            (
                "Cannot read the audio",
                "infer",
                [path_as_audio],
                {"edition": stream_version, "items": [{"id": "a", "audio": 0}]},
            ),
            (
                "more than the limit of 4,096 MB",
                "fetch",
                [],
                {
                    "edition": client.epoch("vits")["edition"],
                    "ids": [clip_id(n) for n in range(60)] * 1000,
                },
            ),
        ]
        expected = unbroken(daemon.address)
        for message, type, frames, keys in cases:
            reply = client.ask(type, *frames, **keys)
            assert reply["type"] == "refusal"
            assert message in reply["message"]
        client.socket.send(pickle.dumps(print))
        assert "Malformed" in client.receive()["message"]
        assert run(loader) == expected


def test_a_frame_past_the_limit_ends_only_its_own_connection(daemon):
    with RawClient(daemon.address) as client, client.socket.get_monitor_socket() as monitor:
        client.ask("hello")
        client.send("hello", bytes(limits.MAX_REQUEST_BYTES + 1))
        while recv_monitor_message(monitor)["event"] != zmq.EVENT_DISCONNECTED:
            pass
        client.socket.disable_monitor()
    assert unbroken(daemon.address)


def test_too_many_open_requests_clients_or_bytes(config):
    """The daemon's workers are blocked, so that requests stay open."""
    patch = "BatchBuilder.build = lambda *_: threading.Event().wait()\n"
    patch += "handler.MAX_CLIENTS, handler.MAX_OPEN_BYTES = 3, 2**20"
    with patched_daemon(config, patch) as served, ExitStack() as stack:
        address = served.address
        clients = [stack.enter_context(RawClient(address)) for _ in range(4)]
        request = {"epoch": clients[0].epoch(), "step": 0, "rank": 0}
        for _ in range(limits.MAX_OPEN_REQUESTS):
            clients[0].send("want", **request)
        assert "Lower `prefetch`" in clients[0].ask("want", **request)["message"]
        assert "MB of requests" in clients[1].ask("want", bytes(2**20), **request)["message"]
        for client in clients[1:3]:
            client.send("want", **request)
            client.ask("hello")
        assert "3 clients at once" in clients[3].ask("want", **request)["message"]

        clients[0].send("goodbye")
        assert any(clients[3].ask("open", stream="train")["type"] == "opened" for _ in range(999))
        with pytest.raises(DaemonError, match="A worker may be stuck"):
            unbroken(address, timeout=1)
        served.popen.terminate()
        assert served.wait() == 0 or os.name != "posix"


def test_damaged_requests_never_fail_inside_the_daemon(config, start):
    served, rng = start(config), random.Random(0)
    with RawClient(served.address) as client:
        epoch = client.epoch(earlier=[[{"world_size": 2, "batch_size": 3}, 2]])
        stream_version = epoch["edition"]
        requests = [
            {"type": "want", "epoch": epoch, "step": 1, "rank": 0},
            {"type": "measure", "epoch": epoch},
            {"type": "open", "stream": "train", "edition": stream_version},
            {"type": "fetch", "edition": stream_version, "ids": ["wavs/000.wav"]},
            {"type": "infer", "edition": stream_version, "items": [{"id": "a", "text": "abc"}]},
        ]
        kinds = set()
        for id in range(1, 1500):
            request = damage_value(rng.choice(requests) | {"version": 1, "id": id}, rng)
            client.socket.send(msgpack.packb(request))
            kinds.add(client.receive()["type"])
    assert {"refusal", "built"} <= kinds
    assert "Traceback" not in served.log

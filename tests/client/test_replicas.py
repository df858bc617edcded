"""A Loader with replicas that are stuck, or that have other samples under the same names."""

import shutil
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import soundfile
import zmq
from msgspec.structs import replace

from feeder import DaemonError, MismatchError
from feeder._client import agreement, content_check, daemon_socket, dispatcher, loader, waiting
from feeder._client.content_check import ContentCheck, RunContent
from feeder._wire.content import UNREAD, UNREADABLE, encode_number
from tests.support.batches import numpy_loader, run, summary, unbroken
from tests.support.corpora import STREAMS, clip_id, write_config
from tests.support.logs import when_logged
from tests.support.processes import PATIENCE, Daemon
from tests.support.wire import Relay

pytestmark = pytest.mark.usefixtures("by_socket")


@contextmanager
def proxy(address, on_request=lambda header: True, on_reply=lambda header: header):
    """Relays one client's messages. It drops a request if `on_request` returns False."""

    def relay():
        with front, back, suppress(zmq.ContextTerminated):
            while True:
                readable = dict(zmq.zmq_poll([(front, zmq.POLLIN), (back, zmq.POLLIN)]))
                if front in readable:
                    client, *frames = front.recv_multipart()
                    if on_request(msgpack.unpackb(frames[0])):
                        back.send_multipart(frames)
                if back in readable:
                    header, *frames = back.recv_multipart()
                    header = msgpack.packb(on_reply(msgpack.unpackb(header)))
                    front.send_multipart([client, header, *frames])

    context = zmq.Context()
    context.linger = 0
    front, back = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    port = front.bind_to_random_port("tcp://127.0.0.1")
    back.connect(address)
    threading.Thread(target=relay, daemon=True).start()
    try:
        yield f"tcp://127.0.0.1:{port}"
    finally:
        context.term()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(dispatcher, "_OVERDUE_SECONDS", 0.05)
    monkeypatch.setattr(daemon_socket, "_PING_SECONDS", 0.05)
    monkeypatch.setattr(waiting, "_FIRST_WARNING_SECONDS", 0.1)


CALLS = {
    "open": lambda each: each.info,
    "speakers": lambda each: each.info,
    "measure": len,
    "want": lambda each: list(map(summary, each.largest())),
    "fetch": lambda each: summary(each.fetch([clip_id(1)])),
    "infer": lambda each: summary(each.infer(["abc"])),
    "refresh": lambda each: (each.refresh(), each.state_dict()),
}


@pytest.mark.parametrize("kind", CALLS)
def test_every_kind_of_request_fails_over(daemon, kind, impatient, monkeypatch, caplog):
    monkeypatch.setattr(loader, "SPEAKERS_PER_REPLY", 1)
    stuck = {}

    def passes(name):  # The replica that is asked first never answers that kind of request.
        return lambda header: header["type"] != kind or stuck.setdefault(kind, name) != name

    with (
        proxy(daemon.address, passes("a")) as a,
        proxy(daemon.address, passes("b")) as b,
        numpy_loader([a, b]) as replicated,
        numpy_loader(daemon.address) as plain,
    ):
        assert CALLS[kind](replicated) == CALLS[kind](plain)
    assert stuck
    assert "Asking another replica" in caplog.text


def test_a_slow_request_is_sent_to_each_replica_only_once(daemon, impatient):
    seen = []

    def hold(header):
        seen.append(header["type"])
        return header["type"] != "fetch"

    with (
        proxy(daemon.address, hold) as a,
        proxy(daemon.address, hold) as b,
        numpy_loader([a, b]) as each,
    ):
        next(iter(each))
        each._session._connection._timeout = 1
        with pytest.raises(DaemonError, match="No batch came"):
            each.fetch([clip_id(1)])
    assert seen.count("fetch") == 2


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_a_wait_without_a_deadline_is_logged_and_ends_with_ctrl_c(daemon, impatient):
    is_stuck = threading.Event()
    is_stuck.set()
    with (
        proxy(
            daemon.address,
            lambda header: header["type"] != "measure" or not is_stuck.is_set(),
            lambda header: header | {"waiting_for": "It reads a.wav."},
        ) as address,
        numpy_loader(address, timeout=None) as each,
    ):
        text = f"for the epoch's plan from {address}. {address} says: It reads a.wav."
        with when_logged(text, interrupt), pytest.raises(KeyboardInterrupt):
            len(each)
        is_stuck.clear()
        assert len(each) == 15


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def test_a_frozen_store_of_the_ranks_gives_an_error_and_the_same_round_can_be_joined_later(
    daemon, impatient, monkeypatch, caplog
):
    distributed = pytest.importorskip("torch.distributed")
    server = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with Relay(f"tcp://127.0.0.1:{server.port}") as relay:
        frozen = distributed.TCPStore("127.0.0.1", int(relay.address.rpartition(":")[2]))
        stores = [frozen]
        group = SimpleNamespace(
            get_world_size=lambda: 2,
            distributed_c10d=SimpleNamespace(_get_default_store=lambda: stores[-1]),
        )
        monkeypatch.setattr(agreement, "process_group", lambda: group)
        with numpy_loader(daemon.address, rank=0, world_size=2) as each:
            assert len(each)
            relay.silence()
            patient = each._store_agreement._arguments
            each._store_agreement._arguments = replace(patient, timeout=0.6)
            with pytest.raises(DaemonError, match=r"within 0.6 s from the store of torch"):
                each.refresh()
            assert "has waited" in caplog.text
            stores.append(server)
            each._store_agreement._arguments = patient
            each.refresh()
    assert server.check([f"feeder/0/{each._store_agreement._name}/refresh/1"])


# Other samples


@pytest.fixture(scope="module")
def other(tmp_path_factory, corpus):
    """A daemon whose clips have the same names and sizes, at half the volume."""
    folder = shutil.copytree(corpus.parent, tmp_path_factory.mktemp("other") / "corpus")
    for path in folder.glob("wavs/*"):
        samples, rate = soundfile.read(path, dtype="int16")
        soundfile.write(path, samples // 2, rate)
    with Daemon(write_config(folder, folder / corpus.name, **STREAMS)) as running:
        yield running


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        yield


def redirect(relay, daemon):
    """To the client, this is a restart at the same address."""
    relay._target = ("127.0.0.1", int(daemon.address.rpartition(":")[2]))
    relay.cut()


@pytest.mark.parametrize("kind", ["want", "fetch"])
def test_replicas_with_other_samples_are_refused(daemon, other, kind, monkeypatch):
    monkeypatch.setattr(content_check, "_SECONDS_FOR_ALL", 60)
    with (
        numpy_loader([daemon.address, other.address]) as each,
        pytest.raises(MismatchError, match="clips that were compared differ") as caught,
    ):
        CALLS[kind](each)
    assert daemon.address in str(caught.value)
    assert other.address in str(caught.value)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGSTOP")
def test_the_first_batch_waits_for_a_replica_that_is_slow_to_greet(daemon, other, monkeypatch):
    monkeypatch.setattr(content_check, "_SECONDS_FOR_ALL", 60)
    other.popen.send_signal(signal.SIGSTOP)
    try:
        with (
            numpy_loader([daemon.address, other.address]) as each,
            when_logged("Waiting for a daemon", lambda: other.popen.send_signal(signal.SIGCONT)),
            pytest.raises(MismatchError, match="clips that were compared differ"),
        ):
            each.fetch([clip_id(1)])
    finally:
        other.popen.send_signal(signal.SIGCONT)


def test_a_daemon_that_restarts_with_other_samples_is_refused_until_it_is_put_right(daemon, other):
    expected = unbroken(daemon.address, epochs=1)
    with Relay(daemon.address) as relay, numpy_loader(relay.address) as each:
        contents = each._get_session()._connection._dispatcher._contents
        for _ in until(lambda: any(content.numbers for content in contents.values())):
            each.fetch([clip_id(1)])
        redirect(relay, other)
        with pytest.raises(MismatchError, match="now has different audio or arrays"):
            run(each)
        redirect(relay, daemon)
        seen = []
        for _ in until(seen.__len__):  # the Loader has yet to notice the restart
            with suppress(MismatchError):
                each.load_state_dict(each.state_dict())
                seen += run(each)
        assert seen == expected


def test_a_run_goes_on_without_a_replica_that_restarts_with_other_samples(
    daemon, other, caplog, monkeypatch
):
    monkeypatch.setattr(content_check, "_SECONDS_FOR_ALL", 60)
    expected = unbroken(daemon.address)
    with Relay(daemon.address) as relay, numpy_loader([relay.address, daemon.address]) as each:
        assert run(each) == expected
        redirect(relay, other)
        for _ in until(lambda: f"Not using the daemon at {relay.address}" in caplog.text):
            each.set_epoch(0)
            assert run(each) == expected
        each.set_epoch(0)
        assert run(each) == expected


def test_a_daemon_that_sends_no_content_is_used(daemon):
    asked = set()

    def without_content(header):
        asked.add(header["type"])
        return {key: value for key, value in header.items() if key != "content"}

    with proxy(daemon.address, on_reply=without_content) as old:
        assert unbroken([old, daemon.address], epochs=3) == unbroken(daemon.address, epochs=3)
    assert "built" in asked


def test_clips_that_are_unread_or_unreadable_neither_differ_nor_block_for_ever():
    one, two = encode_number(0.25), encode_number(0.5)
    content = RunContent()
    ContentCheck(0, False).update(content, "a", one + UNREADABLE + one, 0)

    def answer(*parts, at):
        check = ContentCheck(0, False)
        check.update(content, "b", "".join(parts), at)
        return check.is_passed, check.ask_at < np.inf, check.difference

    assert answer(UNREADABLE, two, encode_number(0.25 + 1e-6), at=0) == (True, False, "")
    assert answer(one, UNREAD, one, at=1) == (False, True, "")
    assert answer(one, UNREAD, one, at=3) == (True, True, "")
    assert answer(UNREAD * 3, at=3) == (False, True, "")
    assert answer(UNREAD * 3, at=31) == (True, True, "")
    assert answer(UNREADABLE * 3, at=0) == (True, True, "")
    assert answer(one, one, UNREAD, at=0) == (
        False,
        False,
        "1 of the 2 clips that were compared differ",
    )

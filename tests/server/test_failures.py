"""Makes real processes fail, and compares every batch with that of a run without failures."""

import signal
import sys

import pytest

from feeder import DaemonError, DataError, MismatchError
from tests.support.batches import numpy_loader, run, summary, unbroken
from tests.support.corpora import STREAMS, clip_id, make_corpus, write_config
from tests.support.logs import when_logged
from tests.support.processes import Daemon, Process, free_address, patched_daemon
from tests.support.wire import RawClient, Relay, await_status, status

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
# Batches of several megabytes, which do not fit in a socket buffer.
LARGE = {"stream": "vits", "batch_size": 30}


@pytest.fixture(scope="module")
def expected(daemon):
    return unbroken(daemon.address, "crops", epochs=3)


@pytest.fixture(scope="module")
def expected_large(daemon):
    return unbroken(daemon.address, epochs=4, **LARGE)


@pytest.fixture(scope="module")
def small_queue(tmp_path_factory, corpus):
    """A daemon with room for a few large batches."""
    folder = tmp_path_factory.mktemp("small_queue")
    with Daemon(write_config(folder, corpus, server={"queue_mb": 20}, **STREAMS)) as served:
        yield served


def run_with(loader, events, epochs=3):
    """`events` maps a count of batches to what happens after that many."""
    seen = []
    for _ in range(epochs):
        for batch in loader:
            seen.append(summary(batch))
            events.get(len(seen), lambda: None)()
    return seen


def test_a_killed_daemon_is_waited_for(config, start, expected, caplog, transport):
    first = start(config, bind=free_address())
    with (
        numpy_loader(first.address, "crops") as loader,
        when_logged("Waiting for a daemon", lambda: start(config, bind=first.address)),
    ):
        assert run_with(loader, {7: first.kill}) == expected
        assert "a daemon that was unreachable" in loader.stats()["verdict"]
        assert [each["transport"] for each in status(first.address)["trainers"]] == [transport]
    assert "loading continues" in caplog.text


def test_a_trainer_may_start_before_its_daemon(config, start, expected):
    address = free_address()
    with when_logged("Waiting for a daemon", lambda: start(config, bind=address)):
        assert unbroken(address, "crops", epochs=3) == expected


def test_past_the_timeout_it_says_what_it_tried_and_can_go_on(config, start, expected):
    served, never = start(config, bind=free_address()), free_address()
    with numpy_loader([served.address, never], "crops", timeout=5, prefetch=1) as loader:
        seen = [summary(next(iter(loader)))]
        state = loader.state_dict()
        served.kill()
        tried = rf"within 5 s. Tried {served.address} \(.*lost\); {never} \(nothing answers\)"
        with pytest.raises(DaemonError, match=tried):
            run(loader)
        start(config, bind=served.address)
        loader.load_state_dict(state)
        assert seen + run(loader, 3) == expected


def test_a_daemon_with_another_fingerprint_is_never_trained_on(
    tmp_path, corpus, config, start, expected, caplog
):
    other = write_config(tmp_path, corpus, crops=STREAMS["crops"] | {"crop_samples": 1024})
    right, wrong = start(config), free_address()
    with numpy_loader([wrong, right.address], "crops") as loader:
        assert loader.info
        start(other, bind=wrong)
        for _ in range(100):  # until the Loader has found the new daemon
            loader.set_epoch(0)
            assert run(loader, 3) == expected
            if "Not using the daemon" in caplog.text:
                break
        assert f"Not using the daemon at {wrong}" in caplog.text
        assert status(wrong)["batches_sent"] == 0
        right.kill()
        start(other, bind=right.address)
        with pytest.raises(MismatchError, match="differ in fields"):
            run(loader)


@pytest.mark.parametrize("failure", ["cut", "silence"])
def test_a_broken_connection_is_made_again(daemon, expected, failure, transport):
    with Relay(daemon.address) as relay, numpy_loader(relay.address, "crops") as loader:
        events = dict.fromkeys((3, 14, 15) if failure == "cut" else (14,), getattr(relay, failure))
        assert run_with(loader, events) == expected


@posix
def test_replicas_share_the_work_and_any_may_die_freeze_or_return(
    tmp_path, corpus, config, start, expected
):
    unshared = write_config(tmp_path, corpus, server={"shared_memory": False}, **STREAMS)
    a, b, c = (start(each, bind=free_address()) for each in (unshared, config, config))
    with numpy_loader([a.address, b.address, c.address], "crops", prefetch=6) as loader:
        assert run(loader, 3) == expected
        assert all(status(each.address)["batches_sent"] for each in (a, b, c))
        loader.set_epoch(0)
        events = {
            2: a.kill,
            9: lambda: b.popen.send_signal(signal.SIGSTOP),
            22: lambda: (b.popen.send_signal(signal.SIGCONT), c.kill()),
            34: lambda: (start(config, bind=a.address), b.kill()),
        }
        assert run_with(loader, events) == expected


def test_the_replica_with_the_fewest_open_requests_gets_the_next(
    config, daemon, start, expected, by_socket
):
    slow = start(config)
    with Relay(slow.address, bytes_per_second=300_000) as relay:
        assert unbroken([relay.address, daemon.address], "crops", epochs=3, prefetch=16) == expected
    assert 0 < status(slow.address)["batches_sent"] < len(expected) / 2


@posix
@pytest.mark.parametrize("failure", ["SIGKILL", "SIGSTOP", "pause"])
def test_a_trainer_that_dies_or_pauses_holds_up_no_other_and_leaks_nothing(
    small_queue, expected_large, failure, transport
):
    served, leased = small_queue, status(small_queue.address)["batches_lent"]
    script = f"""
import os, signal, threading, feeder._client.daemon_socket
feeder._client.daemon_socket.SUPPORTS_SHARED_MEMORY = {transport == "memory"}
loader = feeder.Loader({served.address!r}, output="numpy", prefetch=64, seed=9, **{LARGE})
next(iter(loader))
print("got one")
if {failure != "pause"}:
    os.kill(os.getpid(), signal.{failure})
threading.Event().wait()
"""
    with Process([sys.executable, "-c", script]) as trainer:
        trainer.expect("got one")
        assert unbroken(served.address, epochs=4, **LARGE) == expected_large
        if failure == "SIGSTOP":  # its batches stay reserved until another trainer needs the room
            trainer.popen.send_signal(signal.SIGCONT)
        found = await_status(served.address, lambda status: status["queue_reserved_bytes"] == 0)
    assert (found["batches_lent"] > leased) == (transport == "memory")


def test_a_trainer_that_takes_nothing_cannot_fill_the_queue(tmp_path, corpus, daemon, start):
    served = start(write_config(tmp_path, corpus, server={"queue_mb": 10}, **STREAMS))
    with RawClient(served.address, rcvhwm=1, rcvbuf=4096) as stuck:
        epoch = stuck.epoch("vits", layout={"world_size": 1, "batch_size": 60}, seed=9)
        for number in range(200):
            stuck.send("want", epoch=epoch | {"number": number}, step=0, rank=0)
        await_status(served.address, lambda status: status["batches_sent"] > 1)
        assert unbroken(served.address, **LARGE) == unbroken(daemon.address, **LARGE)
        assert status(served.address)["batches_sent"] < 20
    await_status(served.address, lambda status: status["queue_reserved_bytes"] == 0)


def test_a_batch_larger_than_the_queue_is_served_with_one_warning(
    tmp_path, corpus, expected_large, start
):
    served = start(write_config(tmp_path, corpus, server={"queue_mb": 0.5}, **STREAMS))
    assert unbroken(served.address, epochs=2, **LARGE) == expected_large[:4]
    assert len(served.expect("more than queue_mb = 0.5")) == 1


def test_a_clip_that_turns_unreadable_keeps_the_ranks_in_step(tmp_path, start):
    served = start(write_config(tmp_path, make_corpus(tmp_path, 24)))
    ranks = [{"rank": rank, "world_size": 2} for rank in range(2)]
    intact = [batch for rank in ranks for batch in unbroken(served.address, epochs=2, **rank)]
    served = start(tmp_path / "config.toml")
    (tmp_path / clip_id(4)).unlink()

    batches = []
    for rank in ranks:
        with numpy_loader(served.address, **rank) as loader:
            batches += [*loader, *loader]
    for before, after in zip(intact, batches, strict=True):
        assert after.repeated.tolist() == [id == clip_id(4) for id in before[2]]
        assert (summary(after) == before) != after.repeated.any()
        assert after["mel"].any(axis=(1, 2)).all()
    assert len(served.expect("cannot read the clip 'wavs/004.wav'")) == 1
    assert [clip["id"] for clip in status(served.address)["bad_clips"]] == [clip_id(4)]


def test_a_replica_that_answers_but_delivers_nothing_is_avoided(config, daemon, expected):
    with patched_daemon(
        config, "BatchBuilder.build = lambda *_: threading.Event().wait()"
    ) as stuck:
        with numpy_loader([stuck.address, daemon.address], "crops") as loader:
            assert run(loader, 3) == expected
        assert status(stuck.address)["workers_busy"]


def test_after_a_temporary_error_a_loop_can_go_on_from_the_batch_that_failed(tmp_path, start):
    config = write_config(tmp_path, make_corpus(tmp_path, 40))
    expected, seen = unbroken(config), []
    served = start(config)
    with numpy_loader(served.address, timeout=4) as loader:
        seen.append(summary(next(batches := iter(loader))))
        (tmp_path / "wavs").rename(tmp_path / "away")
        with pytest.raises(DataError, match="disk is still mounted"):
            seen.extend(map(summary, batches))
        await_status(served.address, lambda s: not s["workers_busy"])
        (tmp_path / "away").rename(tmp_path / "wavs")
        loader.load_state_dict(loader.state_dict())
        assert seen + run(loader) == expected

"""Exactly `prefetch` batches stay requested, and taking one seldom wakes the receiving thread."""

import itertools
import threading
import weakref
from types import SimpleNamespace

import pytest

from feeder import DaemonError
from feeder._client import connection, session
from feeder._wire.messages import BatchRequest
from tests.support.batches import numpy_loader, run, unbroken
from tests.support.wire import await_status


def wait_until_sent(address, sent):
    """Wait until the daemon has sent exactly this many batches, and the trainer has them."""
    found = await_status(
        address, lambda now: now["batches_sent"] >= sent and not now["queue_reserved_bytes"]
    )
    assert found["batches_sent"] == sent


@pytest.mark.parametrize("prefetch", [1, 2, 5])
@pytest.mark.parametrize("short_step_seconds", [0, 3600])
def test_each_batch_taken_is_replaced(config, start, monkeypatch, prefetch, short_step_seconds):
    monkeypatch.setattr(session, "_SHORT_STEP_SECONDS", short_step_seconds)
    monkeypatch.setattr(session, "_UPCOMING_STEPS", 7)
    address = start(config).address
    with numpy_loader(address, prefetch=prefetch) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for taken in range(1, 2 * len(loader) + 3):
            next(batches)
            wait_until_sent(address, taken + prefetch)


@pytest.mark.parametrize(
    ("step_seconds", "polls", "wakes"), [(0.01, True, 0), (0.01, False, 3), (0.5, True, 8)]
)
def test_the_thread_is_woken_only_after_long_steps_or_when_it_is_late(
    monkeypatch, step_seconds, polls, wakes
):
    clock, woken = SimpleNamespace(now=0), []
    monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=lambda: clock.now))
    fake_connection = SimpleNamespace(wait=lambda pending: pending.step)
    fake_connection.wake = lambda: woken.append(fake_connection.on_wake())
    prefetcher = session.Prefetcher(
        fake_connection, lambda address: SimpleNamespace(is_answered=True, step=address.step), 4
    )

    def take(step):
        clock.now += step_seconds
        later = (session.BatchAddress(None, later, 0) for later in itertools.count(step + 1))
        assert prefetcher.take(session.BatchAddress(None, step, 0), lambda _: later) == step
        if polls:
            fake_connection.on_wake()

    take(0)
    take(1)
    woken.clear()
    for step in range(2, 11 - polls):
        take(step)
    assert len(woken) == wakes


@pytest.mark.parametrize("upcoming", [1, 2, 1000])
def test_the_number_of_upcoming_addresses_changes_no_batch(daemon, monkeypatch, upcoming):
    expected = unbroken(daemon.address, "crops", epochs=3)
    monkeypatch.setattr(session, "_UPCOMING_STEPS", upcoming)
    assert unbroken(daemon.address, "crops", epochs=3) == expected


def test_a_batch_is_freed_when_the_trainer_drops_it(config, start):
    address = start(config).address
    with numpy_loader(address) as loader:
        batches = iter(loader)
        next(batches)
        wait_until_sent(address, 5)
        held = weakref.ref(next(batches))
        assert held() is None


@pytest.mark.parametrize("thread", ["MainThread", "feeder-receiver"])
def test_closing_during_a_request_does_not_hang(daemon, monkeypatch, thread):
    """A signal handler may close it on the trainer's thread, and a finalizer on either thread."""
    loader, closed, encode = numpy_loader(daemon.address), threading.Event(), connection.encode

    def closing(request):
        if isinstance(request, BatchRequest) and threading.current_thread().name == thread:
            monkeypatch.undo()
            loader._session._connection.wake()
            loader.close()
            closed.set()
        return encode(request)

    monkeypatch.setattr(connection, "encode", closing)
    with pytest.raises(DaemonError, match="closed"):
        run(loader)
    assert closed.wait(60)


def test_a_loop_goes_on_after_ctrl_c_in_a_peek():
    cancelled, interrupts = [], []
    fake_connection = SimpleNamespace(
        wait=lambda pending: pending, wake=lambda: None, cancel=cancelled.append
    )

    def submit(address):
        if interrupts:
            raise interrupts.pop()
        return SimpleNamespace(is_answered=True, identity=object())

    def take(step):
        later = (session.BatchAddress(None, later, 0) for later in itertools.count(step + 1))
        return prefetcher.take(session.BatchAddress(None, step, 0), lambda _: later)

    prefetcher = session.Prefetcher(fake_connection, submit, 4)
    take(20)
    interrupts.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        take(0)
    assert len(cancelled) == 3
    assert take(21) not in cancelled

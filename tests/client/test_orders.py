"""Just `prefetch` batches are on order, though taking one seldom wakes the receiving thread."""

import itertools
import threading
import weakref
from types import SimpleNamespace

import pytest

from feeder import DaemonError
from feeder._client import connection
from feeder._client import prefetch as orders
from feeder._wire.messages import BatchRequest
from tests.support.batches import numpy_loader, run, unbroken
from tests.support.wire import await_status


def settle(address, sent):
    """Until the daemon has sent so many batches, and the trainer has them."""
    found = await_status(
        address, lambda now: now["batches_sent"] >= sent and not now["queue_reserved_bytes"]
    )
    assert found["batches_sent"] == sent


@pytest.mark.parametrize("prefetch", [1, 2, 5])
@pytest.mark.parametrize("quick_seconds", [0, 3600])
def test_each_batch_taken_is_replaced(config, start, monkeypatch, prefetch, quick_seconds):
    monkeypatch.setattr(orders, "_QUICK_SECONDS", quick_seconds)
    monkeypatch.setattr(orders, "_PLANNED_STEPS", 7)
    address = start(config).address
    with numpy_loader(address, prefetch=prefetch) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for taken in range(1, 2 * len(loader) + 3):
            next(batches)
            settle(address, taken + prefetch)


@pytest.mark.parametrize(
    ("step_seconds", "looks", "wakes"), [(0.01, True, 0), (0.01, False, 3), (0.5, True, 8)]
)
def test_the_thread_is_woken_only_after_long_steps_or_when_it_is_late(
    monkeypatch, step_seconds, looks, wakes
):
    clock, woken = SimpleNamespace(now=0), []
    monkeypatch.setattr(orders, "time", SimpleNamespace(monotonic=lambda: clock.now))
    thread = SimpleNamespace(wait=lambda call: call.step)
    thread.wake = lambda: woken.append(thread.chore())
    book = orders.Prefetcher(thread, lambda to: SimpleNamespace(is_answered=True, step=to.step), 4)

    def take(step):
        clock.now += step_seconds
        later = (orders.BatchAddress(None, later, 0) for later in itertools.count(step + 1))
        assert book.take(orders.BatchAddress(None, step, 0), lambda _: later) == step
        if looks:
            thread.chore()

    take(0)
    take(1)
    woken.clear()
    for step in range(2, 11 - looks):
        take(step)
    assert len(woken) == wakes


@pytest.mark.parametrize("planned", [1, 2, 1000])
def test_how_far_steps_are_planned_changes_no_batch(daemon, monkeypatch, planned):
    expected = unbroken(daemon.address, "crops", epochs=3)
    monkeypatch.setattr(orders, "_PLANNED_STEPS", planned)
    assert unbroken(daemon.address, "crops", epochs=3) == expected


def test_a_batch_is_freed_when_the_trainer_lets_go(config, start):
    address = start(config).address
    with numpy_loader(address) as loader:
        batches = iter(loader)
        next(batches)
        settle(address, 5)
        held = weakref.ref(next(batches))
        assert held() is None


@pytest.mark.parametrize("thread", ["MainThread", "feeder-receiver"])
def test_closing_amid_an_order_does_not_hang(daemon, monkeypatch, thread):
    """As a signal handler may on the trainer's thread, and a finalizer on either."""
    loader, closed, encode = numpy_loader(daemon.address), threading.Event(), connection.encode

    def closing(request):
        if isinstance(request, BatchRequest) and threading.current_thread().name == thread:
            monkeypatch.undo()
            loader._sessions._session._connection.wake()
            loader.close()
            closed.set()
        return encode(request)

    monkeypatch.setattr(connection, "encode", closing)
    with pytest.raises(DaemonError, match="closed"):
        run(loader)
    assert closed.wait(60)


def test_a_loop_goes_on_after_ctrl_c_in_a_peek():
    cancelled, interrupts = [], []
    thread = SimpleNamespace(wait=lambda call: call, wake=lambda: None, cancel=cancelled.append)

    def order(address):
        if interrupts:
            raise interrupts.pop()
        return SimpleNamespace(is_answered=True, own=object())

    def take(step):
        later = (orders.BatchAddress(None, later, 0) for later in itertools.count(step + 1))
        return book.take(orders.BatchAddress(None, step, 0), lambda _: later)

    book = orders.Prefetcher(thread, order, 4)
    take(20)
    interrupts.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        take(0)
    assert len(cancelled) == 3
    assert take(21) not in cancelled

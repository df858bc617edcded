"""The scheduler's rules, tested without sockets, threads or a real clock."""

import random

import pytest

from feeder._server.scheduler import (
    STALL_SECONDS,
    STUCK_SECONDS,
    BuildAction,
    Scheduler,
    SendAction,
)


def drain(scheduler, now=0.0):
    return list(iter(lambda: scheduler.next_action(now), None))


def started(scheduler, now=0.0):
    return [
        action.request.key for action in drain(scheduler, now) if isinstance(action, BuildAction)
    ]


def submit(scheduler, client, *keys, nbytes=10):
    return [scheduler.submit(client, priority, key, nbytes) for priority, key in enumerate(keys)]


def finish(scheduler, request, shareable=True):
    scheduler.finish(request.entry, f"batch {request.key}", shareable)


def test_trainers_take_turns_earliest_first():
    scheduler = Scheduler(capacity=1000, workers=5)
    for priority in (2, 0, 1):
        scheduler.submit("a", priority, f"a{priority}", 10)
    submit(scheduler, "b", "b0", "b1", "b2")
    assert started(scheduler) == ["a0", "b0", "a1", "b1", "a2"]


def test_prefetching_gives_way_to_a_trainer_with_nothing_in_flight():
    scheduler = Scheduler(capacity=30, workers=9)
    ahead = submit(scheduler, "a", "a0", "a1", "a2", "a3")
    assert started(scheduler) == ["a0", "a1", "a2"]
    (late,) = submit(scheduler, "b", "b0", nbytes=20)
    for request, expected in zip(ahead, ([], ["b0"]), strict=False):
        finish(scheduler, request)
        scheduler.release(request)
        assert started(scheduler) == expected
    assert late.blocked_by == "queue"


@pytest.mark.parametrize(("is_fast", "expected"), [(True, 8), (False, 2)])
def test_workers_have_builds_queued_only_while_builds_are_fast(is_fast, expected):
    scheduler = Scheduler(capacity=1000, workers=2)
    for priority in range(12):
        scheduler.submit("trainer", priority, priority, 10, is_fast=is_fast)
    assert (started(scheduler), scheduler.idle_workers) == (list(range(expected)), 0)


def test_a_spare_builds_for_other_streams_while_all_workers_are_stuck():
    scheduler = Scheduler(capacity=1000, workers=1)
    stuck = [scheduler.submit(rank, 0, f"a{rank}", 10, stream="a") for rank in range(2)]
    other = [scheduler.submit("b", n, f"b{n}", 10, stream="b") for n in range(3)]
    later = 10 + STUCK_SECONDS
    assert (started(scheduler, 10), scheduler.deadline) == (["a0"], later)
    (build,) = drain(scheduler, later)
    assert (build.request, build.on_spare) == (other[0], True)
    finish(scheduler, other[0])
    assert started(scheduler, later) == ["b1"]
    finish(scheduler, stuck[0])
    assert started(scheduler, later) == ["a1"]
    scheduler.release(other[0])
    finish(scheduler, other[1])
    assert started(scheduler, later) == []


def test_builds_that_hang_hold_no_worker_or_room_and_their_stream_gets_only_a_few():
    scheduler = Scheduler(capacity=30, workers=1)
    stuck = [scheduler.submit(rank, 0, f"a{rank}", 10, stream="a") for rank in range(50)]
    for request in stuck[:2]:
        assert started(scheduler) == [request.key]
        scheduler.set_aside(request.entry)
    assert (started(scheduler), scheduler.idle_workers, scheduler.reserved_bytes) == ([], 1, 0)
    other = [scheduler.submit("b", n, f"b{n}", 15, stream="b") for n in range(2)]
    for request in other:  # the clients that wait do not shrink its share of the queue
        assert started(scheduler) == [request.key]
        finish(scheduler, request)
    drain(scheduler)
    for request in other:
        scheduler.release(request)
    finish(scheduler, stuck[0])
    assert (started(scheduler), scheduler.reserved_bytes) == (["a2"], 20)


def test_the_builds_of_a_stream_that_hangs_take_at_most_one_queue_of_memory():
    scheduler = Scheduler(capacity=30, workers=9)
    first, _ = (scheduler.submit(rank, 0, f"a{rank}", 20, stream="a") for rank in range(2))
    scheduler.submit("b", 0, "b0", 20, stream="b")
    assert started(scheduler) == ["a0"]
    scheduler.set_aside(first.entry)
    assert started(scheduler) == ["b0"]


def test_nothing_is_queued_for_workers_while_a_slow_build_waits():
    scheduler = Scheduler(capacity=1000, workers=2)
    submit(scheduler, "slow", "s0", "s1", "s2")
    fast = [scheduler.submit("fast", n, f"f{n}", 10, is_fast=True) for n in range(3)]
    assert started(scheduler) == ["s0", "f0"]
    finish(scheduler, fast[0])
    assert started(scheduler) == ["s1"]


@pytest.mark.parametrize(("is_fast", "most"), [(True, 8), (False, 2)])
def test_more_fast_batches_may_be_on_their_way_to_a_trainer(is_fast, most):
    scheduler, sent = Scheduler(capacity=1000, workers=1), []
    for priority in range(12):
        request = scheduler.submit("trainer", priority, priority, 10, is_fast=is_fast)
        if started(scheduler):
            finish(scheduler, request)
            sent += [action.request for action in drain(scheduler)]
    assert len(sent) == most
    scheduler.release(sent[0])
    assert started(scheduler)[0] == most


def test_an_oversized_batch_runs_alone():
    scheduler = Scheduler(capacity=30, workers=9)
    (small,) = submit(scheduler, "a", "small")
    (huge,) = submit(scheduler, "b", "huge", nbytes=100)
    submit(scheduler, "c", "behind")
    assert started(scheduler) == ["small"]
    for request, expected in ((small, ["huge"]), (huge, ["behind"])):
        finish(scheduler, request)
        scheduler.release(request)
        assert started(scheduler) == expected
    assert scheduler.cached_bytes == 0


def test_a_stalled_trainer_loses_its_reservations_and_gets_no_more():
    scheduler = Scheduler(capacity=20, workers=9)
    stuck = submit(scheduler, "a", "a0", "a1", "a2")
    drain(scheduler)
    finish(scheduler, stuck[0])
    finish(scheduler, stuck[1])
    submit(scheduler, "b", "b0", "b1")
    assert started(scheduler, now=5) == []
    assert scheduler.deadline == 5 + STALL_SECONDS
    assert started(scheduler, now=scheduler.deadline) == ["b0"]
    assert stuck[2].blocked_by == "network"


def test_a_build_is_shared_and_cached_until_its_room_is_needed():
    scheduler = Scheduler(capacity=20, workers=9)
    requests = submit(scheduler, "a", "same") + submit(scheduler, "b", "same")
    assert started(scheduler) == ["same"]
    finish(scheduler, requests[0])
    requests += submit(scheduler, "c", "same")
    assert drain(scheduler) == [SendAction(request, "batch same") for request in requests]
    for request in requests:
        scheduler.release(request)
    assert (scheduler.reserved_bytes, scheduler.cached_bytes) == (0, 10)
    submit(scheduler, "a", "other", nbytes=15)
    assert started(scheduler) == ["other"]
    assert scheduler.cached_bytes == 0


def test_a_batch_with_a_substitute_is_built_again_for_each_trainer():
    scheduler = Scheduler(capacity=100, workers=9)
    first, second = submit(scheduler, "a", "same") + submit(scheduler, "b", "same")
    drain(scheduler)
    finish(scheduler, first, shareable=False)
    actions = drain(scheduler)
    assert [(type(action), action.request) for action in actions] == [
        (SendAction, first),
        (BuildAction, second),
    ]


@pytest.mark.parametrize("seed", range(100))
def test_any_sequence_of_events_keeps_the_bound_answers_all_and_leaks_nothing(seed):
    rng = random.Random(seed)
    capacity, workers = rng.choice([5, 40, 300]), rng.randint(1, 4)
    scheduler = Scheduler(capacity, workers, cache_sent=seed % 4 > 0)
    unanswered, sent, building = [], [], []

    def dispatch(now):
        for action in drain(scheduler, now):
            if isinstance(action, BuildAction):
                building.append(action.entry)
            else:
                assert action.result == action.request.key
                unanswered.remove(action.request)
                sent.append(action.request)
        entries = {*building, *(request.entry for request in sent + unanswered if request.entry)}
        assert scheduler.reserved_bytes == sum(entry.nbytes for entry in entries)
        assert scheduler.reserved_bytes + scheduler.cached_bytes <= capacity or len(entries) == 1
        assert len(building) <= workers

    def take(items):
        return items.pop(rng.randrange(len(items)))

    for tick in range(5000):
        event = rng.random()
        if event < 0.3 and tick < 300:
            key = rng.randint(1, 30)
            unanswered.append(scheduler.submit(rng.randrange(5), tick, key, key))
        elif event < 0.35 and unanswered and tick < 300:
            scheduler.release(take(unanswered))
        elif event < 0.7 and building:
            entry = take(building)
            scheduler.finish(entry, entry.key, shareable=rng.random() < 0.9)
        elif sent:
            scheduler.release(take(sent))
        dispatch(tick / 10)
        if tick >= 300 and not (unanswered or sent or building):
            break
    assert (unanswered, scheduler.reserved_bytes, scheduler.idle_workers) == ([], 0, workers)
    assert not scheduler._queues


def test_a_batch_waits_for_a_free_block_but_not_behind_a_stalled_trainer():
    scheduler = Scheduler(100, workers=2, has_free_block=lambda _: False)
    scheduler.submit("stalled", 1, "a", 10)
    scheduler.finish(scheduler.next_action(0).entry, "built")
    assert isinstance(scheduler.next_action(0), SendAction)
    scheduler.submit("other", 1, "b", 10)
    scheduler.submit("other", 2, "c", 10)
    assert scheduler.next_action(0) is None
    assert [scheduler.next_action(scheduler.deadline or 0).entry.key for _ in range(2)] == [
        "b",
        "c",
    ]

import random

import pytest

from feeder._server.scheduler import STALL_SECONDS, Build, Scheduler, Send


def drain(scheduler, now=0.0):
    return list(iter(lambda: scheduler.next(now), None))


def started(scheduler, now=0.0):
    return [action.claim.key for action in drain(scheduler, now) if isinstance(action, Build)]


def ask(scheduler, client, *keys, nbytes=10):
    return [scheduler.ask(client, order, key, nbytes) for order, key in enumerate(keys)]


def finish(scheduler, claim, shareable=True):
    scheduler.finish(claim.entry, f"batch {claim.key}", shareable)


def test_trainers_take_turns_earliest_first():
    scheduler = Scheduler(capacity=1000, workers=5)
    for order in (2, 0, 1):
        scheduler.ask("a", order, f"a{order}", 10)
    ask(scheduler, "b", "b0", "b1", "b2")
    assert started(scheduler) == ["a0", "b0", "a1", "b1", "a2"]


def test_working_ahead_gives_way_to_a_trainer_s_earliest():
    scheduler = Scheduler(capacity=30, workers=9)
    ahead = ask(scheduler, "a", "a0", "a1", "a2", "a3")
    assert started(scheduler) == ["a0", "a1", "a2"]
    (late,) = ask(scheduler, "b", "b0", nbytes=20)
    for claim, expected in zip(ahead, ([], ["b0"]), strict=False):
        finish(scheduler, claim)
        scheduler.release(claim)
        assert started(scheduler) == expected
    assert late.held_by == "queue"


@pytest.mark.parametrize(("is_quick", "expected"), [(True, 8), (False, 2)])
def test_workers_have_builds_lined_up_only_while_builds_are_quick(is_quick, expected):
    scheduler = Scheduler(capacity=1000, workers=2)
    for order in range(12):
        scheduler.ask("trainer", order, order, 10, is_quick=is_quick)
    assert (started(scheduler), scheduler.idle_workers) == (list(range(expected)), 0)


def test_nothing_is_lined_up_while_a_slow_build_waits():
    scheduler = Scheduler(capacity=1000, workers=2)
    ask(scheduler, "slow", "s0", "s1", "s2")
    quick = [scheduler.ask("quick", n, f"q{n}", 10, is_quick=True) for n in range(3)]
    assert started(scheduler) == ["s0", "q0"]
    finish(scheduler, quick[0])
    assert started(scheduler) == ["s1"]


@pytest.mark.parametrize(("is_quick", "most"), [(True, 8), (False, 2)])
def test_more_quick_batches_may_be_on_their_way_to_a_trainer(is_quick, most):
    scheduler, sent = Scheduler(capacity=1000, workers=1), []
    for order in range(12):
        claim = scheduler.ask("trainer", order, order, 10, is_quick=is_quick)
        if started(scheduler):
            finish(scheduler, claim)
            sent += [action.claim for action in drain(scheduler)]
    assert len(sent) == most
    scheduler.release(sent[0])
    assert started(scheduler)[0] == most


def test_an_oversized_batch_runs_alone():
    scheduler = Scheduler(capacity=30, workers=9)
    (small,) = ask(scheduler, "a", "small")
    (huge,) = ask(scheduler, "b", "huge", nbytes=100)
    ask(scheduler, "c", "behind")
    assert started(scheduler) == ["small"]
    for claim, expected in ((small, ["huge"]), (huge, ["behind"])):
        finish(scheduler, claim)
        scheduler.release(claim)
        assert started(scheduler) == expected
    assert scheduler.kept_bytes == 0


def test_a_stalled_trainer_loses_its_reservations_and_gets_no_more():
    scheduler = Scheduler(capacity=20, workers=9)
    stuck = ask(scheduler, "a", "a0", "a1", "a2")
    drain(scheduler)
    finish(scheduler, stuck[0])
    finish(scheduler, stuck[1])
    ask(scheduler, "b", "b0", "b1")
    assert started(scheduler, now=5) == []
    assert scheduler.deadline == 5 + STALL_SECONDS
    assert started(scheduler, now=scheduler.deadline) == ["b0"]
    assert stuck[2].held_by == "network"


def test_a_build_is_shared_and_kept_until_its_room_is_needed():
    scheduler = Scheduler(capacity=20, workers=9)
    claims = ask(scheduler, "a", "same") + ask(scheduler, "b", "same")
    assert started(scheduler) == ["same"]
    finish(scheduler, claims[0])
    claims += ask(scheduler, "c", "same")
    assert drain(scheduler) == [Send(claim, "batch same") for claim in claims]
    for claim in claims:
        scheduler.release(claim)
    assert (scheduler.reserved, scheduler.kept_bytes) == (0, 10)
    ask(scheduler, "a", "other", nbytes=15)
    assert started(scheduler) == ["other"]
    assert scheduler.kept_bytes == 0


def test_a_batch_with_a_stand_in_is_built_again_for_each_trainer():
    scheduler = Scheduler(capacity=100, workers=9)
    first, second = ask(scheduler, "a", "same") + ask(scheduler, "b", "same")
    drain(scheduler)
    finish(scheduler, first, shareable=False)
    actions = drain(scheduler)
    assert [(type(action), action.claim) for action in actions] == [(Send, first), (Build, second)]


@pytest.mark.parametrize("seed", range(100))
def test_any_sequence_of_events_keeps_the_bound_answers_all_and_leaks_nothing(seed):
    rng = random.Random(seed)
    capacity, workers = rng.choice([5, 40, 300]), rng.randint(1, 4)
    scheduler = Scheduler(capacity, workers, keep_sent=seed % 4 > 0)
    unanswered, sent, building = [], [], []

    def advance(now):
        for action in drain(scheduler, now):
            if isinstance(action, Build):
                building.append(action.entry)
            else:
                assert action.result == action.claim.key
                unanswered.remove(action.claim)
                sent.append(action.claim)
        entries = {*building, *(claim.entry for claim in sent + unanswered if claim.entry)}
        assert scheduler.reserved == sum(entry.nbytes for entry in entries)
        assert scheduler.reserved + scheduler.kept_bytes <= capacity or len(entries) == 1
        assert len(building) <= workers

    def take(items):
        return items.pop(rng.randrange(len(items)))

    for turn in range(5000):
        event = rng.random()
        if event < 0.3 and turn < 300:
            key = rng.randint(1, 30)
            unanswered.append(scheduler.ask(rng.randrange(5), turn, key, key))
        elif event < 0.35 and unanswered and turn < 300:
            scheduler.release(take(unanswered))
        elif event < 0.7 and building:
            entry = take(building)
            scheduler.finish(entry, entry.key, shareable=rng.random() < 0.9)
        elif sent:
            scheduler.release(take(sent))
        advance(turn / 10)
        if turn >= 300 and not (unanswered or sent or building):
            break
    assert (unanswered, scheduler.reserved, scheduler.idle_workers) == ([], 0, workers)
    assert not scheduler._clients


def test_a_batch_waits_for_a_gap_but_not_behind_a_stalled_trainer():
    scheduler = Scheduler(100, workers=2, has_gap=lambda _: False)
    scheduler.ask("stalled", 1, "a", 10)
    scheduler.finish(scheduler.next(0).entry, "built")
    assert isinstance(scheduler.next(0), Send)
    scheduler.ask("other", 1, "b", 10)
    scheduler.ask("other", 2, "c", 10)
    assert scheduler.next(0) is None
    assert [scheduler.next(scheduler.deadline or 0).entry.key for _ in range(2)] == ["b", "c"]

"""The guarantees of the default sampler, on seeded random corpora, budgets and world sizes."""

import numpy as np
import pytest

from feeder._sampling.rng import keyed_uint64s
from feeder._sampling.sampler import plan_epoch
from feeder._sampling.selection import ClipSelector, divide_draws
from feeder._sampling.settings import SamplerSettings
from feeder._wire.address import EpochLayout

DEFAULTS = SamplerSettings()


def select_all(seconds, repeat=1):
    return ClipSelector(seconds, np.zeros(len(seconds), int), np.array([repeat * len(seconds)]))


def speech_lengths(count, seed=0):
    return np.random.RandomState(seed).lognormal(np.log(5), 0.6, count).clip(0.6, 30)


def batches(plan, steps=None):
    steps = range(plan.steps if steps is None else steps)
    return [plan.rows(step, rank) for step in steps for rank in range(plan.world_size)]


def real_clips(rows):
    return np.concatenate([np.empty(0, int), *(row.clips[~row.filler] for row in rows)])


def random_layout(rng, longest):
    world_size = int(2 ** rng.uniform(0, rng.choice([3, 10])) + 0.5)
    if rng.rand() < 0.5:
        return EpochLayout(world_size, batch_size=int(2 ** rng.uniform(0, 6)))
    return EpochLayout(world_size, budget=float(longest * 2 ** rng.uniform(0, 5)))


def random_case(seed):
    rng = np.random.RandomState(seed)
    count = int(2 ** rng.uniform(0, 11.5))
    seconds = [
        speech_lengths(count, seed),
        np.full(count, 0.9),
        rng.choice([0.1, 1, 60], count, p=[0.6, 0.38, 0.02]),
        rng.uniform(4.8, 5.2, count),
    ][seed % 4]
    settings = SamplerSettings(
        shuffle=bool(rng.rand() < 0.8),
        step_multiple=int(rng.choice([1, 1, 2, 5])),
        max_batch_size=int(rng.choice([7, 65_536, 65_536])),
        quadratic_seconds=rng.choice([None, None, 15.0]),
    )
    return rng, seconds, settings, random_layout(rng, seconds.max())


def max_rows(longest, settings, layout):
    if layout.batch_size:
        return min(layout.batch_size, settings.max_batch_size)
    cost = longest + longest**2 / (settings.quadratic_seconds or np.inf)
    return max(min(int(layout.budget // cost), settings.max_batch_size), 1)


def assert_within_budget(rows, seconds, settings, layout):
    for row in rows:
        longest = seconds[row.clips].max()
        assert 1 <= len(row.clips) <= max_rows(longest, settings, layout)
        assert len(row.clips) * longest <= (layout.budget or np.inf)


def fewest_batches(seconds, settings, layout):
    lengths = list(np.sort(seconds)[::-1] if settings.shuffle else seconds)
    count, rows, longest = 1, 0, 0
    for length in lengths:
        rows, longest = rows + 1, max(longest, length)
        if rows > max_rows(longest, settings, layout):
            count, rows, longest = count + 1, 1, length
    return count


@pytest.mark.parametrize("seed", range(300))
def test_every_clip_once_in_equal_steps_within_the_budget(seed):
    _, seconds, settings, layout = random_case(seed)
    plans = [plan_epoch(select_all(seconds), settings, seed, epoch, layout) for epoch in (0, 7)]

    assert plans[0].steps == plans[1].steps > 0
    assert plans[0].steps % settings.step_multiple == 0
    multiple = layout.world_size * settings.step_multiple
    slots = -(-fewest_batches(seconds, settings, layout) // multiple) * multiple
    for plan in plans:
        rows = batches(plan)
        assert sorted(real_clips(rows)) == list(range(len(seconds)))
        assert_within_budget(rows, seconds, settings, layout)
        assert sum(row.filler.sum() for row in rows) == max(slots - len(seconds), 0)


@pytest.mark.parametrize("seed", range(200))
def test_after_any_changes_of_layout_the_rest_is_the_clips_not_yet_served(seed):
    rng, seconds, settings, layout = random_case(seed)
    selector, earlier, served = select_all(seconds, repeat=1 + seed % 2), [], []
    for changes_left in reversed(range(rng.randint(2, 6))):
        plan = plan_epoch(selector, settings, seed, 3, layout, earlier)
        assert plan.steps <= plan_epoch(selector, settings, seed, 3, layout).steps
        steps = rng.randint(plan.steps // 2 + 1) if changes_left else plan.steps
        rows = batches(plan, steps)
        assert_within_budget(rows, seconds, settings, layout)
        served.append(real_clips(rows))
        earlier.append((layout, steps))
        layout = random_layout(rng, seconds.max())
    assert (np.bincount(np.concatenate(served), minlength=len(seconds)) == 1 + seed % 2).all()


@pytest.mark.parametrize("seed", range(150))
def test_weights_give_exact_shares_and_a_steady_step_count(seed):
    rng, seconds, settings, layout = random_case(seed)
    groups = np.unique(rng.randint(0, 4, len(seconds)), return_inverse=True)[1]
    draws = divide_draws(len(seconds), rng.uniform(0.1, 1, groups.max() + 1))
    selector = ClipSelector(seconds, groups, draws)
    plans = [plan_epoch(selector, settings, seed, epoch, layout) for epoch in range(3)]

    # Streams that are not shuffled stay on epoch 0.
    assert len({plan.steps for plan in plans}) == 1 or not settings.shuffle
    for plan in plans:
        rows = batches(plan)
        assert np.bincount(groups[real_clips(rows)]).tolist() == draws.tolist()
        assert_within_budget(rows, seconds, settings, layout)


@pytest.mark.parametrize("draws", [1, 25, 70, 130])
def test_clips_are_used_equally_when_an_epoch_draws_only_some(draws):
    selector = ClipSelector(speech_lengths(100), np.zeros(100, int), np.array([draws]))
    drawn = [selector.draw(5, epoch, np.inf).clips for epoch in range(100)]
    assert len(np.unique(drawn[: -(-100 // draws) + 1])) == 100
    assert (np.bincount(np.concatenate(drawn)) == draws).all()


@pytest.mark.parametrize("draws", [30, 200, 470])
def test_clips_longer_than_the_budget_are_left_out_and_the_steps_stay_steady(draws):
    seconds = speech_lengths(200)
    selector = ClipSelector(seconds, np.zeros(200, int), np.array([draws]))
    plans = [plan_epoch(selector, DEFAULTS, 0, e, EpochLayout(2, None, 8.0)) for e in range(10)]
    assert len({plan.steps for plan in plans}) == 1
    served = np.concatenate([real_clips(batches(plan)) for plan in plans])
    assert set(served) == set(np.flatnonzero(seconds <= 8))


def test_a_larger_budget_takes_in_the_clips_that_the_old_one_left_out():
    seconds, small, large = (
        speech_lengths(200),
        EpochLayout(1, None, 8.0),
        EpochLayout(1, None, 80.0),
    )
    first = plan_epoch(select_all(seconds), DEFAULTS, 0, 0, small)
    rest = plan_epoch(select_all(seconds), DEFAULTS, 0, 0, large, [(small, 20)])
    assert sorted(real_clips(batches(first, 20) + batches(rest))) == list(range(200))


@pytest.mark.parametrize("seed", range(150))
def test_drop_last_keeps_the_budget_and_the_step_count(seed):
    _, seconds, settings, layout = random_case(seed)
    dropping = SamplerSettings(
        **{name: getattr(settings, name) for name in settings.__struct_fields__}
        | {"drop_last": True}
    )
    plans = [plan_epoch(select_all(seconds), dropping, seed, epoch, layout) for epoch in (0, 1)]
    assert plans[0].steps == plans[1].steps > 0
    for plan in plans:
        rows = batches(plan)
        assert_within_budget(rows, seconds, settings, layout)
        assert np.bincount(real_clips(rows)).max() == 1


def test_drop_last_gives_full_batches_and_drops_other_clips_each_epoch():
    dropped = []
    for epoch in range(5):
        settings = SamplerSettings(drop_last=True)
        rows = batches(
            plan_epoch(select_all(speech_lengths(103)), settings, 0, epoch, EpochLayout(3, 8))
        )
        assert [len(row.clips) for row in rows] == [8] * 12
        dropped.append(frozenset(range(103)).difference(real_clips(rows)))
    assert len(set(dropped)) == 5


def test_only_the_last_step_has_short_batches_and_ranks_share_it_evenly():
    plan = plan_epoch(select_all(speech_lengths(1000)), DEFAULTS, 0, 0, EpochLayout(8, 32))
    rows, _ = plan.shapes(speech_lengths(1000))
    assert sorted(rows.tolist()) == [[29] * 8, [32] * 8, [32] * 8, [32] * 8]


def share_of_repeated_pairs(seconds, layout):
    """Return the share of the pairs of clips in one batch that share a batch in the next epoch."""

    def pairs(epoch):
        plan = plan_epoch(select_all(seconds), DEFAULTS, 0, epoch, layout)
        return {(a, b) for row in batches(plan) for a in row.clips for b in row.clips if a < b}

    first = pairs(0)
    return len(first & pairs(1)) / len(first)


@pytest.mark.parametrize("seed", range(3))
def test_padding_and_waiting_on_50_000_clips_and_8_ranks(seed):
    seconds = speech_lengths(50_000, seed)
    plan = plan_epoch(select_all(seconds), DEFAULTS, seed, 0, EpochLayout(8, None, 200.0))
    rows, longest = plan.shapes(seconds)
    assert 1 - seconds.sum() / (8 * (rows * longest).max(axis=1).sum()) <= 0.03


def test_clips_get_other_batch_neighbours_in_each_epoch():
    assert share_of_repeated_pairs(speech_lengths(50_000), EpochLayout(8, None, 200.0)) < 0.2
    for layout in (
        EpochLayout(1, 4),
        EpochLayout(1, 16),
        EpochLayout(2, 8),
        EpochLayout(1, None, 60.0),
    ):
        assert share_of_repeated_pairs(speech_lengths(32), layout) < 0.7


def test_a_repeated_corpus_does_not_fill_batches_with_copies_of_one_clip():
    for count, repeat in ((32, 50), (200, 4)):
        plan = plan_epoch(
            select_all(speech_lengths(count), repeat), DEFAULTS, 0, 0, EpochLayout(1, 8)
        )
        assert np.mean([len(set(row.clips)) for row in batches(plan)]) > 7.8


def test_without_shuffling_the_clips_keep_the_corpus_order():
    selector, settings = select_all(speech_lengths(10), repeat=2), SamplerSettings(shuffle=False)
    plan = plan_epoch(selector, settings, 0, 0, EpochLayout(2, 3))
    assert real_clips(batches(plan)).tolist() == [*range(10), *range(10)]


def test_largest_finds_the_extreme_batches():
    seconds = speech_lengths(2000)
    plan = plan_epoch(select_all(seconds), DEFAULTS, 0, 0, EpochLayout(4, None, 100.0))
    found = [plan.rows(step, rank).clips for step, rank in plan.largest(seconds)]
    every = [row.clips for row in batches(plan)]
    for size in (len, lambda c: seconds[c].max(), lambda c: len(c) * seconds[c].max()):
        assert max(map(size, found)) == max(map(size, every))


def test_the_order_never_changes():
    """Saved states replay this order. A change here breaks every checkpoint."""
    selector, first = select_all(np.arange(1.0, 15)), EpochLayout(2, 2)
    plan = plan_epoch(selector, DEFAULTS, 1, 2, first)
    rest = plan_epoch(selector, DEFAULTS, 1, 2, EpochLayout(1, None, 30.0), [(first, 1)])
    expected = [[10, 11], [12, 13], [1], [0], [4, 5], [3, 2], [8, 6], [7, 9]]
    assert [row.clips.tolist() for row in batches(plan)] == expected
    expected = [[1, 2, 3, 0], [8, 9, 7], [6, 5, 4]]
    assert [row.clips.tolist() for row in batches(rest)] == expected
    expected = [7817697216054139044, 12633501336845623091]
    assert keyed_uint64s(np.array([0, 9]), 1, 2, "crop").tolist() == expected

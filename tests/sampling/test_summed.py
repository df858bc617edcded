"""With `count_padding = false`, the budget limits the sum of a batch's lengths."""

from itertools import combinations

import numpy as np
import pytest
from msgspec.structs import replace

from feeder._sampling.sampler import plan_epoch
from feeder._sampling.selection import ClipSelector, divide_draws
from feeder._sampling.settings import SamplerSettings
from feeder._wire.address import EpochLayout
from tests.sampling.test_plan import (
    batches,
    random_case,
    real_clips,
    select_all,
    speech_lengths,
)

SUMMED = SamplerSettings(count_padding=False)


def summed_case(seed, **changes):
    rng, seconds, settings, _ = random_case(seed)
    settings = replace(settings, count_padding=False, equal_rows=bool(rng.rand() < 0.4), **changes)
    return rng, seconds, settings, random_layout(rng, seconds)


def random_layout(rng, seconds):
    world_size = int(2 ** rng.uniform(0, rng.choice([2, 6])) + 0.5)
    return EpochLayout(world_size, budget=float(seconds.max() * 2 ** rng.uniform(0, 5)))


def assert_within_budget(rows, seconds, settings, layout):
    costs = seconds + seconds**2 / (settings.quadratic_seconds or np.inf)
    sizes = np.reshape([len(row.clips) for row in rows], (-1, layout.world_size))
    assert ((sizes >= 1) & (sizes <= settings.max_batch_size)).all()
    assert (sizes == sizes[:, :1]).all() or not settings.equal_rows
    for row in rows:
        assert len(row.clips) == 1 or costs[row.clips].sum() <= layout.budget + 1e-6


def greedy_batches(lengths, budget, max_rows=np.inf):
    result = [[]]
    for length in lengths:
        if sum(result[-1]) + length > budget or len(result[-1]) == max_rows:
            result.append([])
        result[-1].append(length)
    return result


@pytest.mark.parametrize("seed", range(100))
def test_each_draw_appears_once_within_the_budget_also_after_a_change_of_layout(seed):
    rng, seconds, settings, layout = summed_case(seed)
    repeat = int(rng.choice([1, 1, 2, 7])) if len(seconds) < 500 else 1
    selector, earlier, served = select_all(seconds, repeat), [], []
    for changes_left in reversed(range(rng.randint(1, 4))):
        plan = plan_epoch(selector, settings, seed, 3, layout, earlier)
        (whole,) = {plan_epoch(selector, settings, seed, epoch, layout).steps for epoch in (3, 4)}
        assert plan.steps <= whole
        assert plan.steps % settings.step_multiple == 0
        steps = rng.randint(plan.steps // 2 + 1) if changes_left else plan.steps
        rows = batches(plan, steps)
        assert_within_budget(rows, seconds, settings, layout)
        served.append(real_clips(rows))
        earlier.append((layout, steps))
        layout = random_layout(rng, seconds)
    assert (np.bincount(np.concatenate(served), minlength=len(seconds)) == repeat).all()


@pytest.mark.parametrize("seed", range(100))
def test_mixes_buckets_and_drop_last_keep_the_budget_and_the_step_count(seed):
    rng, seconds, settings, layout = summed_case(seed, drop_last=seed % 3 > 0)
    groups = np.unique(rng.randint(0, 3, len(seconds)), return_inverse=True)[1]
    total = int(len(seconds) * rng.choice([0.6, 1, 2.5]))
    draws = divide_draws(total, rng.uniform(0.1, 1, groups.max() + 1))
    selector = ClipSelector(seconds, groups, draws, buckets=groups if seed % 5 == 0 else None)
    plans = [plan_epoch(selector, settings, seed, epoch, layout) for epoch in range(2)]

    assert plans[0].steps == plans[1].steps or not settings.shuffle  # which stays on epoch 0
    for plan in plans:
        rows = batches(plan)
        assert_within_budget(rows, seconds, settings, layout)
        numbers = np.concatenate([row.draws[~row.filler] for row in rows])
        assert len(set(numbers)) == len(numbers)
        assert len(numbers) == draws.sum() or settings.drop_last


@pytest.mark.parametrize("count", [40, 300, 3000, 20_000])
@pytest.mark.parametrize("ranks", [1, 8])
def test_an_epoch_has_as_many_batches_as_sorting_and_cutting_gives(count, ranks):
    seconds, layout = speech_lengths(count), EpochLayout(ranks, None, 409.6)
    plan = plan_epoch(select_all(seconds), replace(SUMMED, max_batch_size=64), 0, 0, layout)
    assert plan.steps == -(-len(greedy_batches(np.sort(seconds), 409.6, 64)) // ranks)


def test_a_sum_that_equals_the_budget_fits():
    plan = plan_epoch(select_all(np.full(3000, 0.1)), SUMMED, 0, 0, EpochLayout(1, None, 0.3))
    assert plan.steps == 1000


def test_most_clips_get_other_neighbours_in_each_epoch_with_little_padding():
    seconds, layout = speech_lengths(5000), EpochLayout(1, None, 30.0)
    plans = [plan_epoch(select_all(seconds), SUMMED, 0, epoch, layout) for epoch in (0, 1)]
    first, second = (
        {pair for row in batches(plan) for pair in combinations(sorted(row.clips.tolist()), 2)}
        for plan in plans
    )
    assert len(first & second) < len(first) / 2
    rows, longest = plans[0].shapes(seconds)
    assert 1 - seconds.sum() / (rows * longest).sum() < 0.03


@pytest.mark.parametrize(("count", "repeat"), [(32, 50), (200, 4)])
def test_copies_of_a_clip_go_to_different_batches(count, repeat):
    """Only the shortest clips, which fill no batch without their copies, may meet them."""
    seconds, layout = speech_lengths(count), EpochLayout(1, None, 50.0)
    rows = batches(plan_epoch(select_all(seconds, repeat), SUMMED, 0, 0, layout))
    longest_left = greedy_batches(np.sort(seconds)[::-1], 50)[-1][0]
    for row in rows:
        assert len(set(row.clips)) == len(row.clips) or seconds[row.clips].max() <= longest_left


def test_without_shuffling_each_batch_takes_the_next_clips_that_fit():
    seconds = speech_lengths(200)
    settings, layout = replace(SUMMED, shuffle=False), EpochLayout(1, None, 50.0)
    rows = batches(plan_epoch(select_all(seconds), settings, 0, 0, layout))
    assert [seconds[row.clips].tolist() for row in rows] == greedy_batches(seconds, 50)


def test_drop_last_leaves_out_other_clips_in_each_epoch():
    seconds, settings = speech_lengths(300), replace(SUMMED, drop_last=True)
    layout, dropped = EpochLayout(4, None, 60.0), set()
    full_steps = (len(greedy_batches(np.sort(seconds), 60)) - 1) // 4
    for epoch in range(5):
        plan = plan_epoch(select_all(seconds), settings, 0, epoch, layout)
        assert plan.steps == full_steps
        dropped.add(frozenset(range(300)).difference(real_clips(batches(plan))))
    assert len(dropped) == 5


def test_a_batch_size_is_not_affected():
    selector, layout = select_all(speech_lengths(100)), EpochLayout(2, 8)
    plain, summed = (
        real_clips(batches(plan_epoch(selector, settings, 0, 0, layout)))
        for settings in (SamplerSettings(), SUMMED)
    )
    assert summed.tolist() == plain.tolist()

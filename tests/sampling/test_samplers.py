"""The order that each sampler gives, and the guarantees that all of them keep."""

import json
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from feeder._sampling.sampler import plan_epoch, plan_utterance_epoch
from feeder._sampling.selection import ClipSelector
from feeder._sampling.settings import SamplerSettings
from feeder._sampling.utterances import UtteranceSampler
from feeder._sampling.vits import TorchGenerator
from feeder._wire.address import EpochLayout

BOUNDS = (0, 40, 50, 90, 200)
BUCKETS = {"buckets": BOUNDS, "bucket_by": "mel"}
KINDS = {
    "buckets": BUCKETS,
    "random buckets": BUCKETS | {"sampler": "random"},
    "sorted buckets": BUCKETS | {"sampler": "sorted"},
    "vits": BUCKETS | {"sampler": "vits"},
    "random": {"sampler": "random"},
    "sorted": {"sampler": "sorted"},
    "even": {"sampler": "even", "balance": "language"},
}


def select(frames, settings, repeat=1):
    frames = np.asarray(frames)
    buckets = np.searchsorted(settings.buckets, frames) if settings.buckets else None
    groups = np.unique(0 * frames if buckets is None else buckets, return_inverse=True)[1]
    draws = np.ceil(repeat * np.bincount(groups)).astype(int)
    if settings.sampler != "even":
        return ClipSelector(frames / 50, groups, draws, frames, buckets)
    groups = np.unique(frames // 29, return_inverse=True)[1]
    return ClipSelector(frames / 50, groups, np.full(groups.max() + 1, -(-draws[0] // 4)))


def steps(plan, count=None):
    taken = range(plan.steps if count is None else count)
    return [[plan.rows(step, rank) for rank in range(plan.world_size)] for step in taken]


def clips(plan, count=None):
    return [rows.clips.tolist() for step in steps(plan, count) for rows in step]


def real_draws(plan, count=None):
    return [n for step in steps(plan, count) for r in step for n in r.draws[~r.filler].tolist()]


def random_layout(rng, unit=1, seconds=False):
    world_size = int(rng.choice([1, 1, 2, 3, 8]))
    if seconds and rng.rand() < 0.5:
        return EpochLayout(world_size, budget=rng.uniform(4, 30))
    return EpochLayout(world_size, batch_size=unit * int(rng.randint(1, 10)))


@pytest.mark.parametrize("kind", KINDS)
def test_the_guarantees_hold_through_changes_of_layout(kind):
    for seed in range(24):
        check_guarantees(kind, seed)


def check_guarantees(kind, seed):
    rng = np.random.RandomState(seed)
    frames = rng.randint(1, 201, int(2 ** rng.uniform(0, 8)))
    settings = SamplerSettings(
        shuffle=bool(rng.rand() < 0.8),
        drop_last=bool(rng.rand() < 0.3),
        step_multiple=int(rng.choice([1, 1, 2, 5])),
        **KINDS[kind],
    )
    selector = select(frames, settings, rng.choice([1, 1, 0.6, 2.5]))
    earlier, served = [], []
    for last in (False, False, False, True):
        layout = random_layout(rng, seconds=kind == "buckets")
        epochs = (3, 4 if settings.shuffle else 3)  # an unshuffled stream has only one epoch
        whole, other = (plan_epoch(selector, settings, seed, e, layout) for e in epochs)
        plan = plan_epoch(selector, settings, seed, 3, layout, earlier)
        assert plan.steps <= whole.steps == other.steps > 0
        assert plan.steps % settings.step_multiple == 0
        sizes, longest = plan.shapes(selector.lengths) if plan.steps else ([], [])
        for number, step in enumerate(steps(plan)):
            assert [len(rows.clips) for rows in step] == list(sizes[number])
            assert [selector.lengths[rows.clips].max() for rows in step] == list(longest[number])
            lengths = frames[np.concatenate([rows.clips for rows in step])]
            assert len(set(np.searchsorted(settings.buckets, lengths))) == 1
            for rows in step if kind == "even" else ():
                counts = np.bincount(selector.keys[rows.clips], minlength=selector.keys.max() + 1)
                assert np.ptp(counts) <= 1
        assert np.all(np.asarray(sizes) <= (layout.batch_size or np.inf))
        assert np.all(np.multiply(sizes, longest) <= (layout.budget or np.inf))
        taken = plan.steps if last else rng.randint(plan.steps // 2 + 1)
        served += real_draws(plan, taken)
        earlier.append((layout, taken))
    assert len(served) == len(set(served))
    assert settings.drop_last or sorted(served) == list(range(len(selector)))


@pytest.mark.parametrize("kind", KINDS)
def test_drop_last_fills_every_batch_and_each_epoch_differs(kind):
    settings = SamplerSettings(drop_last=True, step_multiple=3, **KINDS[kind])
    selector = select(np.random.RandomState(0).randint(1, 201, 403), settings)
    first, again, second = (
        plan_epoch(selector, settings, 1, e, EpochLayout(2, 5)) for e in (0, 0, 1)
    )
    assert {len(batch) for batch in clips(first)} == {5}
    assert clips(first) == clips(again) != clips(second)
    assert len(real_draws(first)) > len(selector) - 10 * (len(BOUNDS) + 2)


def test_randperm_matches_torch():
    torch = pytest.importorskip("torch")
    for seed in (0, 1234, 2**32 + 5, 2**63 + 1):
        ours, theirs = TorchGenerator(seed), torch.Generator().manual_seed(seed)
        for count in (5, 0, 1, 2, 3, 700, 30_000, 17):
            assert ours.randperm(count).tolist() == torch.randperm(count, generator=theirs).tolist()


def test_vits_batches_are_the_golden_ones(shared):
    golden = json.loads((shared / "golden/sovits/bucket_sampler.json").read_text())
    for case in golden["cases"]:
        bounds, frames = tuple(case["boundaries"]), np.array(case["lengths"])
        settings = SamplerSettings(
            sampler="vits", buckets=bounds, bucket_by="spec", shuffle=case["shuffle"]
        )
        in_buckets = np.flatnonzero((frames > bounds[0]) & (frames <= bounds[-1]))
        layout = EpochLayout(case["world_size"], case["batch_size"])
        for epoch in case["epochs"]:
            plan = plan_epoch(
                select(frames[in_buckets], settings), settings, 0, epoch["epoch"], layout
            )
            for rank, expected in enumerate(epoch["batches_by_rank"]):
                assert [in_buckets[step[rank].clips].tolist() for step in steps(plan)] == expected


def test_vits_wraps_each_bucket_and_strides_the_ranks():
    settings = SamplerSettings(**KINDS["vits"])
    selector = select([10, 60, 20, 30, 35, 40], settings)
    plan = plan_epoch(selector, replace(settings, shuffle=False), 0, 0, EpochLayout(2, 2))
    assert clips(plan) == [[0, 3], [2, 4], [5, 2], [0, 3], [1, 1], [1, 1]]
    assert [rows.filler.tolist() for rows in steps(plan)[1]] == [[False, True], [True, True]]
    shuffled = [
        clips(plan_epoch(selector, settings, *at, EpochLayout(2, 2))) for at in [(0, 7), (7, 0)]
    ]
    assert shuffled[0] == shuffled[1] != clips(plan)


def test_sorted_batches_are_fixed_and_only_their_order_changes():
    settings = SamplerSettings(sampler="sorted")
    selector = select([5, 3, 5, 1, 9, 5, 3, 8], settings)
    epochs = [clips(plan_epoch(selector, settings, 0, e, EpochLayout(1, 3))) for e in range(6)]
    assert all(sorted(batches) == [[0, 2, 5], [3, 1, 6], [7, 4]] for batches in epochs)
    assert len({str(batches) for batches in epochs}) > 2


def test_random_batches_ignore_length_and_end_with_the_short_one():
    settings = SamplerSettings(sampler="random")
    batches = clips(
        plan_epoch(select(np.arange(1, 204), settings), settings, 0, 0, EpochLayout(1, 20))
    )
    assert [len(batch) for batch in batches] == [20] * 10 + [3]
    assert min(np.ptp(batch) for batch in batches[:-1]) > 100


def test_even_batches_take_the_languages_in_fresh_orders_from_shuffled_passes():
    settings = SamplerSettings(**KINDS["even"])
    languages = np.repeat([0, 1, 2], [4, 30, 90])
    selector = ClipSelector(np.ones(124), languages, np.full(3, 42))
    batches = clips(plan_epoch(selector, settings, 0, 0, EpochLayout(1, 7)))
    rounds = {tuple(languages[batch[start : start + 3]]) for batch in batches for start in (0, 3)}
    assert len(rounds) == 6
    assert all(sorted(each) == [0, 1, 2] for each in rounds)
    small = [clip for batch in batches for clip in batch if clip < 4]
    passes = {tuple(small[start : start + 4]) for start in range(0, 40, 4)}
    assert len(passes) > 3
    assert all(sorted(each) == [0, 1, 2, 3] for each in passes)


@pytest.mark.parametrize(("count", "layout"), [(23, EpochLayout(2, 3)), (4, EpochLayout(1, 11))])
def test_endless_epochs_join_into_whole_passes_of_full_batches(count, layout):
    settings = SamplerSettings(sampler="endless", step_multiple=2)
    selector = select(np.arange(1, count + 1), settings)
    plans = [plan_epoch(selector, settings, 0, epoch, layout) for epoch in range(count)]
    assert {plan.steps for plan in plans} == {4 if count == 23 else 2}
    passes = np.array([clips(plan) for plan in plans]).reshape(-1, count)
    assert (np.sort(passes) == np.arange(count)).all()
    assert len(np.unique(passes, axis=0)) > 8


def test_an_endless_epoch_continues_its_sequence_under_another_layout():
    settings, first = SamplerSettings(sampler="endless"), EpochLayout(2, 3)
    selector = select(np.arange(1, 41), settings)
    sequence = np.ravel([clips(plan_epoch(selector, settings, 0, e, first)) for e in (5, 6)])
    earlier = [(EpochLayout(1, 9), 0), (first, 2), (EpochLayout(1, 5), 1)]
    rest = plan_epoch(selector, settings, 0, 5, EpochLayout(4, 4), earlier)
    assert np.ravel(clips(rest)).tolist() == sequence[17:49].tolist()
    assert real_draws(rest) == list(range(17, 49))


def plan_utterances(sizes, count, epoch, layout, earlier=(), **settings):
    speakers = np.random.RandomState(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    everyone = ClipSelector(np.ones(len(sizes)), np.zeros(len(sizes), int), np.array([len(sizes)]))
    utterances = UtteranceSampler(speakers, count)
    settings = SamplerSettings(utterances=count, **settings)
    return speakers, plan_utterance_epoch(everyone, utterances, settings, 0, epoch, layout, earlier)


@pytest.mark.parametrize("seed", range(12))
def test_utterances_draws_each_speaker_once_with_distinct_clips(seed):
    rng = np.random.RandomState(seed)
    sizes = rng.randint(3, 7, rng.randint(1, 60))
    earlier, drawn_speakers = [], []
    for last in (False, True):
        layout = random_layout(rng, unit=3)
        speakers, plan = plan_utterances(sizes, 3, 1, layout, earlier, step_multiple=2)
        taken = plan.steps if last else plan.steps // 2
        for rows in (rows for step in steps(plan, taken) for rows in step):
            assert 0 < len(rows.clips) <= layout.batch_size
            for own, filler in zip(*(a.reshape(-1, 3) for a in rows[::2]), strict=True):
                assert (len(set(own)), len(set(speakers[own])), len(set(filler))) == (3, 1, 1)
                drawn_speakers += [] if filler[0] else [speakers[own[0]]]
        earlier.append((layout, taken))
    assert sorted(drawn_speakers) == list(range(len(sizes)))


def test_utterances_draws_new_clips_in_each_epoch_without_bias():
    drawn = Counter(
        tuple(clips(plan_utterances([4], 2, e, EpochLayout(1, 2))[1])[0]) for e in range(600)
    )
    assert len(drawn) == 12
    assert min(drawn.values()) > 30
    _, plan = plan_utterances([3] * 7, 2, 0, EpochLayout(1, 6), drop_last=True)
    assert [len(batch) for batch in clips(plan)] == [6, 6]

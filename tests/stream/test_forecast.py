"""Batches that were sized together are those that are sized alone."""

import gc
import weakref

import pytest
from msgspec.structs import replace

from feeder._stopwatch import Stopwatch
from feeder._stream import forecast
from feeder._stream.forecast import Forecast
from feeder._stream.stream import Stream

FIELDS = {
    "tokens": {"kind": "tokens", "pad_multiple": 4},
    "mel": {"kind": "mel"},
    "cut": {"kind": "mel", "width_of": "tokens", "width_scale": 1.5},
    "wav": {"kind": "waveform"},
}


def contents(job):
    batch = job.build(Stopwatch())
    arrays = {name: (value.shape, value.tobytes()) for name, value in batch.values.items()}
    return job.nbytes, batch.ids, batch.repeated.tolist(), arrays


@pytest.fixture
def sized(monkeypatch):
    """How many steps each call of `Stream.jobs` was for."""
    counts, jobs = [], Stream.jobs
    monkeypatch.setattr(Stream, "jobs", lambda *given: counts.append(given[-1]) or jobs(*given))
    return counts


@pytest.mark.parametrize(
    "settings",
    [
        {"sort_rows_by": "tokens"},
        {"crop_frames": [4, 30], "short_clips": "pad"},
        {"crop_frames": [4, 30], "short_clips": "reflect", "sort_rows_by": "tokens"},
        {"crop_samples": 8192, "transforms": [{"kind": "trim"}]},
    ],
)
@pytest.mark.parametrize("fields", [FIELDS, {name: FIELDS[name] for name in ("tokens", "mel")}])
def test_sizing_ahead_changes_nothing(make, corpus, fields, settings):
    stream, ahead = make(corpus, fields, sampler="random", batch_size=3, **settings), Forecast()
    plan = stream.plan(epoch := stream.epoch(1, world_size=2))
    assert plan.steps > 4
    for step in range(plan.steps):
        for rank in range(2):
            alone = stream.job(epoch, plan, step, rank)
            assert contents(ahead.job(stream, epoch, plan, step, rank)) == contents(alone)


def test_it_looks_far_ahead_only_for_a_rank_that_goes_step_by_step(make, corpus, sized):
    stream = make(corpus, FIELDS, batch_size=1)
    plan = stream.plan(epoch := stream.epoch())
    steady, skipping = Forecast(), Forecast()
    for step in range(21):
        steady.job(stream, epoch, plan, step, 0)
    for step in range(0, 21, 7):
        skipping.job(stream, epoch, plan, step, 0)
    assert sized == [4, 16, 32, 4, 4, 4]


def test_what_nobody_comes_for_is_dropped(make, corpus, sized, monkeypatch):
    monkeypatch.setattr(forecast, "_MOST_KEPT", 8)
    stream, ahead = make(corpus, FIELDS, batch_size=1), Forecast()
    epochs = [replace(stream.epoch(), seed=seed) for seed in range(3)]
    for epoch, step in [*((epoch, 0) for epoch in epochs), (epochs[2], 1), (epochs[0], 1)]:
        ahead.job(stream, epoch, stream.plan(epoch), step, 0)
    assert len(sized) == 4


def test_a_steady_rank_pushes_out_an_old_stream(make, corpus, monkeypatch):
    monkeypatch.setattr(forecast, "_MOST_KEPT", 40)
    (old, new), ahead = (make(corpus, FIELDS, batch_size=1) for _ in range(2)), Forecast()
    plan = new.plan(epoch := new.epoch())
    ahead.job(old, epoch, plan, 0, 0)
    old = weakref.ref(old)
    for step in range(plan.steps):
        ahead.job(new, epoch, plan, step, 0)
    gc.collect()
    assert old() is None

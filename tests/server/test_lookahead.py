"""Batches that are planned ahead, several at once, equal those that are planned one by one."""

import asyncio
import gc
import weakref

import pytest
from msgspec.structs import replace

from feeder._core.stopwatch import Stopwatch
from feeder._server import plan_cache
from feeder._server.plan_cache import BatchJobLookahead, PlanCache
from feeder._stream.stream import Stream
from feeder._wire.messages import RefreshRequest
from tests.support.streams import catalog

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
def make(tmp_path):
    """Makes a stream with just the given fields, and a cache of its own."""

    def make(corpus, fields, **settings):
        train, server = {"fields": fields} | settings, {"cache": str(tmp_path / ".cache")}
        return catalog(corpus, tmp_path, server=server, train=train).latest["train"]

    return make


@pytest.fixture
def planned_steps(monkeypatch):
    """The number of steps that each call of `Stream.jobs` has planned."""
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
def test_planning_ahead_changes_nothing(make, corpus, fields, settings):
    stream, ahead = (
        make(corpus, fields, sampler="random", batch_size=3, **settings),
        BatchJobLookahead(),
    )
    plan = stream.plan(epoch := stream.epoch(1, world_size=2))
    assert plan.steps > 4
    for step in range(plan.steps):
        for rank in range(2):
            alone = stream.job(epoch, plan, step, rank)
            assert contents(ahead.job(stream, epoch, plan, step, rank)) == contents(alone)


def test_it_looks_far_ahead_only_for_a_rank_that_goes_step_by_step(make, corpus, planned_steps):
    stream = make(corpus, FIELDS, batch_size=1)
    plan = stream.plan(epoch := stream.epoch())
    steady, skipping = BatchJobLookahead(), BatchJobLookahead()
    for step in range(21):
        steady.job(stream, epoch, plan, step, 0)
    for step in range(0, 21, 7):
        skipping.job(stream, epoch, plan, step, 0)
    assert planned_steps == [4, 16, 32, 4, 4, 4]


def test_jobs_that_nobody_requests_are_dropped(make, corpus, planned_steps, monkeypatch):
    monkeypatch.setattr(plan_cache, "_MAX_LOOKAHEAD_JOBS", 8)
    stream, ahead = make(corpus, FIELDS, batch_size=1), BatchJobLookahead()
    epochs = [replace(stream.epoch(), seed=seed) for seed in range(3)]
    for epoch, step in [*((epoch, 0) for epoch in epochs), (epochs[2], 1), (epochs[0], 1)]:
        ahead.job(stream, epoch, stream.plan(epoch), step, 0)
    assert len(planned_steps) == 4


def test_unrequested_jobs_do_not_keep_a_replaced_stream_in_memory(corpus):
    cache = PlanCache(catalog(corpus, train={"recipe": "tts", "batch_size": 1}))
    stream = cache.catalog.latest["train"]
    cache.lookahead.job(stream, epoch := stream.epoch(), stream.plan(epoch), 0, 0)
    stream = weakref.ref(stream)
    request = RefreshRequest(
        id=1,
        stream_version=epoch.stream_version,
        seed=0,
        epoch=0,
        world_size=1,
        rank=0,
        trainer="a",
    )
    for _ in range(2):  # the first refresh keeps the stream for the runs that stay on it
        asyncio.run(cache.refresh(request))
    cache.close()
    gc.collect()
    assert stream() is None

"""With `equal_rows`, all ranks get the same number of rows at each step."""

import numpy as np
import pytest
from msgspec.structs import replace

from feeder._sampling.sampler import plan_epoch
from tests.sampling.test_plan import (
    assert_within_budget,
    batches,
    random_case,
    random_layout,
    real_clips,
    select_all,
)
from tests.support.batches import numpy_loader
from tests.support.corpora import write_config
from tests.support.processes import Daemon

FIELDS = {"tokens": {"kind": "tokens"}, "speaker": {"kind": "speaker"}}
BUCKETS = {"buckets": [0, 5, 1000], "bucket_by": "tokens"}
STREAMS = {
    "length": {"batch_size": 7},
    "seconds": {"batch_seconds": 3},
    "in_order": {"batch_seconds": 3, "shuffle": False},
    "random": {"batch_size": 7, "sampler": "random"},
    "sorted": {"batch_size": 7, "sampler": "sorted"},
    "even": {"batch_size": 7, "sampler": "even", "balance": "speaker"},
    "buckets": {"batch_size": 7, **BUCKETS},
    "bucket_seconds": {"batch_seconds": 3, **BUCKETS},
    "utterances": {"batch_size": 6, "utterances": 2, "repeat": 6},
}


@pytest.mark.parametrize("seed", range(150))
def test_each_clip_appears_once_within_the_budget_also_after_a_change_of_layout(seed):
    rng, seconds, settings, layout = random_case(seed)
    settings, selector = replace(settings, equal_rows=True), select_all(seconds)
    earlier, served = [], []
    for changes_left in reversed(range(rng.randint(1, 4))):
        plan = plan_epoch(selector, settings, seed, 3, layout, earlier)
        whole = {plan_epoch(selector, settings, seed, epoch, layout).steps for epoch in (3, 4)}
        assert plan.steps <= whole.pop()
        assert not whole
        assert plan.steps % settings.step_multiple == 0
        steps = rng.randint(plan.steps // 2 + 1) if changes_left else plan.steps
        rows = batches(plan, steps)
        sizes = np.reshape([len(row.clips) for row in rows], (steps, layout.world_size))
        assert (sizes == sizes[:, :1]).all()
        assert_within_budget(rows, seconds, settings, layout)
        served.append(real_clips(rows))
        earlier.append((layout, steps))
        layout = random_layout(rng, seconds.max())
    assert sorted(np.concatenate(served)) == list(range(len(seconds)))


@pytest.fixture(scope="module")
def address(tmp_path_factory, corpus):
    streams = {}
    for name, settings in STREAMS.items():
        streams[f"{name}_plain"] = {"fields": FIELDS, **settings}
        streams[name] = {"fields": FIELDS, "equal_rows": True, **settings}
    with Daemon(write_config(tmp_path_factory.mktemp("equal"), corpus, **streams)) as daemon:
        yield daemon.address


def steps_of(address, stream, world_size):
    ranks = []
    for rank in range(world_size):
        with numpy_loader(address, stream, rank=rank, world_size=world_size) as loader:
            ranks.append(list(loader))
    return list(zip(*ranks, strict=True))


def real_ids(steps):
    return [id for step in steps for b in step for id in np.array(b.ids)[~b.repeated]]


@pytest.mark.parametrize("stream", STREAMS)
def test_a_stream_serves_the_same_clips_in_equal_batches(address, stream):
    plain, equal = (steps_of(address, name, 7) for name in (f"{stream}_plain", stream))
    assert any(len({len(batch.ids) for batch in step}) > 1 for step in plain)
    for step in equal:
        assert len({len(batch["tokens"]) for batch in step}) == 1
    assert sorted(real_ids(equal)) == sorted(real_ids(plain))


def test_gathering_an_unshuffled_stream_by_rank_gives_the_corpus_order(address):
    assert real_ids(steps_of(address, "in_order", 7)) == real_ids(steps_of(address, "in_order", 1))

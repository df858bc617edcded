"""Token budgets, packing and related clips through a Loader: resume, ranks and workers."""

import pytest

from feeder import SettingsError
from tests.support.batches import numpy_loader, real_ids, run, summary, unbroken
from tests.support.corpora import write_config
from tests.support.processes import Daemon
from tests.support.tokens import log_normal_lengths, make_tokens

COUNT = 300
FIELDS = {"input_ids": {"kind": "array"}, "prompt_id": {"kind": "column", "column": "id"}}
FIELDS["prompt_id"]["from"] = "prompt"
COMMON = {"fields": FIELDS, "related": {"prompt": {"same": "speaker"}}}
STREAMS = {
    "budget": COMMON | {"budget_field": "input_ids", "batch_tokens": 200},
    "packed": COMMON | {"budget_field": "input_ids", "batch_tokens": 200, "pack_length": 64},
    "plain": COMMON,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, speakers = tmp_path_factory.mktemp("tokens"), [f"s{n % 7}" for n in range(COUNT)]
    make_tokens(folder / "corpus", log_normal_lengths(COUNT, 16, longest=64), speaker=speakers)
    return folder


@pytest.fixture(scope="module")
def address(folder):
    with Daemon(write_config(folder, folder / "corpus", **STREAMS)) as daemon:
        yield daemon.address


def test_batches_do_not_depend_on_the_workers(address, folder):
    config = write_config(folder, folder / "corpus", "one.toml", server={"workers": 1}, **STREAMS)
    with Daemon(config) as other:
        for stream in ("budget", "packed"):
            assert unbroken(other.address, stream, 2) == unbroken(address, stream, 2)


@pytest.mark.parametrize("stream", ["budget", "packed"])
def test_resume_is_exact(address, stream):
    with numpy_loader(address, stream) as loader:
        first = [summary(batch) for _, batch in zip(range(5), loader, strict=False)]
        state = loader.state_dict()
    with numpy_loader(address, stream) as loader:
        loader.load_state_dict(state)
        assert first + run(loader, 2) == unbroken(address, stream, 2)


@pytest.mark.parametrize("stream", ["budget", "packed"])
def test_other_ranks_and_budgets_finish_the_epoch(address, stream):
    before, after = [], []
    for rank in range(2):
        with numpy_loader(address, stream, rank=rank, world_size=2) as loader:
            before += [batch for _, batch in zip(range(4), loader, strict=False)]
            state = loader.state_dict()
    for rank in range(3):
        with numpy_loader(address, stream, rank=rank, world_size=3, batch_tokens=130) as loader:
            loader.load_state_dict(state)
            after.append(list(loader))
    assert len({len(batches) for batches in after}) == 1
    rest = [batch for batches in after for batch in batches]
    assert max(batch["input_ids"].size for batch in rest) <= 130
    assert sorted(real_ids(before + rest)) == sorted(f"t{n}" for n in range(COUNT))

    def prompts(batches):
        return {id: p for b in batches for id, p in zip(b.ids, b["prompt_id"], strict=True)}

    with numpy_loader(address, stream) as loader:
        assert prompts(before + rest) == prompts(loader)


def test_a_budget_in_the_wrong_unit_is_refused(address):
    for stream, budget, remedy in (
        ("budget", "batch_seconds", "Give the Loader `batch_tokens`"),
        ("plain", "batch_tokens", "Add budget_field"),
    ):
        loader = numpy_loader(address, stream, **{budget: 99})
        with loader, pytest.raises(SettingsError, match=remedy):
            len(loader)

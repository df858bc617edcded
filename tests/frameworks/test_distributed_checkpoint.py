"""Saving and loading a Loader with `torch.distributed.checkpoint`, in one process.

test_model_parallel.py does the same on several ranks.
"""

import json
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.client.test_released_formats import STATE_1
from tests.support.batches import numpy_loader, real_ids, run, summary, unbroken
from tests.support.corpora import clip_id, make_corpus, write_config
from tests.support.docs import section

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("count", [0, 4, 15])
def test_a_new_loader_resumes_at_the_saved_step(tmp_path, daemon, caplog, count, is_async):
    with numpy_loader(daemon.address) as loader:
        batches = iter(loader)
        list(islice(batches, count))
        if is_async:
            saving = dcp.async_save({"loader": loader}, checkpoint_id=tmp_path)
            list(batches)
            saving.result()
        else:
            dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    with numpy_loader(daemon.address) as loader:
        dcp.load({"loader": loader}, checkpoint_id=tmp_path)
        assert (loader.epoch, loader.step) == divmod(count, 15)
        assert run(loader, 2 - loader.epoch) == unbroken(daemon.address, epochs=2)[count:]
    assert "discards" not in caplog.text


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_the_example_in_the_docs_resumes_after_an_interruption(tmp_path, daemon):
    (example,) = section("guides/several-nodes.md", "Resuming", "python")
    names, seen = {"checkpoint": tmp_path / "run", "epochs": 2}, []

    def train_step(batch):
        seen.append(summary(batch))
        if len(seen) == 28:
            raise InterruptedError

    with numpy_loader(daemon.address) as loader, pytest.raises(InterruptedError):
        exec(example, names | {"loader": loader, "train_step": train_step})
    with numpy_loader(daemon.address) as loader:
        exec(example, names | {"loader": loader, "train_step": train_step})
    expected = unbroken(daemon.address, epochs=2)
    assert seen == expected[:28] + expected[25:]


def test_several_layouts_and_a_pending_refresh_are_restored_on_a_grown_corpus(tmp_path, start):
    def grow(first):
        make_corpus(tmp_path, 4, first=first)
        with numpy_loader(address) as other:
            other.refresh()

    address = start(write_config(tmp_path, make_corpus(tmp_path, 12))).address
    with numpy_loader(address, batch_size=3) as loader:
        seen = list(islice(loader, 1))
        grow(12)
        dcp.save({"loader": loader}, checkpoint_id=tmp_path / "first")
    with numpy_loader(address, batch_size=2) as loader:
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / "first")
        seen += islice(loader, 2)
        loader.refresh()
        dcp.save({"loader": loader}, checkpoint_id=tmp_path / "second")
    grow(16)
    with numpy_loader(address, batch_seconds=3) as loader:
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / "second")
        assert loader.step == 3
        assert sorted(real_ids([*seen, *loader])) == list(map(clip_id, range(12)))
        assert sorted(real_ids(list(loader))) == list(map(clip_id, range(16)))


def test_a_checkpoint_of_version_1_loads_directly_or_after_conversion(tmp_path, daemon):
    middle = json.loads(STATE_1)
    dcp.save({"loader": middle | {"done": []}}, checkpoint_id=tmp_path / "start")
    dcp.save({"loader": middle}, checkpoint_id=tmp_path / "middle")
    with numpy_loader(daemon.address) as loader:
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / "start")
        assert (loader.epoch, loader.step) == (3, 0)
    with numpy_loader(daemon.address) as loader:
        with pytest.raises(dcp.CheckpointException, match=r"Missing key.*loader\.done"):
            dcp.load({"loader": loader}, checkpoint_id=tmp_path / "middle")
        dcp_to_torch_save(tmp_path / "middle", tmp_path / "middle.pt")
        loader.load_state_dict(torch.load(tmp_path / "middle.pt")["loader"])
        assert (loader.epoch, loader.step) == (3, 3)

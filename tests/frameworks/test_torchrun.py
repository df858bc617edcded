"""Training on several ranks under torchrun."""

import shutil

import pytest
import torch

from tests.support.corpora import STREAMS, clip_id, make_corpus, write_config
from tests.support.processes import ROOT

EVERY_ID = [clip_id(number) for number in range(60)]


@pytest.mark.parametrize(("ranks", "other_ranks"), [(2, 3), (3, 2)])
def test_a_killed_run_resumes_exactly_and_on_another_rank_count(
    tmp_path, daemon, config, train, ranks, other_ranks
):
    def client(name, source=daemon.address, **options):
        flags = "--epochs", 3, "--checkpoint-every", 2, "--checkpoint", tmp_path / name
        return train("client.py", source, *flags, **options)

    unbroken = client("unbroken", ranks=ranks)
    assert len({len(batches) for batches in unbroken.ranks}) == 1
    assert [unbroken.ids(epoch) for epoch in range(3)] == [EVERY_ID] * 3

    killed = client("resumed", ranks=ranks, die_at="1:3")
    shutil.copy(tmp_path / "resumed", tmp_path / "resized")
    resumed = client("resumed", ranks=ranks)
    assert resumed.ranks[0][0][:2] == [1, 2]
    expected, got = (torch.load(tmp_path / name)["model"] for name in ("unbroken", "resumed"))
    assert all(torch.equal(got[name], weights) for name, weights in expected.items())

    resized = client("resized", source=config, ranks=other_ranks)
    assert sorted(killed.ids(1, range(2)) + resized.ids(1)) == resized.ids(2) == EVERY_ID


def test_ranks_agree_on_a_snapshot_though_their_daemons_do_not(tmp_path, start, train):
    config = write_config(tmp_path, make_corpus(tmp_path, 8), train=STREAMS["train"])
    old = start(config)
    make_corpus(tmp_path, 30, first=8)
    new = start(write_config(tmp_path, tmp_path / "list.txt", train={"recipe": "tts", "seed": 2}))
    (tmp_path / "script.py").write_text(f"""
import torch.distributed as dist, feeder
dist.init_process_group("gloo")
with feeder.Loader({[old.address, new.address]}[dist.get_rank()]) as loader:
    if dist.get_rank():
        dist.barrier()
    list(loader)
    if not dist.get_rank():
        dist.barrier()
    loader.refresh()
    list(loader)
dist.barrier()
dist.destroy_process_group()
""")
    run = train(tmp_path / "script.py", ranks=2)
    assert [len(batches) for batches in run.ranks] == [1 + 5] * 2
    assert (run.ids(0), run.ids(1)) == (EVERY_ID[:8], EVERY_ID[:38])


def test_ranks_agree_on_a_refresh_after_calls_on_only_one_rank(tmp_path, train):
    config = write_config(tmp_path, make_corpus(tmp_path, 8))
    (tmp_path / "script.py").write_text(f"""
import pathlib, sys, torch.distributed as dist, feeder
sys.path.append({str(ROOT)!r})
from tests.support.corpora import make_corpus
dist.init_process_group("gloo")
rank = dist.get_rank()
with feeder.Loader({str(config)!r}) as loader:
    state = loader.state_dict()
    dist.barrier()
    if rank == 0:
        len(loader)
        make_corpus(pathlib.Path({str(tmp_path)!r}), 30, first=8)
    loader.load_state_dict(state)
    dist.barrier()
    loader.refresh()
    list(loader)
with feeder.Loader({str(config)!r}, seed=rank) as loader:
    len(loader)
dist.barrier()
dist.destroy_process_group()
""")
    run = train(tmp_path / "script.py", ranks=2)
    assert run.ids(0) == EVERY_ID[:38]
    assert "Give all ranks the same" in run.log

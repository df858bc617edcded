"""Processes that share a data rank, as under tensor parallelism, get identical batches."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.batches import numpy_loader, run
from tests.support.corpora import clip_id, make_corpus, write_config
from tests.support.processes import PATIENCE, ROOT, Daemon, Process

TRAINER = Path(__file__).with_name("shared_ranks_trainer.py")
# The daemon compiles no kernel for these fields, so it starts quickly.
STREAM = {"fields": {"tokens": {"kind": "tokens"}, "speaker": {"kind": "speaker"}}, "batch_size": 2}


def make_config(folder, clips):
    folder.mkdir(exist_ok=True)
    return write_config(folder, make_corpus(folder, clips), train=STREAM)


def ids_in(*ranks):
    return sorted(id for batches in ranks for _, _, ids, _ in batches for id in ids)


def first_ids(count):
    return list(map(clip_id, range(count)))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """What each of four processes has seen, in one launch."""
    if sys.platform == "win32":
        pytest.skip("needs gloo on a named loopback interface")
    folder = tmp_path_factory.mktemp("parallel")
    make_config(folder / "private", 8)
    make_config(folder / "other", 5)
    env = {"FEEDER_CACHE": str(folder / "cache"), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    env |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with ExitStack() as stack:
        daemon = stack.enter_context(Daemon(make_config(folder / "shared", 8), env=env))
        command = [sys.executable, TRAINER, folder, daemon.address]
        trainers = [
            stack.enter_context(Process(command, env | {"PMI_RANK": str(rank), "PMI_SIZE": "4"}))
            for rank in range(4)
        ]
        for trainer in trainers:
            assert trainer.wait(3 * PATIENCE) == 0, [each.log for each in trainers]
    return [json.loads(each.expect(r"report (.*)\n")[0]) | {"log": each.log} for each in trainers]


@pytest.mark.parametrize(
    "case",
    [
        "launcher, private, 2",
        "launcher, shared, 2",
        "launcher, shared, 1",
        "group, private, 2",
        "group, shared, 2",
        "group, shared, 1",
    ],
)
def test_processes_agree_though_the_corpus_grows_between_them(reports, case):
    """A case names how processes find each other, their daemons, and the data world size."""
    seen = [report[case] for report in reports if case in report]
    copies = len(seen) // int(case[-1])
    data_ranks = seen[::copies]
    assert copies > 1
    assert seen == [each for each in data_ranks for _ in range(copies)]
    assert all(each["speakers"] == seen[0]["speakers"] for each in seen)
    before, after = (ids_in(*(each["epochs"][epoch] for each in data_ranks)) for epoch in (0, 1))
    assert (before, after) == (first_ids(len(before)), first_ids(len(after)))
    # Each process has added a clip at its start and at the first refresh, before the second.
    assert len(after) >= len(before) + 2 * len(seen)


def test_processes_that_read_different_corpora_keep_their_own(reports):
    first, second = reports[:2]
    assert second["own corpus"] == second["own corpus, refreshed"] == 5
    assert min(first["own corpus"], first["own corpus, refreshed"]) > 8
    assert ["cannot serve" in report["log"] for report in reports] == [True, False, False, False]


def test_a_distributed_checkpoint_resumes_on_another_world_size(reports):
    batches = [ids for report in reports[::2] for ids in report["before the checkpoint"]]
    batches += (ids for report in reports for ids in report["after the checkpoint"])
    seen = sorted(id for ids in batches for id in ids)
    assert seen == first_ids(reports[0]["clips at the checkpoint"])


def test_without_a_launcher_loaders_agree_and_a_later_run_starts_anew(tmp_path, start):
    config = make_config(tmp_path, 8)
    address, clips = start(config).address, 8

    def grow():
        nonlocal clips
        make_corpus(tmp_path, 1, first=clips)
        clips += 1
        return clips

    with ExitStack() as stack:
        copies = [stack.enter_context(numpy_loader(config, rank=0, world_size=2)) for _ in "ab"]
        assert [(grow(), each.info["clips"]) for each in copies] == [(9, 9), (10, 9)]

    for _ in range(2):  # runs
        with ExitStack() as stack:
            loaders = [
                stack.enter_context(numpy_loader(address, rank=rank, world_size=2))
                for rank in (0, 0, 1, 1)
            ]
            for _ in range(2):  # refreshes in one epoch
                expected = first_ids(clips + 1)
                for loader in loaders:
                    grow()
                    loader.refresh()
            first, first_copy, second, second_copy = map(run, loaders)
        assert (first, second) == (first_copy, second_copy)
        assert ids_in(first, second) == expected

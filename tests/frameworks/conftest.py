"""Fixtures that run real training scripts, and record the batches of each rank."""

import itertools
import json
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.corpora import STREAMS, write_config
from tests.support.processes import ROOT, Daemon, Process, free_address

RECORDER = Path(__file__).with_name("record_batches.py")


class TrainingRun(NamedTuple):
    """The batches and the log of one run of a training script."""

    ranks: list  # for each rank, a list of [epoch, step, ids]
    log: str

    def ids(self, epoch, steps=range(1000)):
        batches = itertools.chain(*self.ranks)
        return sorted(id for e, step, ids in batches if e == epoch and step in steps for id in ids)


@pytest.fixture(scope="module")
def accumulating(tmp_path_factory, corpus):
    """The address of a daemon whose epochs suit gradient accumulation over two steps."""
    train = STREAMS["train"] | {"step_multiple": 2}
    with Daemon(write_config(tmp_path_factory.mktemp("config"), corpus, train=train)) as served:
        yield served.address


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Runs a script under torchrun, with gloo over loopback; without `ranks`, runs it directly."""

    def run(script, *arguments, ranks=None, die_at=None):
        folder = tmp_path_factory.mktemp("record")
        port = free_address().rpartition(":")[2]
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
        torchrun += ["--master-addr", "127.0.0.1", "--master-port", port]
        command = [
            sys.executable,
            *(torchrun if ranks else []),
            RECORDER,
            ROOT / script,
            *arguments,
        ]
        env = {"RECORD_TO": str(folder), "DIE_AT": die_at or "", "OMP_NUM_THREADS": "1"}
        env |= {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}
        env |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        with Process(command, env, cwd=folder) as process:
            assert (process.wait() == 0) == (die_at is None), process.log
        files = sorted(folder.glob("rank*.jsonl"))
        return TrainingRun(
            [[*map(json.loads, f.read_text().splitlines())] for f in files], process.log
        )

    if sys.platform == "win32":
        pytest.skip("needs signals, and gloo on a named loopback interface")
    return run

"""A daemon and trainers on separate simulated hosts."""

import sys
from contextlib import ExitStack

import pytest
import torch

from tests.support.corpora import write_config
from tests.support.hosts import hosts
from tests.support.processes import ROOT, Process, feeder


@pytest.mark.parametrize("security", ["keys", "insecure"])
def test_a_daemon_and_two_trainers_on_three_hosts(tmp_path, corpus, start, security):
    is_locked = security == "keys"
    feeder("keygen", tmp_path / "keys")
    config = write_config(tmp_path, corpus, server={"keys": "keys"} if is_locked else {})
    with hosts(3) as ((on_daemon, daemon_ip), *trainers), ExitStack() as stack:
        start(config, *["--insecure"] * (not is_locked), bind="tcp://*:5555", prefix=on_daemon)
        nodes = []
        for node, (on_trainer, _) in enumerate(trainers):
            command = [*on_trainer, sys.executable, ROOT / "client.py", f"tcp://{daemon_ip}:5555"]
            command += ["--epochs", 2, "--checkpoint", tmp_path / "run.pt"]
            command += ["--keys", tmp_path / "keys/trainer.secret"] * is_locked
            env = {"RANK": str(node), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "net"}
            env |= {"MASTER_ADDR": trainers[0][1], "MASTER_PORT": "29500"}
            nodes.append(stack.enter_context(Process(command, env | {"CUDA_VISIBLE_DEVICES": ""})))
        assert [node.wait() for node in nodes] == [0, 0], [node.log for node in nodes]
    saved = torch.load(tmp_path / "run.pt")
    assert saved["loader"]["epoch"] == 2
    assert saved["optimizer"]["state"][0]["step"] == 2 * 8

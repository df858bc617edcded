"""Ray probes its surroundings as it starts, so it runs where there is only a loopback."""

import secrets
import sys
import tempfile

from tests.support.hosts import hosts
from tests.support.processes import ROOT, Process

RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}
RAY["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


def test_replicas_are_placed_replaced_and_reached_through_one_address(config):
    # Ray's socket paths must be short.
    with hosts(1) as ((inside, _),), tempfile.TemporaryDirectory(prefix="ray") as folder:
        command = [*inside, sys.executable, "-m", "tests.cluster.inside", config, folder]
        with Process(command, RAY, cwd=ROOT) as test:
            assert test.wait(patience=240) == 0, test.log
            test.expect("passed")


def test_without_a_cluster_it_says_how_to_start_one(config):
    with hosts(1) as ((inside, _),), tempfile.TemporaryDirectory(prefix="ray") as folder:
        command = [*inside, sys.executable, "-m", "feeder", "serve", config, "--ray", "auto"]
        with Process(command, RAY | {"RAY_TMPDIR": folder}) as served:
            assert served.wait() == 1
    assert "Cannot join the Ray cluster at auto" in served.log
    assert "Traceback" not in served.log

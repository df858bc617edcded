"""Replicas of the daemon on a Ray cluster."""

import sys
import tempfile

from tests.support.hosts import hosts
from tests.support.processes import Process
from tests.support.ray_cluster import RAY, assert_passes_with_ray


def test_replicas_are_placed_replaced_and_reached_through_one_address(config):
    assert_passes_with_ray("tests.cluster.inside_ray", config)


def test_without_a_cluster_it_says_how_to_start_one(config):
    with hosts(1) as ((inside, _),), tempfile.TemporaryDirectory(prefix="ray") as folder:
        command = [*inside, sys.executable, "-m", "feeder", "serve", config, "--ray", "auto"]
        with Process(command, RAY | {"RAY_TMPDIR": folder}) as served:
            assert served.wait() == 1
    assert "Cannot join the Ray cluster at auto" in served.log
    assert "Traceback" not in served.log

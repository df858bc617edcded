"""Ray probes its surroundings as it starts, so it runs where there is only a loopback."""

import secrets
import sys
import tempfile

import pytest

from feeder._cluster.preparing import actor_shapes
from tests.support.hosts import hosts
from tests.support.processes import ROOT, Process

RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}
RAY["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


def test_ray_makes_the_same_store_though_a_worker_dies(tmp_path):
    # Ray's socket paths must be short.
    with hosts(1) as ((inside, _),), tempfile.TemporaryDirectory(prefix="ray") as temp:
        command = [*inside, sys.executable, "-m", "tests.prepare.inside_ray", tmp_path, temp]
        with Process(command, RAY, cwd=ROOT) as test:
            assert test.wait(patience=240) == 0, test.log
            test.expect("passed")


@pytest.mark.parametrize(
    ("workers", "runs_models", "shapes"),
    [
        (None, False, [(3, 0), (3, 0), (4, 0), (4, 0), (4, 0)]),
        (None, True, [(4, 1), (4, 1)]),
        (16, False, [(6, 0), (12, 0)]),
        (16, True, [(6, 1), (6, 1)]),
    ],
)
def test_actors_fit_the_nodes_and_models_go_to_the_gpus(workers, runs_models, shapes):
    assert actor_shapes([{}, {"CPU": 6}, {"CPU": 12, "GPU": 2}], workers, runs_models) == shapes

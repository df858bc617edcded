"""`feeder prepare` on a Ray cluster."""

import pytest

from feeder._cluster.prepare import actor_resources
from tests.support.ray_cluster import assert_passes_with_ray


def test_ray_makes_the_same_store_though_a_worker_dies(tmp_path):
    assert_passes_with_ray("tests.prepare.inside_ray", tmp_path)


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
    assert actor_resources([{}, {"CPU": 6}, {"CPU": 12, "GPU": 2}], workers, runs_models) == shapes

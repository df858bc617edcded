"""Runs tests with Ray. Ray probes the network as it starts, so it is given only a loopback."""

import contextlib
import secrets
import sys
import tempfile

import psutil

from tests.support.hosts import hosts
from tests.support.processes import ROOT, Process

ADDRESS = "127.0.0.1:6379"
RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}
RAY["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


@contextlib.contextmanager
def head_node(temp):
    """Starts a cluster of two CPUs at ADDRESS, and gives its process without waiting for it."""
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
    command += ["--node-ip-address", "127.0.0.1", "--port", "6379", "--num-cpus", "2"]
    command += ["--temp-dir", temp, "--disable-usage-stats", "--include-dashboard=false"]
    command += ["--object-store-memory", "100000000"]
    with Process(command, {"FEEDER_CACHE": f"{temp}/not-this-one"}) as ray:
        try:
            yield ray
        finally:
            for process in psutil.Process(ray.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def assert_passes_with_ray(module, argument):
    """Runs the module with its argument and a folder for Ray, whose socket paths must be short."""
    with hosts(1) as ((inside, _),), tempfile.TemporaryDirectory(prefix="ray") as folder:
        command = [*inside, sys.executable, "-m", module, argument, folder]
        with Process(command, RAY, cwd=ROOT) as test:
            assert test.wait(patience=240) == 0, test.log
            test.expect("passed")

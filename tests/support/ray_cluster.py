"""Runs tests with Ray. Ray probes the network as it starts, so it is given only a loopback."""

import secrets
import sys
import tempfile

from tests.support.hosts import hosts
from tests.support.processes import ROOT, Process

RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}
RAY["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


def assert_passes_with_ray(module, argument):
    """Runs the module with its argument and a folder for Ray, whose socket paths must be short."""
    with hosts(1) as ((inside, _),), tempfile.TemporaryDirectory(prefix="ray") as folder:
        command = [*inside, sys.executable, "-m", module, argument, folder]
        with Process(command, RAY, cwd=ROOT) as test:
            assert test.wait(patience=240) == 0, test.log
            test.expect("passed")

"""The body of the Ray test. It runs in a network namespace: python inside_ray.py CONFIG FOLDER"""

import contextlib
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support.batches import numpy_loader, summary, unbroken
from tests.support.processes import Daemon, Process
from tests.support.wire import status_command

config, folder = sys.argv[1:]
RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
RAY += ["--node-ip-address", "127.0.0.1", "--port", "6379", "--num-cpus", "4", "--temp-dir", folder]
RAY += ["--disable-usage-stats", "--include-dashboard=false", "--object-store-memory", "100000000"]


def process_of(address, ray):
    """Finds the replica that listens on `address`, among the children of this test's Ray."""
    port = int(address.rpartition(":")[2])
    for child in psutil.Process(ray.pid).children(recursive=True):
        if any(c.status == "LISTEN" and c.laddr.port == port for c in child.net_connections()):
            return child
    raise AssertionError(f"nothing listens on {address}")


def stop(ray):
    started = psutil.Process(ray.pid).children(recursive=True)
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


expected = unbroken(config, "crops", epochs=3)
with ExitStack() as stack:
    ray = stack.enter_context(Process(RAY, {"FEEDER_CACHE": f"{folder}/not-this-one"}))
    stack.callback(stop, ray)
    ray.expect("Ray runtime started")
    flags = "--ray", "127.0.0.1:6379", "--replicas", "2"
    head = stack.enter_context(Daemon(config, *flags))
    first = [process_of(address, ray) for address in head.expect(r"serves on (\S+)", count=2)]

    seen = []
    with numpy_loader(head.address, "crops") as loader:
        for _ in range(3):
            for batch in loader:
                seen.append(summary(batch))
                if len(seen) == 15:
                    assert all(daemon["batches_sent"] for daemon in status_command(head.address))
                if len(seen) in (17, 20):
                    first.pop().kill()
    assert seen == expected

    later = head.expect(r"serves on (\S+)", count=4)[2:]
    assert sorted(daemon["address"] for daemon in status_command(head.address)) == sorted(later)
    replicas = [process_of(address, ray) for address in later]
    head.popen.send_signal(signal.SIGTERM)
    assert head.wait() == 0, head.log
    assert "Traceback" not in head.log, head.log
    assert not psutil.wait_procs(replicas, timeout=60)[1]
assert not Path(folder, "not-this-one").exists()
print("passed")

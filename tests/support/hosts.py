"""Network namespaces as hosts. They reach each other and nothing else."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager

import pytest


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextmanager
def hosts(count):
    """Yields each host's command prefix and address. A single host has only its loopback."""
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need Linux, root and iproute2")
    names = [f"feeder-{uuid.uuid4().hex[:8]}" for _ in range(count)]
    with ExitStack() as stack:
        for name in names:
            try:
                _ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot make a network namespace: {error.stderr.decode()}")
            stack.callback(_ip, "netns", "delete", name)
            _ip("-n", name, "link", "set", "lo", "up")
        addresses = ["127.0.0.1"] if count == 1 else _join(names)
        yield [(["ip", "netns", "exec", n], a) for n, a in zip(names, addresses, strict=True)]


def _join(names):
    """The first host carries the bridge."""
    hub, *others = names
    _ip("-n", hub, "link", "add", "net", "type", "bridge")
    for number, name in enumerate(others):
        port = f"port{number}"
        _ip("-n", hub, "link", "add", port, "type", "veth", "peer", "name", "net", "netns", name)
        _ip("-n", hub, "link", "set", port, "master", "net", "up")
    addresses = [f"192.0.2.{number + 1}" for number in range(len(names))]
    for name, address in zip(names, addresses, strict=True):
        _ip("-n", name, "address", "add", f"{address}/24", "dev", "net")
        _ip("-n", name, "link", "set", "net", "up")
    return addresses

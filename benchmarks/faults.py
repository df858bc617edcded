"""Three replicas, and the faults that the soak benchmark injects into them. It needs Linux."""

import contextlib
import errno
import resource
import shutil
import socket
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.shims import shim
from benchmarks.support import DaemonProcess
from tests.support.processes import free_address

DESCRIPTOR_LIMIT = 1024
ERRNO, HANGS = 2, 3  # counters of shims/slow_open.c


class Replica:
    """A daemon with a cache and a shim of its own, which can be started again at its address."""

    def __init__(self, folder, settings, environment, stack):
        self.address, self.cache = free_address(), Path(f"{folder}-cache")
        preload, self.counters = stack.enter_context(shim("slow_open"))
        self._arguments = folder, settings, self.address, environment | preload
        folder.mkdir()
        self.start()
        stack.callback(self.kill)

    def start(self):
        """Like a supervisor, it starts a daemon again that exits because the store is away."""
        while True:
            try:
                self._daemon = DaemonProcess(*self._arguments)
                break
            except RuntimeError as error:
                if "Cannot read s3://" not in str(error):
                    raise
        self.process = self._daemon.process
        self.process.rlimit(resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))

    def kill(self):
        self._daemon.kill()


# Each fault lasts for as long as its block does.


@contextlib.contextmanager
def killed(replica, rng):
    replica.kill()
    yield
    replica.start()


@contextlib.contextmanager
def frozen(replica, rng):
    replica.process.suspend()
    yield
    replica.process.resume()


@contextlib.contextmanager
def hanging_opens(replica, rng):
    replica.counters[HANGS] = 1
    yield
    replica.counters[HANGS] = 0


@contextlib.contextmanager
def failing_opens(replica, rng):
    replica.counters[ERRNO] = rng.choice([errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENOMEM])
    yield
    replica.counters[ERRNO] = 0


@contextlib.contextmanager
def too_many_clients(replica, rng):
    """Opens more connections than the daemon has descriptors. None finishes its handshake."""
    with contextlib.ExitStack() as connections, contextlib.suppress(OSError):
        try:
            for _ in range(DESCRIPTOR_LIMIT):
                address = "127.0.0.1", urlsplit(replica.address).port
                connections.enter_context(socket.create_connection(address, timeout=1))
        finally:
            yield


@contextlib.contextmanager
def cache_deleted(replica, rng):
    shutil.rmtree(replica.cache, ignore_errors=True)
    yield


@contextlib.contextmanager
def store_outage(proxy, rng):
    proxy.outage = rng.choice([403, 500, 503, "reset"])
    yield
    proxy.outage = None


@contextlib.contextmanager
def store_flaky(proxy, rng):
    proxy.fault_of = lambda _: rng.choice([500, 503, "reset", "short", *[None] * 12])
    yield
    proxy.fault_of = lambda _: None


@contextlib.contextmanager
def store_slow(proxy, rng):
    proxy.delay = 1
    yield
    proxy.delay = 0


SURVIVABLE = (frozen, hanging_opens, failing_opens, too_many_clients, cache_deleted)
STORE_FAULTS = (store_outage, store_flaky, store_slow)

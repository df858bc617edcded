import itertools
import logging
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import pytest

from feeder._client import daemon_socket
from feeder._io import remote
from tests.support import s3
from tests.support.corpora import STREAMS, make_corpus, write_config
from tests.support.processes import Daemon

SHARED = Path(__file__).resolve().parents[2] / "shared"
SLOWEST_FOLDERS = ("frameworks", "released", "cluster", "cli", "prepare", "server")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that neither process is left with one of them at the end."""
    items.sort(key=lambda item: item.path.parent.name not in SLOWEST_FOLDERS)


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("real test data is not present in ../shared")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Keeps the user's cache, and any launcher that runs the tests, out of them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDER_CACHE", str(tmp_path_factory.mktemp("cache")))
        sizes = "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"
        for name in ("RANK", "SLURM_CPUS_ON_NODE", "TORCHELASTIC_RUN_ID", *sizes):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _logging_restored():
    """A command that runs in this process takes over the log, which later tests listen to."""
    log = logging.getLogger("feeder")
    handlers, propagate, level = list(log.handlers), log.propagate, log.level
    yield
    log.handlers, log.propagate = handlers, propagate
    log.setLevel(level)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """60 clips by 3 speakers. Tests that change a corpus make their own."""
    return make_corpus(tmp_path_factory.mktemp("corpus"), 60)


@pytest.fixture(scope="session")
def config(tmp_path_factory, corpus):
    return write_config(tmp_path_factory.mktemp("config"), corpus, **STREAMS)


@pytest.fixture(scope="session")
def daemon(config):
    """A daemon with STREAMS, for tests that do it no harm."""
    with Daemon(config) as running:
        yield running


@pytest.fixture
def start():
    """Starts daemons that end with the test."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Daemon(*arguments, **options))


@pytest.fixture
def by_socket(monkeypatch):
    """This process's Loaders ask for no shared memory, like those of other hosts and releases."""
    monkeypatch.setattr(daemon_socket, "SUPPORTS_SHARED_MEMORY", False)


@pytest.fixture(params=["memory", "socket"])
def transport(request):
    if request.param == "socket":
        request.getfixturevalue("by_socket")
    elif not daemon_socket.SUPPORTS_SHARED_MEMORY:
        pytest.skip("shared memory needs Linux")
    return request.param


@pytest.fixture(scope="session")
def s3_port():
    with s3.s3_server() as port:
        yield port


@pytest.fixture
def short_backoff(monkeypatch):
    """This process's requests to a store are retried almost without a pause."""
    pause = timedelta(milliseconds=1)
    backoff = {"init_backoff": pause, "max_backoff": 2 * pause, "base": 2}
    monkeypatch.setitem(remote.RETRIES, "backoff", backoff)


_bucket_names = (f"bucket{number}" for number in itertools.count())


@pytest.fixture
def bucket(s3_port, monkeypatch, short_backoff):
    """An empty bucket on a real S3 server, which this process and its children read by a proxy."""
    bucket = s3.Bucket(s3_port, next(_bucket_names))
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    remote._store.cache_clear()
    yield bucket
    bucket.proxy.close()

"""A file system that fails for a while loses and changes nothing."""

import errno
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from feeder import DataError
from tests.support.batches import numpy_loader, run, unbroken
from tests.support.corpora import make_corpus, write_config
from tests.support.processes import feeder, patched_daemon
from tests.support.wire import await_status, status

# While the file `fault` exists, opening a clip of the corpus `nfs` fails with the errno in it.
FAULTY_FILES = """
from pathlib import Path
from feeder._io import batched_source, source
batched_source.load_kernel = lambda: None
open_file = source.FileSource.__init__

def open_or_fail(self, path):
    try:
        number = int(Path(sys.argv[1]).with_name("fault").read_text())
    except (OSError, ValueError):
        number = 0
    if number and "/nfs/" in path:
        raise OSError(number, os.strerror(number), path)
    open_file(self, path)

source.FileSource.__init__ = open_or_fail
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("outages")


@pytest.fixture(scope="module")
def address(folder):
    for name in ("nfs", "local"):
        (folder / name).mkdir()
    corpora = {name: make_corpus(folder / name, 24) for name in ("nfs", "local")}
    streams = {name: {"corpora": [name], "recipe": "tts", "batch_size": 4} for name in corpora}
    config = write_config(folder, corpora, server={"workers": 1}, **streams)
    with patched_daemon(config, FAULTY_FILES) as daemon:
        yield daemon.address


@contextmanager
def outage(folder, kind):
    if kind == "unmounted":
        (folder / "nfs/wavs").rename(folder / "away")
    else:
        (folder / "fault").write_text(str(getattr(errno, kind)))
    try:
        yield
    finally:
        if kind == "unmounted":
            (folder / "away").rename(folder / "nfs/wavs")
        (folder / "fault").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("seed", "kind"), [(0, "EIO"), (1, "ESTALE"), (2, "EMFILE"), (3, "unmounted")]
)
def test_an_outage_changes_nothing_and_delays_no_other_stream(folder, address, seed, kind):
    with ThreadPoolExecutor(1) as trainer, numpy_loader(address, "nfs", seed=seed) as loader:
        with outage(folder, kind):
            seen = trainer.submit(run, loader)
            await_status(address, lambda status: status["storage_errors"])
            assert len(unbroken(address, "local", seed=seed)) == 6
            assert not seen.done()
        assert seen.result() == unbroken(address, "nfs", seed=seed)
    assert status(address)["bad_clips"] == status(address)["storage_errors"] == []


def test_stats_and_status_name_the_storage(folder, address):
    with ThreadPoolExecutor(1) as trainer, numpy_loader(address, "nfs", seed=10) as loader:
        run(loader)
        with outage(folder, "EIO"):
            epochs = trainer.submit(run, loader, 3)
            await_status(address, lambda status: status["storage_errors"])
            assert "Waiting for storage. Cannot read" in feeder("status", address).stdout
        epochs.result()
        waits = loader.stats()["waited_on"]
    assert max(waits, key=waits.get) == "storage"


def test_past_the_timeout_the_error_names_the_file_and_the_cause(folder, address):
    with outage(folder, "EIO"):
        with (
            numpy_loader(address, "nfs", seed=11, timeout=3) as loader,
            pytest.raises(DataError, match=r"its storage.*nfs/wavs/\d+.wav: Input/output error"),
        ):
            run(loader)
        await_status(address, lambda status: not status["storage_errors"])

"""Today's Loader and daemon work with those of a release, as real processes.

Each Loader runs against each daemon, by socket and by shared memory. The release's Loader with the
release's daemon gives the expected values.
"""

import io
import itertools
import json
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.corpora import clip_id, make_corpus, write_config
from tests.support.processes import ROOT, Daemon, Process
from tests.support.wire import status

RELEASE = "344ea35"
TRAINER = Path(__file__).with_name("peer_trainer.py")
TRANSPORTS = ["socket", "memory"] if sys.platform == "linux" else ["socket"]
# The daemon compiles no kernel for these fields, so it starts quickly.
FIELDS = {
    "tokens": {"kind": "tokens"},
    "ragged_tokens": {"kind": "tokens", "ragged": True},
    "speaker": {"kind": "speaker"},
    "text": {"kind": "column", "column": "text"},
}


class Pair(NamedTuple):
    """Which version of the Loader talks to which version of the daemon, and how."""

    loader: str
    daemon: str
    transport: str


OTHER = {"released": "today", "today": "released"}
PAIRS = [Pair(*values) for values in itertools.product(OTHER, OTHER, TRANSPORTS)]
REFERENCE = Pair("released", "released", "socket")
each_pair = pytest.mark.parametrize("pair", PAIRS, ids="-".join)


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """The folder that holds the `feeder` package of each version."""
    command = ["git", "archive", "--format=zip", RELEASE, "feeder"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone that has the commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return {"released": folder, "today": ROOT}


@pytest.fixture(scope="module")
def reports(tmp_path_factory, roots):
    """Run peer_trainer.py for all pairs at once, and return what each has seen."""
    folder = tmp_path_factory.mktemp("peers")
    stream = {"fields": FIELDS, "batch_size": 4, "seed": 1}
    config = write_config(folder, make_corpus(folder, 20), train=stream)

    def options(version):
        env = {"PYTHONPATH": str(roots[version]), "FEEDER_CACHE": str(folder / f"cache-{version}")}
        return {"env": env, "cwd": roots[version]}

    def read_report(trainer, number):
        return json.loads(trainer.expect(r"report (.*)\n", number)[-1])

    with ExitStack() as stack:
        daemons = {name: stack.enter_context(Daemon(config, **options(name))) for name in roots}
        trainers = {}
        for pair in PAIRS:
            command = [sys.executable, TRAINER, daemons[pair.daemon].address, pair.transport]
            trainer = Process(command, stdin=subprocess.PIPE, **options(pair.loader))
            trainers[pair] = stack.enter_context(trainer)
            stack.enter_context(trainer.popen.stdin)

        seen = {}
        for pair, trainer in trainers.items():
            seen[pair] = read_report(trainer, 1)
            seen[pair]["daemon_status"] = status(daemons[pair.daemon].address)

        make_corpus(folder, 8, first=20, letters="ABC", speakers=["aaron"])
        for pair, trainer in trainers.items():
            # The states come from the other Loader, which ran against the other daemon.
            other = Pair(OTHER[pair.loader], OTHER[pair.daemon], pair.transport)
            states = [seen[other]["state"], seen[other]["end_state"]]
            print(json.dumps(states), file=trainer.popen.stdin, flush=True)
        for pair, trainer in trainers.items():
            seen[pair] |= read_report(trainer, 2)
            assert trainer.wait() == 0, trainer.log
    return seen


def ids_in(batches):
    return sorted(id for _, _, ids, *_ in batches for id in ids)


@each_pair
def test_the_pair_uses_the_intended_loader_and_transport(reports, roots, pair):
    seen = reports[pair]
    assert Path(seen["package"]).samefile(roots[pair.loader] / "feeder")
    trainers = seen["daemon_status"]["trainers"]
    (listed,) = (each for each in trainers if each["name"].endswith(f":{seen['pid']}"))
    assert listed["transport"] == pair.transport
    if pair.transport == "memory":
        assert seen["daemon_status"]["batches_lent"]


@each_pair
def test_epochs_are_the_same(reports, pair):
    seen, expected = reports[pair], reports[REFERENCE]
    assert [ids_in(epoch) for epoch in seen["epochs"]] == [list(map(clip_id, range(20)))] * 2
    assert seen["epochs"] == expected["epochs"]
    assert seen["info"] == expected["info"]


@each_pair
def test_fetch_infer_and_errors_are_the_same(reports, pair):
    seen, expected = reports[pair], reports[REFERENCE]
    assert seen["fetch"] == expected["fetch"]
    assert seen["infer"] == expected["infer"]
    assert seen["error"] == "DataError"


@each_pair
def test_a_state_from_the_other_version_resumes(reports, pair):
    seen, expected = reports[pair], reports[REFERENCE]
    assert seen["end_state"] == expected["end_state"]
    assert seen["resumed_at_end"] == expected["epochs"][1]
    # Today's state from the middle of an epoch has version 2. The release refuses it, and that
    # trainer goes on from its own state.
    assert seen["state_error"] == ("MismatchError" if pair.loader == "released" else None)
    assert seen["resumed"] == expected["epochs"][1][2:]


@each_pair
def test_a_refresh_gives_the_same_grown_corpus(reports, pair):
    seen, expected = reports[pair], reports[REFERENCE]
    assert ids_in(seen["refreshed"]) == list(map(clip_id, range(28)))
    for key in ("refreshed", "refreshed_info", "refreshed_state"):
        assert seen[key] == expected[key]

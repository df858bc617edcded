"""A trainer for test_released_peers.py that runs under whichever Feeder is on PYTHONPATH.

Usage: python peer_trainer.py ADDRESS TRANSPORT
It prints two reports as JSON. Between them, it reads two Loader states from standard input.
"""

import importlib
import json
import os
import sys
from pathlib import Path

import feeder


def describe(batch):
    def plain(value):
        if isinstance(value, list):
            return [plain(row) for row in value]
        return value if isinstance(value, str) else [value.dtype.name, value.shape, value.tolist()]

    fields = [[name, plain(value)] for name, value in batch.items()]
    return [batch.epoch, batch.step, batch.ids, plain(batch.repeated), fields]


def report(**values):
    print("report", json.dumps(values), flush=True)


def error_of(function, *arguments):
    try:
        function(*arguments)
    except feeder.FeederError as error:
        return type(error).__name__
    return None


address, transport = sys.argv[1:]
package = Path(feeder.__file__).parent
if transport == "socket":
    if (package / "_trainer/link.py").exists():  # the release
        importlib.import_module("feeder._trainer.link").IS_POSSIBLE = False
    else:
        importlib.import_module("feeder._client.daemon_socket").SUPPORTS_SHARED_MEMORY = False

with feeder.Loader(address, output="numpy", timeout=60) as loader:
    first_epoch = [describe(batch) for batch in loader]
    end_state = loader.state_dict()
    second_epoch = []
    for batch in loader:
        second_epoch.append(describe(batch))
        if batch.step == 1:
            state = loader.state_dict()
    report(
        pid=os.getpid(),
        package=str(package),
        info=loader.info,
        epochs=[first_epoch, second_epoch],
        state=state,
        end_state=end_state,
        fetch=describe(loader.fetch(["wavs/007.wav", "wavs/002.wav"])),
        infer=describe(loader.infer([{"text": "abc", "speaker": "bob"}])),
        error=error_of(loader.fetch, ["absent.wav"]),
    )
    # The Loader stays open meanwhile, so that the daemon's status still lists this trainer.
    other_state, other_end_state = json.loads(sys.stdin.readline())

with feeder.Loader(address, output="numpy", timeout=60) as loader:
    loader.load_state_dict(other_end_state)
    resumed_at_end = [describe(batch) for batch in loader]
    state_error = error_of(loader.load_state_dict, other_state)
    if state_error:
        loader.load_state_dict(state)
    resumed = [describe(batch) for batch in loader]
    loader.refresh()
    report(
        resumed_at_end=resumed_at_end,
        state_error=state_error,
        resumed=resumed,
        refreshed=[describe(batch) for batch in loader],
        refreshed_info=loader.info,
        refreshed_state=loader.state_dict(),
    )

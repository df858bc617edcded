"""Uses Feeder as a user would, in the current folder, and saves what it got in results.npz."""

import json
import platform
import re
import subprocess
import sys
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np

from feeder import DaemonError, Loader

FEEDER = [sys.executable, "-m", "feeder"]
STREAMS = ("train", "crops", "related", "stored", "packed")
TIMEOUT_SECONDS = 1800  # An emulated processor takes minutes to compile the kernels.


def feeder(*arguments: str) -> bytes:
    print("feeder", *arguments)
    command = [*FEEDER, *arguments]
    return subprocess.check_output(command, timeout=TIMEOUT_SECONDS)


@contextmanager
def daemon(config: str):
    print("feeder serve", config)
    command = [*FEEDER, "serve", config, "--bind", "tcp://127.0.0.1:*"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        log = b""
        try:
            while not (listening := re.search(rb"Listening on ([^\s,]+)", log)):
                log += (line := process.stdout.readline())
                assert line, "The daemon ended."
            yield listening[1].decode()
        except BaseException:
            process.kill()
            print((log + process.stdout.read()).decode("ascii", "backslashreplace"))
            raise
        process.terminate()


def open_loader(source: str, stream: str = "train", **options) -> Loader:
    return Loader(source, stream, output="numpy", timeout=TIMEOUT_SECONDS, **options)


def to_arrays(batches) -> dict[str, np.ndarray]:
    arrays = {}
    for batch in batches:
        assert not np.any(batch.repeated), f"One of {batch.ids!a} is a substitute."
        for name, value in (*batch.items(), ("ids", batch.ids)):
            arrays[f"{name} at {batch.epoch}.{batch.step}"] = np.array(value)
    assert arrays, "There was no batch."
    return arrays


def read_epoch(source: str, stream: str = "train", **options) -> dict[str, np.ndarray]:
    print("An epoch of", stream, "from", source)
    with open_loader(source, stream, **options) as loader:
        return to_arrays(loader)


def use_shared_daemon(results: dict) -> None:
    with daemon("config.toml") as address:
        results |= {stream: read_epoch(address, stream) for stream in STREAMS}
        with open_loader(address) as loader:
            first = to_arrays(islice(loader, 2))
            state = json.dumps(loader.state_dict())
        (status,) = json.loads(feeder("status", address, "--json"))["daemons"]
        assert len(status["streams"]) == len(STREAMS), status
        assert b"related" in feeder("status", address)
    # The state holds the fingerprints, so equal states mean that a checkpoint can move.
    results["resume"] = {"state": np.array(state)}

    print("Resuming with a private daemon")
    with open_loader("config.toml") as loader:
        loader.load_state_dict(json.loads(state))
        np.testing.assert_equal(first | to_arrays(loader), results["train"])


def refresh(results: dict) -> None:
    print("Refreshing with a private daemon")
    with open_loader("config.toml") as loader:
        np.testing.assert_equal(to_arrays(loader), results["train"])
        clips = loader.info["clips"]
        with Path("speech/list.txt").open("ab") as manifest:
            manifest.write(Path("more.txt").read_bytes())
        feeder("prepare")
        loader.refresh()
        results["refreshed"] = to_arrays(loader)
        assert loader.info["clips"] > clips


def use_keys(results: dict) -> None:
    feeder("keygen", "keys", "trainer", "removed")
    Path("keys/removed.public").unlink()
    config = Path("config.toml").read_text().replace("[server]", '[server]\nkeys = "keys"')
    Path("with-keys.toml").write_text(config)
    with daemon("with-keys.toml") as address:
        with np.testing.assert_raises_regex(DaemonError, "does not list this client"):
            read_epoch(address, "packed", keys="keys/removed.secret")
        np.testing.assert_equal(read_epoch(address, "packed", keys="keys"), results["packed"])
        assert b"related" in feeder("status", address, "--keys", "keys/trainer.secret")


def main() -> None:
    print(f"Python {platform.python_version()} on {sys.platform}, {platform.machine()}")
    feeder("prepare")
    report = json.loads(feeder("check", "--deep", "--json"))
    results = {"check": {name: each["clips"] for name, each in report["streams"].items()}}
    assert b"related" in feeder("check", "--items")
    use_shared_daemon(results)
    refresh(results)
    use_keys(results)
    flat = {f"{part} {name}": each for part in results for name, each in results[part].items()}
    np.savez("results.npz", **flat)


if __name__ == "__main__":
    main()

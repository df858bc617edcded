"""Measures a warm start, what sharing builds saves, and what encryption costs.

python -m benchmarks.daemon
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.support import make_corpus, serving, status
from feeder import Loader

SETTINGS = """
server.workers = 2
corpora.main.path = "list.txt"
streams.train = { recipe = "tts", batch_size = 32 }
"""


def time_warm_start(folder):
    """Returns the seconds from a trainer's start to its first batch, with a private daemon."""
    (folder / "config.toml").write_text(SETTINGS)
    script = "import feeder; next(iter(feeder.Loader('config.toml', output='numpy'))); print()"
    environment = os.environ | {"FEEDER_CACHE": str(folder.parent / "cache")}
    times = []
    for _ in range(6):
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-uc", script], cwd=folder, env=environment, stdout=subprocess.PIPE
        ) as trainer:
            assert trainer.stdout.readline()
            times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def measure_builds(folder, trainers):
    """Returns the builds and worker seconds for two epochs. The trainers start 0.2 s apart."""

    def train(number):
        time.sleep(0.2 * number)
        with Loader(daemon.address, output="numpy") as loader:
            for _ in itertools.chain(loader, loader):
                time.sleep(0.05)

    with serving(folder, SETTINGS) as daemon, ThreadPoolExecutor(trainers) as threads:
        list(threads.map(train, range(trainers)))
        found = status(daemon.address)
    return np.array([found["streams"][0]["batches_built"], sum(found["stage_seconds"].values())])


def batches_per_second(folder, keys):
    settings = SETTINGS + "server.shared_memory = false\n"
    settings += "server.keys = 'keys'" if keys else ""
    with (
        serving(folder, settings) as daemon,
        Loader(daemon.address, output="numpy", keys=keys) as loader,
    ):
        next(iter(loader))
        began = time.perf_counter()
        batches = sum(1 for _ in range(3) for _ in loader)
        return batches / (time.perf_counter() - began)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "corpus")).mkdir()
        make_corpus(folder, 2048)
        print(f"Warm start to the first batch: {time_warm_start(folder):.2f} s")
        builds, seconds = np.median(
            [measure_builds(folder, 4) / measure_builds(folder, 1) for _ in range(5)], axis=0
        )
        print(f"Four trainers over one: {builds:.2f}x the builds, {seconds:.2f}x the worker time")
        keygen = [sys.executable, "-m", "feeder", "keygen"]
        subprocess.run(keygen, cwd=folder, check=True, capture_output=True)
        ratios = [
            batches_per_second(folder, folder / "keys") / batches_per_second(folder, None)
            for _ in range(3)
        ]
        print(f"With keys over without: {statistics.median(ratios):.2f}x the batches a second")

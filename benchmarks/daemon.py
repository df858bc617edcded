"""A warm start, and what sharing builds saves.

python -m benchmarks.daemon
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.support import make_corpus, serving, worker_seconds
from feeder import Loader

SETTINGS = """
server.workers = 2
corpora.main.path = "list.txt"
streams.train = { recipe = "tts", batch_size = 32 }
"""


def warm_start(folder):
    """From a trainer's first line to its first batch, with a private daemon."""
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


def cost(folder, trainers):
    """Worker seconds for five epochs, with each trainer starting 0.1 s after the one before."""

    def train(number):
        time.sleep(0.1 * number)
        with Loader(daemon.address, output="numpy") as loader:
            for _ in range(5):
                for _ in loader:
                    time.sleep(0.02)

    with serving(folder, SETTINGS) as daemon, ThreadPoolExecutor(trainers) as threads:
        list(threads.map(train, range(trainers)))
        return worker_seconds(daemon.address)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "corpus")).mkdir()
        make_corpus(folder, 2048)
        print(f"Warm start to the first batch: {warm_start(folder):.2f} s")
        ratios = sorted(cost(folder, 4) / cost(folder, 1) for _ in range(3))
        print("Worker time of four trainers over one:", ", ".join(f"{r:.2f}x" for r in ratios))

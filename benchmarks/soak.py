"""Runs 64 trainers for ten minutes, while daemons are killed at random.

    python -m benchmarks.soak [--minutes 10]

Eight jobs of eight ranks each read from three replicas, and check every batch against an unbroken
run's. Two replicas are killed and restarted again and again. The third lives throughout, so that
its memory can be followed.
"""

import argparse
import itertools
import logging
import random
import socket
import tempfile
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.support import DaemonProcess, make_corpus, serving
from feeder import Loader

JOBS, RANKS, EPOCHS, QUEUE_MB, STEP_SECONDS = 8, 8, 12, 256, 0.5
TRAINERS = list(itertools.product(range(JOBS), range(RANKS)))
SETTINGS = f"""
server = {{ workers = 2, queue_mb = {QUEUE_MB} }}
corpora.main.path = "list.txt"
streams.train = {{ recipe = "tts", batch_seconds = 100 }}
"""


def checksums(source, job, rank):
    """Yields each batch's position, ids and checksums, repeating the same epochs for ever."""
    with Loader(source, seed=job, rank=rank, world_size=RANKS, output="numpy") as loader:
        for epoch in itertools.cycle(range(EPOCHS)):
            loader.set_epoch(epoch)
            for batch in loader:
                yield batch.epoch, batch.step, batch.ids, [*map(zlib.crc32, batch.values())]


def reference_checksums(address, job, rank):
    with Loader(address, world_size=RANKS, rank=rank, output="numpy") as loader:
        return list(itertools.islice(checksums(address, job, rank), EPOCHS * len(loader)))


def train(addresses, trainer, expected, stop):
    counts = Counter()
    for got, reference in zip(checksums(addresses, *trainer), itertools.cycle(expected)):
        counts["right" if got == reference else "wrong"] += 1
        if stop.wait(STEP_SECONDS):
            break
    return counts


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def soak(folder, minutes):
    with serving(folder, SETTINGS) as daemon:
        expected = {trainer: reference_checksums(daemon.address, *trainer) for trainer in TRAINERS}
    rng, stop, kills = random.Random(0), threading.Event(), 0
    daemons = [DaemonProcess(folder, SETTINGS, free_address()) for _ in range(3)]
    addresses, watched = [daemon.address for daemon in daemons], daemons[2].process
    idle, peaks = watched.memory_info().rss / 2**20, Counter()
    with ThreadPoolExecutor(len(TRAINERS)) as threads:
        runs = [threads.submit(train, addresses, t, expected[t], stop) for t in TRAINERS]
        began = time.monotonic()
        try:
            while (minute := int((time.monotonic() - began) / 60)) < minutes:
                peaks[minute] = max(peaks[minute], watched.memory_info().rss / 2**20)
                time.sleep(0.1)
                victim = rng.randrange(2)
                if rng.random() < 0.02 and daemons[victim].process.poll() is None:
                    daemons[victim].kill()
                    kills += 1
                elif rng.random() < 0.05 and daemons[victim].process.poll() is not None:
                    daemons[victim] = DaemonProcess(folder, SETTINGS, addresses[victim])
        finally:
            stop.set()
            counts = sum((run.result() for run in runs), Counter())
            for daemon in daemons:
                daemon.kill()
    print(f"{counts['right']:,} right and {counts['wrong']} wrong batches, over {kills} kills")
    print(f"Resident MB of the surviving daemon, with queue_mb = {QUEUE_MB}: {idle:.0f} when idle;")
    print("peak in each minute:", ", ".join(f"{peak:.0f}" for peak in peaks.values()))
    return counts["wrong"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=int, default=10)
    logging.getLogger("feeder").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "corpus")).mkdir()
        make_corpus(folder, 1024)
        raise SystemExit(soak(folder, parser.parse_args().minutes) > 0)

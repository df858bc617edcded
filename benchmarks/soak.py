"""Runs 64 trainers for ten minutes, while faults are injected at random.

    python -m benchmarks.soak [--minutes 10]

Eight jobs of eight ranks read from three replicas, with keys, and check every batch against an
unbroken run's. Six jobs read local files, and two read tar shards in an S3 server. Each replica and
the store get one fault after another, from faults.py. One replica is never killed, so that its
memory and descriptors can be followed. It needs `minio` (conda-forge's minio-server) on PATH.
"""

import argparse
import contextlib
import itertools
import logging
import random
import resource
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks import faults
from benchmarks.support import make_corpus, make_shards, print_table
from feeder import Loader
from tests.support import s3

JOBS, BUCKET_JOBS, RANKS, EPOCHS, QUEUE_MB = 8, 2, 8, 6, 256
STEP_SECONDS, HANG_SECONDS = 0.5, 120
FAULT_SECONDS, PAUSE_SECONDS = (2, 15), (2, 20)
TRAINERS = list(itertools.product(range(JOBS), range(RANKS)))
SETTINGS = """
server = {{ workers = 2, queue_mb = {queue_mb}, keys = "{keys}" }}
corpora.local.path = "{manifest}"
corpora.bucket.path = "{url}"
streams.local = {{ recipe = "tts", batch_seconds = 100, corpora = ["local"] }}
streams.bucket = {{ recipe = "tts", batch_seconds = 25, corpora = ["bucket"] }}
"""


def open_loader(addresses, keys, job, rank):
    stream, place = "bucket" if job < BUCKET_JOBS else "local", {"rank": rank, "world_size": RANKS}
    options = {"output": "numpy", "timeout": HANG_SECONDS, "keys": keys / "trainer.secret"}
    return Loader(addresses, stream, seed=job, **place, **options)


def checksums(loader, epochs):
    """Yields each batch's position, ids and checksums."""
    for epoch in epochs:
        loader.set_epoch(epoch)
        for batch in loader:
            yield batch.epoch, batch.step, batch.ids, [*map(zlib.crc32, batch.values())]


def train(loader, expected, stop):
    """Returns the counts of right and wrong batches, and the longest wait for one."""
    counts, longest, asked = Counter(), 0, time.monotonic()
    with loader:
        batches = checksums(loader, itertools.cycle(range(EPOCHS)))
        for got, reference in zip(batches, itertools.cycle(expected)):
            counts["right" if got == reference else "wrong"] += 1
            longest = max(longest, time.monotonic() - asked)
            if stop.wait(STEP_SECONDS):
                break
            asked = time.monotonic()
    return counts, longest


def inject(target, kinds, seed, stop):
    rng, counts = random.Random(seed), Counter()
    while not stop.wait(rng.uniform(*PAUSE_SECONDS)):
        with (fault := rng.choice(kinds))(target, rng):
            stop.wait(rng.uniform(*FAULT_SECONDS))
        counts[fault.__name__] += 1
    return counts


def trainers_figures():
    """Their own MB, their descriptors, and their mappings of daemons' queues.

    The resident size would count a queue once for each of the 64 trainers that maps it.
    """
    memory, maps = psutil.Process().memory_info(), Path("/proc/self/maps").read_text()
    return (memory.rss - memory.shared) / 2**20, psutil.Process().num_fds(), maps.count("/memfd:")


def watch(daemon, minutes):
    """Returns [minutes, samples, figures]. A fault raises some figures for as long as it lasts."""
    samples = []
    for _ in range(minutes * 60):
        time.sleep(1)
        own = [daemon.memory_info().rss / 2**20, daemon.num_fds(), daemon.num_threads()]
        samples.append([*own, *trainers_figures()])
    return np.reshape(samples, (minutes, 60, -1))


def soak(replicas, proxy, keys, minutes):
    addresses, stop, expected = [each.address for each in replicas], threading.Event(), {}
    for trainer in TRAINERS:
        with open_loader(addresses[0], keys, *trainer) as loader:
            expected[trainer] = list(checksums(loader, range(EPOCHS)))
    mortal = (*faults.SURVIVABLE, faults.killed, faults.killed)
    targets = zip(
        (*replicas, proxy), (mortal, mortal, faults.SURVIVABLE, faults.STORE_FAULTS), strict=True
    )
    with ThreadPoolExecutor(len(TRAINERS) + len(replicas) + 1) as threads:
        loaders = {trainer: open_loader(addresses, keys, *trainer) for trainer in TRAINERS}
        runs = [threads.submit(train, loaders[each], expected[each], stop) for each in TRAINERS]
        injectors = [threads.submit(inject, *each, n, stop) for n, each in enumerate(targets)]
        try:
            samples = watch(replicas[-1].process, minutes)
        finally:
            stop.set()

    print("Faults:", dict(sum((each.result() for each in injectors), Counter())))
    errors = Counter(repr(run.exception()) for run in runs if run.exception())
    results = [run.result() for run in runs if not run.exception()]
    counts = sum((counts for counts, _ in results), Counter())
    print(f"{counts['right']:,} right and {counts['wrong']} wrong batches")
    print(f"The longest wait for a batch: {max(wait for _, wait in results):.0f} s")
    print(f"{errors.total()} trainers hung or failed", *errors, sep="\n")
    names = ["Daemon: MB", "Descriptors", "Threads", "Trainers: MB", "Descriptors", "Mappings"]
    rows = [
        [str(minute), *(f"{np.median(each):.0f} ({each.max():.0f})" for each in own.T)]
        for minute, own in enumerate(samples, 1)
    ]
    print_table("The median, and the peak", ["Minute", *names], rows)
    return counts["wrong"] + errors.total()


def main(folder, minutes, stack):
    (folder / "corpus").mkdir()
    make_shards(corpus := make_corpus(folder / "corpus", 1024))
    bucket = s3.Bucket(stack.enter_context(s3.s3_server(minio=True)), "soak")
    stack.callback(bucket.proxy.close)
    keys = folder / "keys"
    subprocess.run([sys.executable, "-m", "feeder", "keygen", keys], check=True)
    url = bucket.upload(corpus.shards)
    settings = SETTINGS.format(queue_mb=QUEUE_MB, keys=keys, manifest=corpus.manifest, url=url)
    replicas = [
        faults.Replica(folder / name, settings, bucket.environment, stack) for name in "abc"
    ]
    return soak(replicas, bucket.proxy, keys, minutes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=int, default=10)
    logging.getLogger("feeder").setLevel(logging.ERROR)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as resources:
        raise SystemExit(main(Path(scratch), parser.parse_args().minutes, resources) > 0)

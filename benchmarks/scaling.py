"""Measures what decides the speed on other hosts: memory, workers, the GIL, waiting and disks.

    python -m benchmarks.scaling [--parts workers gil] [--recordings LJSpeech-1.1/wavs]

It needs Linux and a C compiler. `memory` and `disk` measure the first of the workloads.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import torch

from benchmarks.peers import SIDES, as_batches, feeder, feeder_loader, feeder_settings
from benchmarks.shims import shim
from benchmarks.support import RATE, print_table
from benchmarks.throughput import print_sides
from benchmarks.timing import (
    installed_sides,
    skip_prefetched,
    start_sides,
    time_batches,
    wait_until_idle,
)
from benchmarks.workloads import HOP, WORKLOADS, add_corpus_options, corpora

STEP_OVER_INTERVAL = 1.5
OPEN_DELAY_NS = 20_000_000
DISK_SIDES = ["feeder", "tuned", "tuned-readers", "spdl-readers"]
# On a second thread, loops that keep the GIL take turns with hashing, which frees it.
KNOWN_MIX = """
import hashlib, sys, threading, time
def mix(seconds, hash=hashlib.sha256(), data=bytes(2**19)):
    for _ in range(1000):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass
        hash.update(data)
    print(1000 * seconds / time.thread_time())
threading.Thread(target=mix, args=[float(sys.argv[1])]).start()
"""


def memory(workloads, options):
    """Measures the peak PSS of a loader's processes, without the trainer and queued batches."""

    def pss_mb():
        maps = (m for child in psutil.Process().children(True) for m in child.memory_maps())
        return sum(m.pss for m in maps if not m.path.startswith(("/memfd:", "/dev/shm/"))) / 2**20

    def peak(side):
        # In shared memory the queue is a mapping of its own, which can be told from the rest.
        with SIDES[side].open(workload._replace(shared_memory=True), corpus) as batches:
            return max(pss_mb() for _ in itertools.islice(batches, 0, 64, 8))

    _, workload, corpus = workloads[0]
    sizes = {side: peak(side) for side in ("feeder", "usual", "tuned")}
    rows = [[SIDES[s].title, f"{n:.0f}", f"{sizes['feeder'] / n:.2f}x"] for s, n in sizes.items()]
    print_table("Memory beyond the queue:", ["Loader", "PSS, MB", "Feeder over it"], rows)


def workers(workloads, options):
    def two_over_one(speed):
        pairs = [(speed(1), speed(2)) for _ in range(options.rounds)]
        ratio = statistics.median(two / one for one, two in pairs)
        return f"{ratio:.2f}x of {statistics.median(one for one, _ in pairs):,.0f}"

    def served(count):
        wait_until_idle()
        return time_batches((one, two)[count - 1], options.seconds)["speed"]

    rows = []
    for _, workload, corpus in workloads:
        with feeder(workload, corpus, workers=1) as one, feeder(workload, corpus, workers=2) as two:
            for batches in (one, two):
                _warm_up(batches)
            through_daemon = two_over_one(served)
        bare_threads = two_over_one(_without_daemon(workload, corpus, options))
        rows.append([workload.title, through_daemon, bare_threads])
    header = ["Work", "Through the daemon", "Bare threads"]
    print_table("Two workers over one, and one's audio s/s:", header, rows)


def _without_daemon(workload, corpus, options):
    """Returns a function that measures the audio s/s of N threads, with no daemon or trainer."""
    from feeder._config.config import load_config
    from feeder._core.stopwatch import Stopwatch
    from feeder._server.arena import BlockAllocator
    from feeder._server.plan_cache import BatchJobLookahead
    from feeder._stream.catalog import StreamCatalog

    folder = corpus.manifest.parent
    cache = f"server.cache = '{folder}-cache'"
    (folder / "bare.toml").write_text(feeder_settings(workload, corpus) + cache)
    stream = StreamCatalog(load_config(folder / "bare.toml")).stream("train")
    plan = stream.plan(epoch := stream.epoch())
    largest = max(stream.job(epoch, plan, step, 0).nbytes for step in range(plan.steps))
    blocks = np.ones((2, largest + 4096), np.uint8)

    def build(thread):
        count, frames, lookahead, began = 0, 0, BatchJobLookahead(), time.perf_counter()
        while (elapsed := time.perf_counter() - began) < options.seconds:
            step = (count + thread * plan.steps // 2) % plan.steps
            job = lookahead.job(stream, epoch, plan, step, 0)
            batch = job.build(Stopwatch(), BlockAllocator(blocks[thread]))
            frames += int(batch.values[f"{workload.fields[0]}_lengths"].sum())
            count += 1
        return frames * HOP / RATE / elapsed

    def speed(count):
        with ThreadPoolExecutor(count) as threads:
            return sum(threads.map(build, range(count)))

    stream.job(epoch, plan, 0, 0).build(Stopwatch())
    return speed


def gil(workloads, options):
    rows = []
    with shim("gil") as (environment, counters):
        for seconds in (10e-6, 50e-6):
            counters[:] = 0
            command = [sys.executable, "-c", KNOWN_MIX, str(seconds)]
            known = float(subprocess.check_output(command, env=os.environ | environment))
            found = counters[3] / max(counters[4], 1)
            print(f"A mix that holds the GIL for {known:.1%} of its time measures {found:.1%}.")
            assert abs(found - known) < 0.015, (
                "a busy machine, or a Python whose GIL is built differently"
            )
        for _, workload, corpus in workloads:
            with feeder(workload, corpus, environment=environment) as batches:
                _warm_up(batches)
                counters[:], count = 0, 0
                end = time.perf_counter() + options.seconds * options.rounds
                while time.perf_counter() < end:
                    count += bool(next(batches))
                socket_thread, _, _, held, cpu, acquisitions = counters[:6].tolist()
            shares = (f"{part / cpu:.1%}" for part in (held, held + socket_thread))
            each = (
                f"{part / count:,.0f}" for part in (held / 1e3, socket_thread / 1e3, acquisitions)
            )
            rows.append([workload.title, *shares, *each])
    header = ["Work", "Workers", "With the socket thread"]
    header += ["Workers' us a batch", "Socket thread's", "Takes a batch"]
    print_table("Time with the GIL, over the workers' CPU time:", header, rows)


def waiting(workloads, options):
    """Measures the waits of a trainer that sleeps during its step, as if it waited for a GPU."""

    def train(batches, interval):
        waits, began = [], time.perf_counter()
        while (asked := time.perf_counter()) - began < options.seconds * options.rounds:
            batch = next(batches)
            waits.append(time.perf_counter() - asked)
            time.sleep(STEP_OVER_INTERVAL * interval)
            del batch
        return waits, asked - began

    rows = []
    for _, workload, corpus in workloads:
        with feeder_loader(workload, corpus) as batches:
            _warm_up(timed := as_batches(workload, batches))
            interval = 1 / time_batches(timed, 2 * options.seconds)["batches"]
            train(batches, interval)  # untimed: both processes fault in their buffers
            waits, elapsed = train(batches, interval)
        times = interval, (elapsed - sum(waits)) / len(waits), statistics.median(waits)
        share = f"{sum(waits) / elapsed:.2%}"
        rows.append([workload.title, *(f"{each * 1e3:.3f}" for each in times), share])
    header = ["Work", "Build interval, ms", "Step, ms", "Median wait, ms", "Time spent waiting"]
    print_table(f"A trainer whose step takes {STEP_OVER_INTERVAL}x the interval:", header, rows)


def disk(workloads, options):
    name, workload, corpus = workloads[0]
    sides = list(installed_sides(options.sides))
    with shim("slow_open") as (environment, counters):
        results = {}
        for side in sides:
            counters[:] = 0  # indexing and the checked epoch are not delayed
            with start_sides(name, corpus, [side], environment) as run_rounds:
                counters[0] = OPEN_DELAY_NS
                results |= run_rounds(1, options.seconds * options.rounds)
                counters[0] = 0
            clips = results[side]["speed"] * options.seconds * options.rounds
            clips /= workload.crop / workload.rate or corpus.samples.max() / workload.rate
            assert counters[1] >= clips, (
                f"{SIDES[side].title} opens files in a way that the shim misses"
            )
    print_sides(f"{workload.title}, with {OPEN_DELAY_NS / 1e6:.0f} ms added to each open:", results)


def _warm_up(batches):
    """Runs until the kernels are compiled and the queue has been filled once."""
    skip_prefetched(batches)
    time_batches(batches, 0.5)


# Memory comes first: once this process has loaded Numba, a daemon's share of its pages shrinks.
PARTS = {part.__name__: part for part in (memory, workers, gil, waiting, disk)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_corpus_options(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=DISK_SIDES, help="of `disk`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="of each round, at least")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with corpora(options) as corpus_for:
        workloads = [
            (name, WORKLOADS[name], corpus_for(WORKLOADS[name])) for name in options.workloads
        ]
        for name, part in PARTS.items():
            if name in options.parts:
                part(workloads, options)


if __name__ == "__main__":
    main()

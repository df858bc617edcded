"""What decides Feeder's speed on other hosts: memory, workers, the GIL, waiting and slow disks.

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
from benchmarks.turns import installed, skip_prefetched, started, time_batches, wait_until_idle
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


def memory(works, options):
    """The peak PSS of a loader's processes, but for the trainer and the batches on their way."""

    def pss_mb():
        maps = (m for child in psutil.Process().children(True) for m in child.memory_maps())
        return sum(m.pss for m in maps if not m.path.startswith(("/memfd:", "/dev/shm/"))) / 2**20

    def peak(side):
        # In shared memory the queue is a mapping of its own, which can be told from the rest.
        with SIDES[side].open(work._replace(shared_memory=True), corpus) as batches:
            return max(pss_mb() for _ in itertools.islice(batches, 0, 64, 8))

    _, work, corpus = works[0]
    sizes = {side: peak(side) for side in ("feeder", "usual", "tuned")}
    rows = [[SIDES[s].title, f"{n:.0f}", f"{sizes['feeder'] / n:.2f}x"] for s, n in sizes.items()]
    print_table("Memory beyond the queue:", ["Loader", "PSS, MB", "Feeder over it"], rows)


def workers(works, options):
    def two_over_one(speed):
        pairs = [(speed(1), speed(2)) for _ in range(options.rounds)]
        ratio = statistics.median(two / one for one, two in pairs)
        return f"{ratio:.2f}x of {statistics.median(one for one, _ in pairs):,.0f}"

    def served(count):
        wait_until_idle()
        return time_batches((one, two)[count - 1], options.seconds)["speed"]

    rows = []
    for _, work, corpus in works:
        with feeder(work, corpus, workers=1) as one, feeder(work, corpus, workers=2) as two:
            for batches in (one, two):
                _warm(batches)
            through_daemon = two_over_one(served)
        rows.append([work.title, through_daemon, two_over_one(_bare(work, corpus, options))])
    header = ["Work", "Through the daemon", "Bare threads"]
    print_table("Two workers over one, and one's audio s/s:", header, rows)


def _bare(work, corpus, options):
    """A function from a number of threads to audio s/s, with no daemon and no trainer."""
    from feeder._config.config import load_config
    from feeder._core.stopwatch import Stopwatch
    from feeder._server.arena import BlockAllocator
    from feeder._server.plan_cache import JobLookahead
    from feeder._stream.catalog import StreamCatalog

    folder = corpus.manifest.parent
    cache = f"server.cache = '{folder}-cache'"
    (folder / "bare.toml").write_text(feeder_settings(work, corpus) + cache)
    stream = StreamCatalog(load_config(folder / "bare.toml")).stream("train")
    plan = stream.plan(epoch := stream.epoch())
    largest = max(stream.job(epoch, plan, step, 0).nbytes for step in range(plan.steps))
    blocks = np.ones((2, largest + 4096), np.uint8)

    def build(thread):
        count, frames, ahead, began = 0, 0, JobLookahead(), time.perf_counter()
        while (elapsed := time.perf_counter() - began) < options.seconds:
            step = (count + thread * plan.steps // 2) % plan.steps
            job = ahead.job(stream, epoch, plan, step, 0)
            batch = job.build(Stopwatch(), BlockAllocator(blocks[thread]))
            frames += int(batch.values[f"{work.fields[0]}_lengths"].sum())
            count += 1
        return frames * HOP / RATE / elapsed

    def speed(count):
        with ThreadPoolExecutor(count) as threads:
            return sum(threads.map(build, range(count)))

    stream.job(epoch, plan, 0, 0).build(Stopwatch())
    return speed


def gil(works, options):
    rows = []
    with shim("gil") as (environment, counters):
        for seconds in (10e-6, 50e-6):
            counters[:] = 0
            command = [sys.executable, "-c", KNOWN_MIX, str(seconds)]
            known = float(subprocess.check_output(command, env=os.environ | environment))
            found = counters[3] / max(counters[4], 1)
            print(f"A mix that holds the GIL for {known:.1%} of its time measures {found:.1%}.")
            assert abs(found - known) < 0.015, "a busy machine, or a Python of another make"
        for _, work, corpus in works:
            with feeder(work, corpus, environment=environment) as batches:
                _warm(batches)
                counters[:], count = 0, 0
                end = time.perf_counter() + options.seconds * options.rounds
                while time.perf_counter() < end:
                    count += bool(next(batches))
                loop, _, _, held, cpu, takes = counters[:6].tolist()
            shares = (f"{part / cpu:.1%}" for part in (held, held + loop))
            each = (f"{part / count:,.0f}" for part in (held / 1e3, loop / 1e3, takes))
            rows.append([work.title, *shares, *each])
    header = ["Work", "Workers", "With the socket thread"]
    header += ["Workers' us a batch", "Socket thread's", "Takes a batch"]
    print_table("Time with the GIL, over the workers' CPU time:", header, rows)


def waiting(works, options):
    """The trainer sleeps through its step, as one does that waits for a GPU."""

    def train(batches, interval):
        waits, began = [], time.perf_counter()
        while (asked := time.perf_counter()) - began < options.seconds * options.rounds:
            batch = next(batches)
            waits.append(time.perf_counter() - asked)
            time.sleep(STEP_OVER_INTERVAL * interval)
            del batch
        return waits, asked - began

    rows = []
    for _, work, corpus in works:
        with feeder_loader(work, corpus) as batches:
            _warm(timed := as_batches(work, batches))
            interval = 1 / time_batches(timed, 2 * options.seconds)["batches"]
            train(batches, interval)  # in which both sides fault in the memory for a full stock
            waits, elapsed = train(batches, interval)
        times = interval, (elapsed - sum(waits)) / len(waits), statistics.median(waits)
        share = f"{sum(waits) / elapsed:.2%}"
        rows.append([work.title, *(f"{each * 1e3:.3f}" for each in times), share])
    header = ["Work", "Build interval, ms", "Step, ms", "Median wait, ms", "Time spent waiting"]
    print_table(f"A trainer whose step takes {STEP_OVER_INTERVAL}x the interval:", header, rows)


def disk(works, options):
    name, work, corpus = works[0]
    sides = list(installed(options.sides))
    with shim("slow_open") as (environment, counters):
        figures = {}
        for side in sides:
            counters[:] = 0  # indexing and the checked epoch are not delayed
            with started(name, corpus, [side], environment) as take_turns:
                counters[0] = OPEN_DELAY_NS
                figures |= take_turns(1, options.seconds * options.rounds)
                counters[0] = 0
            clips = figures[side]["speed"] * options.seconds * options.rounds
            clips /= work.crop / work.rate or corpus.samples.max() / work.rate
            assert counters[1] >= clips, f"{SIDES[side].title} opens files behind the shim's back"
    print_sides(f"{work.title}, with {OPEN_DELAY_NS / 1e6:.0f} ms added to each open:", figures)


def _warm(batches):
    """Past compiling, and past the first fill of the queue."""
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
        works = [(name, WORKLOADS[name], corpus_for(WORKLOADS[name])) for name in options.workloads]
        for name, part in PARTS.items():
            if name in options.parts:
                part(works, options)


if __name__ == "__main__":
    main()

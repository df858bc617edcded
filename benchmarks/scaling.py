"""Measures what decides the speed on other hosts: workers, the GIL, memory, waiting and disks.

    python -m benchmarks.scaling [--parts memory waiting disk] [--recordings LJSpeech-1.1/wavs]

It needs Linux and a C compiler. `disk` measures the first of the workloads.
"""

import argparse
import itertools
import math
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
from benchmarks.support import RATE, SHARED_MEMORY, cpu_seconds, print_table, write_json
from benchmarks.throughput import print_sides
from benchmarks.timing import installed_sides, skip_prefetched, start_sides, time_batches
from benchmarks.workloads import HOP, add_common_options, chosen_workloads

STEP_OVER_INTERVAL = 1.5
OPEN_DELAY_NS = 20_000_000
DISK_SIDES = ["feeder", "tuned", "tuned-readers", "spdl-readers"]
# On a second thread, loops that keep the GIL take turns with hashing, which frees it.
KNOWN_MIX = """
import hashlib, sys, threading, time
def mix(steps, hash=hashlib.sha256(), data=bytes(2**18)):
    held = 0
    for _ in range(2000):
        began = time.thread_time()
        sum(range(steps))
        held += time.thread_time() - began
        hash.update(data)
    print(held / time.thread_time())
threading.Thread(target=mix, args=[int(sys.argv[1])]).start()
"""


def workers(workloads, options):
    """Measures two workers against one, in three ways.

    On a host of two cores, the first gives one worker a spare core for the trainer and the socket
    thread, and two workers none. The second gives everything one core for each worker.
    """

    def served(workload, corpus, *sides):
        with start_sides(workload, corpus, sides) as run_rounds:
            return [side["speed"] for side in run_rounds(options.rounds, options.seconds).values()]

    results, rows = {}, []
    for name, workload, corpus in workloads:
        results[name] = {
            "through_daemon": served(workload, corpus, "feeder-1", "feeder"),
            "core_for_each": served(workload, corpus, "1-core", "2-cores"),
            "bare_threads": _without_daemon(workload, corpus, options),
        }
        cells = (f"{two / one:.2f}x of {one:,.0f}" for one, two in results[name].values())
        rows.append([workload.title, *cells])
    header = ["Work", "Through the daemon", "The same, with a core for each worker", "Bare threads"]
    print_table("Two workers over one, and one's audio s/s:", header, rows)
    return results


class ReusedMemory:
    """An allocator that builds every batch in the same memory, as the daemon's queue does."""

    def __init__(self, nbytes):
        self._block, self._used = np.ones(nbytes, np.uint8), 0

    def __call__(self, shape, dtype):
        start = self._used + -(self._block.ctypes.data + self._used) % 64
        self._used = start + math.prod(shape) * np.dtype(dtype).itemsize
        if self._used > len(self._block):
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self._block, start)

    def reset(self):
        self._used = 0
        return self


def _without_daemon(workload, corpus, options):
    """Returns the audio s/s of one and of two threads that only build batches, planned before."""
    from feeder._config.config import load_config
    from feeder._core.stopwatch import Stopwatch
    from feeder._stream.catalog import StreamCatalog

    def plan_jobs(count):
        return [stream.job(epoch, plan, step % plan.steps, 0) for step in range(count)]

    def build(jobs, memory):
        batches = (job.build(Stopwatch(), memory.reset()) for job in jobs)
        return sum(int(batch.values[f"{workload.fields[0]}_lengths"].sum()) for batch in batches)

    def run(threads, count):
        """Every thread builds the same steps, so they finish together."""
        jobs = [plan_jobs(count) for _ in range(threads)]
        with ThreadPoolExecutor(threads) as pool:
            began = time.perf_counter()
            frames = sum(pool.map(build, jobs, memories))
            return np.array([frames * HOP / RATE, time.perf_counter() - began])

    folder = corpus.manifest.parent
    cache = f"server.cache = '{folder}-cache'"
    (folder / "bare.toml").write_text(feeder_settings(workload, corpus) + cache)
    stream = StreamCatalog(load_config(folder / "bare.toml")).stream("train")
    plan = stream.plan(epoch := stream.epoch())
    largest = max(job.nbytes for job in plan_jobs(plan.steps))
    memories = [ReusedMemory(largest + 4096) for _ in range(2)]
    run(2, 1)  # loads the kernels, and starts any processes for functions
    count = math.ceil(options.seconds / 2 / (run(1, 2)[1] / 2))
    totals = sum(np.array([run(1, count), run(2, count)]) for _ in range(options.rounds))
    return [audio / elapsed for audio, elapsed in totals.tolist()]


def gil(workloads, options):
    def helper_seconds():
        """Returns the CPU time of the processes that the daemon has started."""
        daemons = (child for child in psutil.Process().children() if "serve" in child.cmdline())
        return sum(cpu_seconds(helper) for daemon in daemons for helper in daemon.children())

    def measure(batches):
        helpers, counters[:] = helper_seconds(), 0
        count = time_batches(batches, options.seconds)["batches"]
        socket_thread, _, _, held, cpu, acquisitions = counters[:6].tolist()
        cpu += (helper_seconds() - helpers) * 1e9
        return {
            "workers": held / cpu,
            "with_socket_thread": (held + socket_thread) / cpu,
            "workers_us": held / 1e3 / count,
            "socket_thread_us": socket_thread / 1e3 / count,
            "takes": acquisitions / count,
        }

    results, rows = {}, []
    with shim("gil") as (environment, counters):
        environment |= {"SHIM_PARENT": str(os.getpid())}
        for steps in (500, 5000):
            counters[:] = 0
            command = [sys.executable, "-c", KNOWN_MIX, str(steps)]
            known = float(subprocess.check_output(command, env=os.environ | environment))
            found = counters[3] / max(counters[4], 1)
            print(f"A mix that holds the GIL for {known:.1%} of its time measures {found:.1%}.")
            if not found or abs(found - known) > 0.015:
                raise SystemExit("The GIL of this Python cannot be measured.")
        for name, workload, corpus in workloads:
            with feeder(workload, corpus, environment=environment) as batches:
                _warm_up(batches)
                turns = [measure(batches) for _ in range(options.rounds)]
            # The median leaves out what happens only once, such as compiling a rarely used kernel.
            medians = {key: statistics.median(turn[key] for turn in turns) for key in turns[0]}
            shares = [turn["with_socket_thread"] for turn in turns]
            results[name] = medians | {"turns": turns}
            cells = map(format, medians.values(), [".1%", ".1%", ",.0f", ",.0f", ",.0f"])
            rows.append([workload.title, *cells, f"{min(shares):.1%}-{max(shares):.1%}"])
    header = ["Work", "Workers", "With the socket thread", "Workers' us a batch", "Socket thread's"]
    header += ["Takes a batch", "Range, with the socket thread"]
    print_table("Time with the daemon's GIL, over the workers' CPU time:", header, rows)
    return results


def memory(workloads, options):
    """Measures the peak PSS of a loader's own processes, without the trainer and queued batches."""

    def pss_mb():
        maps = (m for child in psutil.Process().children(True) for m in child.memory_maps())
        return sum(m.pss for m in maps if not m.path.startswith(SHARED_MEMORY)) / 2**20

    def peak(side, workload, corpus):
        # In shared memory the queue is a mapping of its own, which can be told from the rest.
        with SIDES[side].open(workload._replace(shared_memory=True), corpus) as batches:
            return max(pss_mb() for _ in itertools.islice(batches, 3, 12, 4))

    results, rows = {}, []
    for name, workload, corpus in workloads:
        ours, tuned = (peak(side, workload, corpus) for side in ("feeder", "tuned"))
        results[name] = {"feeder": ours, "tuned": tuned}
        rows.append([workload.title, f"{ours:.0f}", f"{tuned:.0f}", f"{ours / tuned:.2f}x"])
    header = ["Work", "Feeder's daemon", "The tuned DataLoader's workers", "Feeder over it"]
    print_table("PSS beyond the queue, in MB:", header, rows)
    return results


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

    results, rows = {}, []
    for name, workload, corpus in workloads:
        with feeder_loader(workload, corpus) as batches:
            _warm_up(timed := as_batches(workload, batches))
            turn = time_batches(timed, 2 * options.seconds)
            interval = turn["elapsed"] / turn["batches"]
            train(batches, interval)  # untimed: both processes fault in their buffers
            waits, elapsed = train(batches, interval)
        times = interval, (elapsed - sum(waits)) / len(waits), statistics.median(waits)
        results[name] = dict(zip(("interval", "step", "median_wait"), times, strict=True))
        results[name]["share"] = sum(waits) / elapsed
        share = f"{sum(waits) / elapsed:.2%}"
        rows.append([workload.title, *(f"{each * 1e3:.3f}" for each in times), share])
    header = ["Work", "Build interval, ms", "Step, ms", "Median wait, ms", "Time spent waiting"]
    print_table(f"A trainer whose step takes {STEP_OVER_INTERVAL}x the interval:", header, rows)
    return results


def disk(workloads, options):
    name, workload, corpus = workloads[0]
    if workload.in_shards:
        raise SystemExit(f"`disk` delays the opening of loose files, and `{name}` reads shards.")
    sides = [side for side in installed_sides(options.sides) if SIDES[side].runs(workload)]
    with shim("slow_open") as (environment, counters):
        results = {}
        for side in sides:
            counters[:] = 0  # indexing and the checked epoch are not delayed
            with start_sides(workload, corpus, [side], environment) as run_rounds:
                counters[0] = OPEN_DELAY_NS
                results |= run_rounds(1, options.seconds * options.rounds)
                counters[0] = 0
            clips = results[side]["speed"] * options.seconds * options.rounds
            clips /= workload.crop / workload.rate or corpus.samples.max() / workload.rate
            assert counters[1] >= clips, (
                f"{SIDES[side].title} opens files in a way that the shim misses"
            )
    print_sides(f"{workload.title}, with {OPEN_DELAY_NS / 1e6:.0f} ms added to each open:", results)
    return {name: results}


def _warm_up(batches):
    """Runs until the kernels are compiled and the queue's memory has been used once."""
    time_batches(batches, 0.5)
    skip_prefetched(batches)


# Memory comes first: once this process has loaded Numba, a daemon's share of its pages shrinks.
PARTS = {part.__name__: part for part in (memory, workers, gil, waiting, disk)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_common_options(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["workers", "gil"])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=DISK_SIDES, help="of `disk`")
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = {}
    with chosen_workloads(options) as workloads:
        for name in sorted(options.parts, key=list(PARTS).index):
            results[name] = PARTS[name](workloads, options)
            write_json(options.json, results)


if __name__ == "__main__":
    main()

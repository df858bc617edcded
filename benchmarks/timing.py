"""Times loaders in turns, each in its own process, so that changes in load favour none.

Between its turns, a loader's processes are suspended. So it does no work that is not timed, and
each turn continues where the last one stopped.
"""

import contextlib
import ctypes
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.peers import OURS, SIDES
from benchmarks.reference import check_batch
from benchmarks.support import cpu_seconds, memory_alone_mb, read_corpus
from benchmarks.workloads import Workload

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# Without this, glibc makes the peers' workers fault in their scratch arrays again and again.
REUSE_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
MAX_PREFETCHED, MIN_TIMED, CHECKS = 12, 12, 4  # batches
MEASURES_MEMORY = sys.platform == "linux"


def skip_prefetched(batches):
    """Takes batches until the loader has none ready, which shows in waiting for both workers."""
    waits = 0
    for _ in range(MAX_PREFETCHED):
        began = time.perf_counter()
        next(batches)
        waits += time.perf_counter() - began > 0.1
        if waits == 2:
            return


def time_batches(batches, seconds):
    """Returns the seconds of audio and the batches that were taken, and the time that it took."""
    audio, count, began = 0, 0, time.perf_counter()
    # Two workers deliver in pairs, so an odd count would flatter them.
    while (elapsed := time.perf_counter() - began) < seconds or count < MIN_TIMED or count % 2:
        audio += next(batches).seconds
        count += 1
    return {"audio": audio, "batches": count, "elapsed": elapsed}


def wait_until_idle():
    """Waits until the loaders have filled their queues."""
    me, before = psutil.Process(), -1
    while (now := cpu_seconds(me)) - before > 0.07:
        before = now
        time.sleep(0.2)


def installed_sides(sides):
    for side in sides:
        try:
            found = importlib.util.find_spec(SIDES[side].requires)
        except ModuleNotFoundError:
            found = None
        if found:
            yield side
        else:
            print(f"Skipping {SIDES[side].title}: `{SIDES[side].requires}` is not installed.")


class SideProcess:
    """The process of one side's trainer, with its loader's processes below it."""

    def __init__(self, side, workload, corpus, environment):
        self.side, self._workload, self._turns, self._memory = side, workload, [], []
        tuning = ONE_THREAD | ({} if side in (*OURS, "usual") else REUSE_MEMORY)
        self._process = psutil.Popen(
            [sys.executable, "-m", __spec__.name, side, json.dumps(workload), corpus.manifest],
            env=os.environ | tuning | (environment or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._tree = [self._process]

    def wait_until_checked(self):
        self._checked = self._read()
        self._find_tree()
        self._signal("suspend")

    def take_turn(self, seconds):
        cpu = cpu_seconds(self._process)
        print(seconds, file=self._process.stdin, flush=True)
        self.resume()
        turn = self._read()
        self._signal("suspend")
        self._find_tree()
        self._signal("suspend")  # any process that started during the turn
        self._turns.append(turn | {"cpu": cpu_seconds(self._process) - cpu})
        self.sample_memory()

    def resume(self):
        self._signal("resume")

    def sample_memory(self):
        if MEASURES_MEMORY:
            self._memory.append(memory_alone_mb(self._process))

    def summary(self):
        total = {key: sum(turn[key] for turn in self._turns) for key in self._turns[0]}
        summary = {
            "title": SIDES[self.side].title,
            "is_peer": self.side not in OURS,
            "faster_decoder": SIDES[self.side].faster_decoder,
            "speed": total["audio"] / total["elapsed"],
            "speeds": [turn["audio"] / turn["elapsed"] for turn in self._turns],
            "cpu": total["cpu"] / total["audio"] * 3600,
            "error": self._checked["error"],
        }
        if self._memory:
            peak, shared = max(self._memory)
            summary |= {"memory_mb": peak - self._checked["trainer_mb"], "shared_mb": shared}
        return summary

    def stop(self):
        self.resume()
        self._process.stdin.close()

    def wait(self):
        if self._process.wait():
            raise self._failure()

    def _find_tree(self):
        self._tree = [self._process, *self._process.children(recursive=True)]

    def _signal(self, method):
        for process in reversed(self._tree):
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, method)()

    def _read(self):
        if not (line := self._process.stdout.readline()):
            raise self._failure()
        return json.loads(line)

    def _failure(self):
        title = SIDES[self.side].title
        return SystemExit(f'{title} failed on "{self._workload.title}"; its error is above.')


@contextlib.contextmanager
def start_sides(workload, corpus, sides, environment=None):
    """Starts and checks the sides. Yields `run_rounds(rounds, seconds)`, which times them once."""

    def start(side):
        processes.append(process := SideProcess(side, workload, corpus, environment))
        process.wait_until_checked()

    def run_rounds(rounds, seconds):
        for process in processes * rounds:
            process.take_turn(seconds)
        # A real trainer is slower than its loader, so the memory counts with full queues too.
        for process in processes:
            process.resume()
        wait_until_idle()
        for process in processes:
            process.sample_memory()
        return {process.side: process.summary() for process in processes}

    processes = []
    try:
        with ThreadPoolExecutor() as threads:
            peers = threads.map(start, [side for side in sides if side not in OURS])
            for side in sides:
                if side in OURS:  # they write one config file, so they start one after the other
                    start(side)
            list(peers)
        processes.sort(key=lambda process: sides.index(process.side))
        yield run_rounds
    finally:
        for process in processes:
            process.stop()
    for process in processes:
        process.wait()


def _check_epoch(workload, corpus, batches):
    """Returns the mean error of a few batches, or None if their values are random."""
    seen, errors = [], []
    while len(seen) < len(corpus.paths):
        batch = next(batches)
        if len(seen) >= len(errors) * len(corpus.paths) / CHECKS:
            errors.append(check_batch(workload, corpus, batch))
        seen += batch.clips
    assert sorted(seen) == list(range(len(corpus.paths))), "not each clip once"
    return None if None in errors else statistics.mean(errors)


def _run_side(side, workload, manifest):
    """Runs in a side's own process, and times one turn for each line on stdin."""
    workload, corpus = Workload(*json.loads(workload)), read_corpus(Path(manifest).parent)
    trainer_mb = memory_alone_mb(psutil.Process())[0] if MEASURES_MEMORY else None
    with SIDES[side].open(workload, corpus) as batches:
        error = _check_epoch(workload, corpus, batches)
        if MEASURES_MEMORY and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)  # the check's arrays are no part of the loader's memory
        skip_prefetched(batches)
        print(json.dumps({"error": error, "trainer_mb": trainer_mb}), flush=True)
        for seconds in sys.stdin:
            print(json.dumps(time_batches(batches, float(seconds))), flush=True)
        check_batch(workload, corpus, next(batches))


if __name__ == "__main__":
    _run_side(*sys.argv[1:])

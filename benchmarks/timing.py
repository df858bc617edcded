"""Times loaders in alternation, each in its own process, so that changes in load favour none."""

import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.peers import OURS, SIDES
from benchmarks.support import cpu_seconds, read_corpus
from benchmarks.workloads import WORKLOADS, check_batch

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# Without this, glibc makes the peers' workers fault in their scratch arrays again and again.
REUSE_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
MAX_PREFETCHED, MIN_TIMED, CHECK_EVERY = 12, 12, 4  # batches


def skip_prefetched(batches):
    for _ in range(MAX_PREFETCHED):
        next(batches)


def time_batches(batches, seconds):
    """Returns audio seconds and batches a second, and CPU seconds for an hour of audio."""
    skip_prefetched(batches)
    me = psutil.Process()
    audio, count, cpu, began = 0, 0, cpu_seconds(me), time.perf_counter()
    # Two workers deliver in pairs, so an odd count would flatter them.
    while (elapsed := time.perf_counter() - began) < seconds or count < MIN_TIMED or count % 2:
        audio += next(batches).seconds
        count += 1
    cpu = cpu_seconds(me) - cpu
    return {"speed": audio / elapsed, "batches": count / elapsed, "cpu": cpu / audio * 3600}


def wait_until_idle():
    """Waits until the loaders have refilled their queues, which would slow the next timing."""
    me, before = psutil.Process(), -1
    while (now := cpu_seconds(me)) - before > 0.035:
        before = now
        time.sleep(0.1)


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


@contextlib.contextmanager
def start_sides(workload_name, corpus, sides, environment=None):
    """Starts and checks the sides. Yields `run_rounds(rounds, seconds)`, which times them."""

    def read_result(side):
        if not (line := processes[side].stdout.readline()):
            raise SystemExit(
                f"{SIDES[side].title} failed on `{workload_name}`; its error is above."
            )
        return json.loads(line)

    def run_rounds(rounds, seconds):
        results = {side: [] for side in sides}
        for side in sides * rounds:
            wait_until_idle()
            print(seconds, file=processes[side].stdin, flush=True)
            results[side].append(read_result(side))
        return {side: _summary(side, results[side], errors[side]) for side in sides}

    processes, errors = {}, {}
    with contextlib.ExitStack() as stack:
        for side in sides:
            tuning = ONE_THREAD | ({} if side in (*OURS, "usual") else REUSE_MEMORY)
            process = subprocess.Popen(
                [sys.executable, "-m", __spec__.name, workload_name, side, corpus.manifest.parent],
                env=os.environ | tuning | (environment or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes[side] = stack.enter_context(process)
            if side in OURS:  # they write one config file, so they start one after the other
                errors[side] = read_result(side)
        errors |= {side: read_result(side) for side in sides if side not in errors}
        yield run_rounds
    if failed := [side for side, process in processes.items() if process.returncode]:
        raise SystemExit(
            f"{SIDES[failed[0]].title} failed on `{workload_name}`; its error is above."
        )


def _summary(side, results, error):
    speeds = [result["speed"] for result in results]
    return {
        "title": SIDES[side].title,
        "is_peer": side not in OURS,
        "speed": statistics.median(speeds),
        "speeds": speeds,
        "cpu": statistics.median(result["cpu"] for result in results),
        "error": error,
    }


def _check_epoch(workload, corpus, batches):
    seen, errors = [], []
    while len(seen) < len(corpus.paths):
        batch = next(batches)
        if len(seen) >= len(errors) * CHECK_EVERY * workload.batch_size:
            errors.append(check_batch(workload, corpus, batch))
        seen += batch.ids
    assert sorted(seen) == [path.name for path in corpus.paths], "not each clip once"
    return statistics.mean(errors)


def _run_side(workload_name, side, folder):
    """Runs in a side's own process, and times one round for each line on stdin."""
    workload, corpus = WORKLOADS[workload_name], read_corpus(Path(folder))
    with SIDES[side].open(workload, corpus) as batches:
        print(json.dumps(_check_epoch(workload, corpus, batches)), flush=True)
        for seconds in sys.stdin:
            result = time_batches(batches, float(seconds))
            check_batch(workload, corpus, next(batches))
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    _run_side(*sys.argv[1:])

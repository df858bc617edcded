"""Times loaders in turns, each in a process of its own, so that a drifting machine favours none."""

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
from benchmarks.workloads import WORKLOADS, check

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# Without this, glibc makes the peers' workers fault in their scratch arrays again and again.
REUSE_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
MOST_PREFETCHED, FEWEST_TIMED, CHECK_EVERY = 12, 12, 4  # batches


def skip_prefetched(batches):
    for _ in range(MOST_PREFETCHED):
        next(batches)


def time_batches(batches, seconds):
    """Audio seconds and batches a second, and CPU seconds for an hour of audio."""
    skip_prefetched(batches)
    me = psutil.Process()
    audio, count, cpu, began = 0, 0, cpu_seconds(me), time.perf_counter()
    # Two workers deliver in pairs, so an odd count would flatter them.
    while (elapsed := time.perf_counter() - began) < seconds or count < FEWEST_TIMED or count % 2:
        audio += next(batches).seconds
        count += 1
    cpu = cpu_seconds(me) - cpu
    return {"speed": audio / elapsed, "batches": count / elapsed, "cpu": cpu / audio * 3600}


def wait_until_idle():
    """Until the loaders have refilled their queues, which would slow the next one's turn."""
    me, before = psutil.Process(), -1
    while (now := cpu_seconds(me)) - before > 0.035:
        before = now
        time.sleep(0.1)


def installed(sides):
    for side in sides:
        try:
            found = importlib.util.find_spec(SIDES[side].needs)
        except ModuleNotFoundError:
            found = None
        if found:
            yield side
        else:
            print(f"Skipping {SIDES[side].title}: `{SIDES[side].needs}` is not installed.")


@contextlib.contextmanager
def started(workload, corpus, sides, environment=None):
    """Starts and checks the sides. Gives a function from rounds and seconds to their figures."""

    def answer(side):
        if not (line := processes[side].stdout.readline()):
            raise SystemExit(f"{SIDES[side].title} failed on `{workload}`; its error is above.")
        return json.loads(line)

    def take_turns(rounds, seconds):
        turns = {side: [] for side in sides}
        for side in sides * rounds:
            wait_until_idle()
            print(seconds, file=processes[side].stdin, flush=True)
            turns[side].append(answer(side))
        return {side: _summary(side, turns[side], errors[side]) for side in sides}

    processes, errors = {}, {}
    with contextlib.ExitStack() as stack:
        for side in sides:
            tuning = ONE_THREAD | ({} if side in (*OURS, "usual") else REUSE_MEMORY)
            process = subprocess.Popen(
                [sys.executable, "-m", __spec__.name, workload, side, corpus.manifest.parent],
                env=os.environ | tuning | (environment or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes[side] = stack.enter_context(process)
            if side in OURS:  # they write one config file, so they start one after the other
                errors[side] = answer(side)
        errors |= {side: answer(side) for side in sides if side not in errors}
        yield take_turns
    if failed := [side for side, process in processes.items() if process.returncode]:
        raise SystemExit(f"{SIDES[failed[0]].title} failed on `{workload}`; its error is above.")


def _summary(side, turns, error):
    speeds = [turn["speed"] for turn in turns]
    return {
        "title": SIDES[side].title,
        "is_peer": side not in OURS,
        "speed": statistics.median(speeds),
        "speeds": speeds,
        "cpu": statistics.median(turn["cpu"] for turn in turns),
        "error": error,
    }


def _check_epoch(work, corpus, batches):
    seen, errors = [], []
    while len(seen) < len(corpus.paths):
        batch = next(batches)
        if len(seen) >= len(errors) * CHECK_EVERY * work.batch_size:
            errors.append(check(work, corpus, batch))
        seen += batch.ids
    assert sorted(seen) == [path.name for path in corpus.paths], "not each clip once"
    return statistics.mean(errors)


def _serve_turns(workload, side, folder):
    work, corpus = WORKLOADS[workload], read_corpus(Path(folder))
    with SIDES[side].open(work, corpus) as batches:
        print(json.dumps(_check_epoch(work, corpus, batches)), flush=True)
        for seconds in sys.stdin:
            figures = time_batches(batches, float(seconds))
            check(work, corpus, next(batches))
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    _serve_turns(*sys.argv[1:])

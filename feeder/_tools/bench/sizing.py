"""Estimates the workers, replicas, bandwidth and queue that a training job needs.

The field names of the two structs are keys of `feeder bench --json`.
"""

import math

from msgspec import Struct

from feeder._tools.bench.measure import BenchResult
from feeder._tools.bench.trial import MEGABYTE, TrialResult

# Batches differ in cost, and all ranks ask at the same moment, so daemons need spare capacity.
HEADROOM = 1.5
_QUEUE_STEP_MB = 64


class DaemonSizing(Struct, frozen=True, kw_only=True):
    """The recommended number of daemons for a training job, and the settings for each of them."""

    replicas: int
    workers: int  # per replica
    queue_mb: int  # per replica
    prefetch: int  # the smallest value that keeps those workers busy
    is_estimate: bool  # True if the job needs more workers or hosts than were measured


class JobSizing(Struct, frozen=True, kw_only=True):
    """How many batches a training job consumes, and which daemons can keep up with it."""

    step_seconds: float
    gpus: int
    headroom: float
    batches_per_second: float  # what the ranks consume, without headroom
    gbit_per_second: float  # also without headroom
    same_host: DaemonSizing  # one daemon on the same host as all the ranks
    other_hosts: DaemonSizing  # replicas on hosts like the measured one


def size_job(result: BenchResult, step_seconds: float, gpus: int) -> JobSizing:
    demand = gpus / step_seconds
    needed = HEADROOM * demand

    def size_daemons(trials: list[TrialResult], replicas: int) -> DaemonSizing:
        workers = _workers_needed(trials, needed / replicas)
        # A batch takes queue space from the start of its build until it has been sent.
        # Allow two batches for each worker, and one for each rank.
        queue_mb = result.largest_batch_mb * (2 * workers + _ceil(gpus / replicas))
        if result.is_remote:
            # A quarter of the queue is for reading ahead, and the measured speed depends on it.
            queue_mb = max(queue_mb * 4 / 3, result.queue_mb)
        return DaemonSizing(
            replicas=replicas,
            workers=workers,
            queue_mb=_ceil(queue_mb / _QUEUE_STEP_MB) * _QUEUE_STEP_MB,
            prefetch=_ceil(replicas * workers / gpus) + 1,
            is_estimate=replicas > 1 or workers > trials[-1].workers,
        )

    by_socket = [trial for trial in result.trials if trial.transport == "socket"]
    by_memory = [trial for trial in result.trials if trial.transport == "memory"]
    best = max(trial.batches_per_second for trial in by_socket)
    return JobSizing(
        step_seconds=step_seconds,
        gpus=gpus,
        headroom=HEADROOM,
        batches_per_second=demand,
        gbit_per_second=demand * result.mb_per_batch * MEGABYTE * 8 / 1e9,
        same_host=size_daemons(by_memory or by_socket, 1),
        other_hosts=size_daemons(by_socket, _ceil(needed / best)),
    )


def _workers_needed(trials: list[TrialResult], rate: float) -> int:
    """Scales the smallest trial that reached `rate` batches a second, or else the largest trial."""
    trial = next(
        (each for each in trials if _ceil(rate / each.batches_per_second) == 1), trials[-1]
    )
    return _ceil(trial.workers * rate / trial.batches_per_second)


def _ceil(value: float) -> int:
    """Rounds up to at least 1. A floating-point error just above an integer does not add one."""
    return max(math.ceil(round(value, 9)), 1)

"""From measured rates to the workers, replicas, network and queue that a job needs."""

import math

from msgspec import Struct

from feeder._tools.bench.figures import MEGABYTE, Measurement, Trial

# Batches differ in cost, and ranks ask all at once.
HEADROOM = 1.5
_QUEUE_STEP_MB = 64


class Supply(Struct, frozen=True, kw_only=True):
    """`workers` and `queue_mb` are for each of the `replicas`."""

    replicas: int
    workers: int
    queue_mb: int
    prefetch: int  # the least that keeps those workers busy
    is_estimate: bool  # it takes more workers or hosts than were measured


class Sizing(Struct, frozen=True, kw_only=True):
    step_seconds: float
    gpus: int
    headroom: float
    batches_per_second: float  # what the ranks take, without headroom; so too the bandwidth
    gbit_per_second: float
    same_host: Supply  # one daemon beside all the ranks
    other_hosts: Supply  # replicas of the measured host


def size(measured: Measurement, step_seconds: float, gpus: int) -> Sizing:
    demand = gpus / step_seconds
    needed = HEADROOM * demand

    def supply(trials: list[Trial], replicas: int) -> Supply:
        workers = _workers(trials, needed / replicas)
        # A batch holds room while it is built and until it has left: two a worker, one a rank.
        room = measured.largest_batch_mb * (2 * workers + _ceil(gpus / replicas))
        return Supply(
            replicas=replicas,
            workers=workers,
            queue_mb=_ceil(room / _QUEUE_STEP_MB) * _QUEUE_STEP_MB,
            prefetch=_ceil(replicas * workers / gpus) + 1,
            is_estimate=replicas > 1 or workers > trials[-1].workers,
        )

    by_socket = [trial for trial in measured.trials if trial.transport == "socket"]
    by_memory = [trial for trial in measured.trials if trial.transport == "memory"]
    best = max(trial.batches_per_second for trial in by_socket)
    return Sizing(
        step_seconds=step_seconds,
        gpus=gpus,
        headroom=HEADROOM,
        batches_per_second=demand,
        gbit_per_second=demand * measured.mb_per_batch * MEGABYTE * 8 / 1e9,
        same_host=supply(by_memory or by_socket, 1),
        other_hosts=supply(by_socket, _ceil(needed / best)),
    )


def _workers(trials: list[Trial], rate: float) -> int:
    """At a worker's pace in the smallest trial that reached the rate, or else in the largest."""
    trial = next(
        (each for each in trials if _ceil(rate / each.batches_per_second) == 1), trials[-1]
    )
    return _ceil(trial.workers * rate / trial.batches_per_second)


def _ceil(value: float) -> int:
    """At least 1, and not one more for a rounding error."""
    return max(math.ceil(round(value, 9)), 1)

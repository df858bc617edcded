"""Chooses the trials for a stream, runs them, and collects their results."""

import os
from pathlib import Path

import numpy as np
from msgspec import Struct

from feeder._config.config import Config
from feeder._core.cores import usable_cores
from feeder._stream.catalog import ProgressDisplay
from feeder._tools.bench.daemon import start_trial_daemon
from feeder._tools.bench.trial import MEGABYTE, BatchSequence, TrialResult, run_trial
from feeder._tools.lengths import known_seconds
from feeder._tools.stream_option import open_stream


class BenchResult(Struct, frozen=True, kw_only=True):
    """Everything that `feeder bench` measured for one stream on this host.

    The field names are keys of `feeder bench --json`.
    """

    stream: str
    clips: int
    audio_seconds: float
    cores: int
    host_load: float | None  # the load average at the start, divided by the host's cores
    mb_per_batch: float
    largest_batch_mb: float
    epochs_read: float
    stored: dict[str, float]  # stored field -> share of the clips that the store had at the start
    trials: list[TrialResult]
    tokens: int | None = None
    token_unit: str | None = None  # "tokens", "frames" or "characters"
    is_remote: bool = False  # True if the "disk" stage reads from an object store
    queue_mb: float = 0  # of the daemons that were measured


def measure_stream(
    config: Config, config_path: Path, name: str | None, seconds: float, display: ProgressDisplay
) -> BenchResult:
    """Runs a trial with one worker, and one with all of the config's workers.

    If those used shared memory, a last trial sends the batches through the socket.
    """
    load = os.getloadavg()[0] / (os.cpu_count() or 1) if hasattr(os, "getloadavg") else None
    stream = open_stream(config, name, display)
    clips = stream.filter_result.clips
    stored = {each.name: 1 - float(each.missing[clips].mean()) for each in stream.builder.stored}
    batches = BatchSequence(stream)
    worker_counts = sorted({1, config.workers})
    trials: list[TrialResult] = []

    def run(workers: int, shared_memory: bool) -> TrialResult:
        with (
            display(f"Measuring with workers = {workers}") as progress,
            start_trial_daemon(
                config_path,
                workers=workers,
                shared_memory=shared_memory,
                encrypted=bool(config.server.keys),
            ) as daemon,
        ):
            if progress:
                progress(len(trials), len(worker_counts) + config.server.shared_memory)
            return run_trial(daemon, workers, batches, seconds)

    for workers in worker_counts:
        trials.append(run(workers, config.server.shared_memory))
    if trials[-1].transport == "memory":
        trials.append(run(config.workers, shared_memory=False))

    seconds_of_clips = np.concatenate([known_seconds(c.index) for c in stream.table.corpora])
    megabytes = sum(trial.mb_per_second * trial.seconds for trial in trials)
    return BenchResult(
        stream=stream.config.name,
        clips=len(clips),
        audio_seconds=float(seconds_of_clips[clips].sum()),
        cores=usable_cores(),
        host_load=load,
        mb_per_batch=megabytes / sum(trial.batches for trial in trials),
        largest_batch_mb=batches.largest_bytes / MEGABYTE,
        epochs_read=batches.taken / batches.steps,
        stored=stored,
        trials=trials,
        tokens=int(batches.tokens.values.sum()) if batches.tokens else None,
        token_unit=batches.tokens.unit if batches.tokens else None,
        is_remote=stream.table.is_remote,
        queue_mb=config.server.queue_mb,
    )

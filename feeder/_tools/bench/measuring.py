"""Chooses a stream's trials and runs them."""

import os
from pathlib import Path

from feeder._config.config import Config, usable_cores
from feeder._stream.catalog import Display
from feeder._tools.bench.batches import Batches
from feeder._tools.bench.daemon import trial_daemon
from feeder._tools.bench.figures import MEGABYTE, Measurement, Trial
from feeder._tools.bench.trial import run_trial
from feeder._tools.show.preview import open_stream


def measure(
    config: Config, path: Path, name: str | None, seconds: float, display: Display
) -> Measurement:
    """One worker, then all of them; and again by the socket, if those went through memory."""
    load = os.getloadavg()[0] / (os.cpu_count() or 1) if hasattr(os, "getloadavg") else None
    stream = open_stream(config, name, display)
    members = stream.filter_result.clips
    stored = {each.name: 1 - float(each.missing[members].mean()) for each in stream.builder.stored}
    batches = Batches(stream)

    def trial(workers: int, shared_memory: bool) -> Trial:
        with (
            display(f"Measuring with workers = {workers}") as progress,
            trial_daemon(
                path,
                workers=workers,
                shared_memory=shared_memory,
                encrypted=bool(config.server.keys),
            ) as daemon,
        ):
            if progress:
                progress(len(trials), len(counts) + config.server.shared_memory)
            return run_trial(daemon, workers, batches, seconds)

    counts = sorted({1, config.workers})
    trials: list[Trial] = []
    for workers in counts:
        trials.append(trial(workers, config.server.shared_memory))
    if trials[-1].transport == "memory":
        trials.append(trial(config.workers, False))

    megabytes = sum(each.mb_per_second * each.seconds for each in trials)
    return Measurement(
        stream=stream.config.name,
        clips=len(members),
        audio_seconds=stream.total_seconds,
        cores=usable_cores(),
        host_load=load,
        mb_per_batch=megabytes / sum(each.batches for each in trials),
        largest_batch_mb=batches.largest_bytes / MEGABYTE,
        epochs_read=batches.taken / batches.steps,
        stored=stored,
        trials=trials,
    )

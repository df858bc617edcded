"""The words and tables of `feeder bench`."""

import textwrap
from collections.abc import Callable, Iterator

from feeder._cli.terminal import counted, duration, say, say_table
from feeder._tools.bench.figures import Measurement, Trial
from feeder._tools.bench.sizing import Sizing, Supply

_WIDTH = 88
_DEFAULT_PREFETCH = 4
_IDLE_LOAD = 0.7
_BUSY_HOST = 0.5
_LITTLE_DISK_MB = 1  # libraries and the index account for this much
_STORE = "set `store = true` on the field and run `feeder prepare`"
_ADVICE = {
    "planning": "Lengthen short epochs with `repeat`, or make the batches larger.",
    "disk": "Move the corpus to a faster disk, or raise `workers` past the cores.",
    "decoding": f"Keep the audio as 16-bit WAV at the stream's rate, or {_STORE}.",
    "features": f"Add workers and cores; for a costly feature, such as pitch, {_STORE}.",
    "handover": "Remove `fields` that go unused, or give large ones a smaller `dtype`.",
}


def say_measurement(measured: Measurement) -> None:
    trials = measured.trials

    def row(name: str, cell: Callable[[Trial], str]) -> list[str]:
        return [name, *map(cell, trials)]

    say(
        f"Stream `{measured.stream}`: {counted(measured.clips, 'clip')}, "
        f"{duration(measured.audio_seconds)}, {_figure(measured.mb_per_batch)} MB a batch, "
        f"on {counted(measured.cores, 'core')}"
    )
    say("")
    rows = [
        row("", lambda trial: counted(trial.workers, "worker")),
        row("", _way),
        row("Batches/s", lambda trial: _figure(trial.batches_per_second)),
        row("Audio s/s", lambda trial: _figure(trial.audio_seconds_per_second)),
        row("MB/s", lambda trial: _figure(trial.mb_per_second)),
        row("Workers busy", lambda trial: f"{trial.worker_load:.0%}"),
        row("Clips on their first read", lambda trial: f"{trial.first_reads:.0%}"),
    ]
    if trials[0].disk_mb is not None:
        rows.append(row("MB from the disk", lambda trial: f"{trial.disk_mb:,.0f}"))
    rows += [
        [f"{stage.capitalize()}, ms a batch"]
        + [f"{1000 * trial.stage_seconds[stage]:,.2f}" for trial in trials]
        for stage in trials[0].stage_seconds
    ]
    say_table(rows)
    say("")
    for note in (*_advice(trials), *_cautions(measured)):
        _say_wrapped(note)


def say_sizing(sizing: Sizing, measured: Measurement) -> None:
    say("")
    say(
        f"{counted(sizing.gpus, 'GPU')} at {sizing.step_seconds:g} s a step: "
        f"{_figure(sizing.batches_per_second)} batches/s. To build {sizing.headroom:g} times that:"
    )
    near, far = sizing.same_host, sizing.other_hosts
    say(f"  On the trainers' host: {_settings(near)}")
    say(f"  Over the network: {counted(far.replicas, 'host')} like this, {_settings(far)}")
    each = f", {sizing.gbit_per_second / far.replicas:.2f} from each host" * (far.replicas > 1)
    say(f"  The ranks draw {sizing.gbit_per_second:,.2f} Gbit/s{each}")
    if near.is_estimate or far.is_estimate:
        _say_wrapped(
            f"An estimate goes beyond the {counted(measured.trials[-1].workers, 'worker')} "
            "measured. It assumes a free core for each worker, and that disk and network keep up."
        )


def _settings(supply: Supply) -> str:
    prefetch = f", prefetch = {supply.prefetch:,}" * (supply.prefetch > _DEFAULT_PREFETCH)
    mark = " (estimate)" * supply.is_estimate
    return f"workers = {supply.workers}, queue_mb = {supply.queue_mb}{prefetch}{mark}"


def _way(trial: Trial) -> str:
    if trial.transport == "memory":
        return "shared memory"
    return "encrypted TCP" if trial.encrypted else "loopback TCP"


def _advice(trials: list[Trial]) -> Iterator[str]:
    # With one worker, no stage's time includes waiting for a core.
    stages = trials[0].stage_seconds
    worst = max(stages, key=stages.__getitem__)
    share = stages[worst] / sum(stages.values())
    yield f"With one worker, {share:.0%} of a batch's time goes to {worst}. {_ADVICE[worst]}"
    if any(trial.worker_load < _IDLE_LOAD for trial in trials):
        yield (
            f"Where workers are under {_IDLE_LOAD:.0%} busy, the limit lies elsewhere: planning, "
            "the handover, `queue_mb`, or a lack of free cores."
        )


def _cautions(measured: Measurement) -> Iterator[str]:
    trials = measured.trials
    colder = "A corpus that does not fit in memory may be slower."
    if measured.epochs_read > 1:
        yield (
            f"The trials went round the corpus {_figure(measured.epochs_read)} times, and files "
            f"that are read again come from the page cache. {colder}"
        )
    elif trials[0].disk_mb is None:
        yield f"This system does not tell whether files came from the page cache. {colder}"
    elif all((trial.disk_mb or 0) < _LITTLE_DISK_MB for trial in trials):
        yield f"The system counted next to no disk reads: files came from the page cache. {colder}"
    if measured.host_load is not None and measured.host_load > _BUSY_HOST:
        yield (
            f"Just before, the host's load was {measured.host_load:.0%} of its cores. "
            "An idle one may be faster."
        )
    for name, share in measured.stored.items():
        if share < 1:
            yield (
                f"The store held `{name}` for {int(100 * share)}% of the clips, and filled as the "
                "trials ran. For steady figures, run `feeder prepare` first."
            )
    if unreadable := max(trial.unreadable_clips for trial in trials):
        yield f"{counted(unreadable, 'clip')} could not be read. See `feeder check --deep`."


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 3}f}"


def _say_wrapped(text: str) -> None:
    for line in textwrap.wrap(text, _WIDTH, subsequent_indent="  "):
        say(line)

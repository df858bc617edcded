"""`feeder bench` measures the speed of a stream on this host, and prints advice."""

import textwrap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Option

from feeder._cli.configs import open_config
from feeder._cli.options import DEFAULT_CONFIG, ConfigArgument, JsonOption, StreamOption
from feeder._cli.terminal import (
    format_count,
    format_duration,
    print_json,
    print_line,
    print_table,
    progress_bar,
    reserving_stdout,
)
from feeder._core.errors import SettingsError
from feeder._wire.limits import MAX_WORLD_SIZE

if TYPE_CHECKING:
    from feeder._tools.bench.measure import BenchResult
    from feeder._tools.bench.sizing import DaemonSizing, JobSizing
    from feeder._tools.bench.trial import TrialResult

_MIN_SECONDS, _MAX_SECONDS = 0.001, 3600
_LINE_WIDTH = 88
_DEFAULT_PREFETCH = 4
_LOW_WORKER_LOAD = 0.7
_HIGH_HOST_LOAD = 0.5
_NEGLIGIBLE_DISK_MB = 1  # loading libraries and the index alone reads this much
_STORE_ADVICE = "set `store = true` on it and run `feeder prepare`"
_ADVICE = {
    "planning": "Make short epochs longer with `repeat`, or make the batches larger.",
    "disk": "Move the corpus to a faster disk, or set `workers` higher than the number of cores.",
    "storage": (
        "The corpus is in an object store. Set `data_cache_mb` under [server] to keep the clips on "
        "a local disk. To read further ahead, raise `queue_mb` under [server] and the Loader's "
        "`prefetch`."
    ),
    "decoding": (
        f"For each field that is computed from the audio, {_STORE_ADVICE}. Or convert the audio to "
        "16-bit WAV at the stream's sample rate."
    ),
    "features": (
        "Add workers and cores. If one field takes most of that time and is not random, "
        f"{_STORE_ADVICE}. To find the slow part, remove one field, transform or `batch_function` "
        "at a time, and run this command again."
    ),
    "handover": (
        "Remove `fields` that the trainer does not use, or give large fields a smaller `dtype`."
    ),
}


def bench(
    config: ConfigArgument = DEFAULT_CONFIG,
    stream: StreamOption = None,
    seconds: Annotated[
        float, Option(help="How long each trial runs, in seconds. There are up to three trials.")
    ] = 3,
    step_seconds: Annotated[
        float | None,
        Option(
            help=(
                "The time of one training step, in seconds. With this option, the command also "
                "recommends settings that are fast enough for your job."
            )
        ),
    ] = None,
    gpus: Annotated[
        int,
        Option(
            min=1,
            max=MAX_WORLD_SIZE,
            help="The number of GPUs (ranks) in your job. Needs --step-seconds.",
        ),
    ] = 1,
    as_json: JsonOption = False,
) -> None:
    """Measure how fast this host builds batches, and recommend settings.

    Use this command to find out whether data loading is fast enough for your GPUs, and which stage
    takes the most time. It starts its own daemon. Add --step-seconds and --gpus to get values of
    `workers` and `queue_mb` for your job.
    """
    from feeder._tools.bench.measure import measure_stream
    from feeder._tools.bench.sizing import size_job

    with reserving_stdout(as_json):
        _check_seconds("--seconds", seconds)
        if step_seconds is not None:
            _check_seconds("--step-seconds", step_seconds)
        elif gpus > 1:
            raise SettingsError("--gpus needs --step-seconds, the time of one training step.")
        result = measure_stream(open_config(config), config, stream, seconds, progress_bar)

    sizing = size_job(result, step_seconds, gpus) if step_seconds else None
    if as_json:
        print_json(msgspec.structs.asdict(result) | {"sizing": sizing})
        return
    print_result(result)
    if sizing:
        print_sizing(sizing, result)


def _check_seconds(flag: str, seconds: float) -> None:
    if not _MIN_SECONDS <= seconds <= _MAX_SECONDS:  # this rejects NaN too
        raise SettingsError(
            f"{flag} {seconds:g} is not valid. Give a number of seconds from {_MIN_SECONDS} to "
            f"{_MAX_SECONDS}."
        )


def print_result(result: "BenchResult") -> None:
    trials = result.trials

    def row(name: str, cell: Callable[["TrialResult"], str]) -> list[str]:
        return [name, *map(cell, trials)]

    sizes, speeds = [], []
    if result.audio_seconds:
        sizes.append(format_duration(result.audio_seconds))
        speeds.append(row("Audio s/s", lambda x: _format_number(x.audio_seconds_per_second)))
    if unit := result.token_unit:
        sizes.append(f"{result.tokens:,} {unit}")
        speeds.append(row(f"{unit.capitalize()}/s", lambda x: f"{x.tokens_per_second:,.0f}"))
    print_line(
        f"Stream `{result.stream}`: {format_count(result.clips, 'clip')}, {', '.join(sizes)}, "
        f"{_format_number(result.mb_per_batch)} MB per batch, on "
        f"{format_count(result.cores, 'core')}"
    )
    print_line("")
    rows = [
        row("", lambda trial: format_count(trial.workers, "worker")),
        row("", _transport_name),
        row("Batches/s", lambda trial: _format_number(trial.batches_per_second)),
        *speeds,
        row("MB/s", lambda trial: _format_number(trial.mb_per_second)),
        row("Workers busy", lambda trial: f"{trial.worker_load:.0%}"),
        row("Clips read for the first time", lambda trial: f"{trial.first_reads:.0%}"),
    ]
    if trials[0].disk_mb is not None and not result.is_remote:
        rows.append(row("MB read from disk", lambda trial: f"{trial.disk_mb:,.0f}"))
    rows += [
        [f"{_stage_name(stage, result).capitalize()}, ms per batch"]
        + [f"{1000 * trial.stage_seconds[stage]:,.2f}" for trial in trials]
        for stage in trials[0].stage_seconds
    ]
    print_table(rows)
    print_line("")
    for note in (*_advice(result), *_caveats(result)):
        _print_wrapped(note)


def print_sizing(sizing: "JobSizing", result: "BenchResult") -> None:
    print_line("")
    print_line(
        f"For {format_count(sizing.gpus, 'GPU')} at {sizing.step_seconds:g} s per step, the job "
        f"needs {_format_number(sizing.batches_per_second)} batches/s."
    )
    print_line(
        f"The settings below build {_format_number(sizing.headroom * sizing.batches_per_second)} "
        f"batches/s, which is {sizing.headroom - 1:.0%} more than the job needs:"
    )
    same_host, other_hosts = sizing.same_host, sizing.other_hosts
    print_line(f"  On the trainers' host: {_format_settings(same_host)}")
    hosts = format_count(other_hosts.replicas, "host")
    print_line(f"  Over the network: {hosts} like this one, {_format_settings(other_hosts)}")
    per_host = sizing.gbit_per_second / other_hosts.replicas
    each = f", {per_host:.2f} Gbit/s from each host" if other_hosts.replicas > 1 else ""
    print_line(f"  The ranks receive {sizing.gbit_per_second:,.2f} Gbit/s{each}")
    if same_host.is_estimate or other_hosts.is_estimate:
        _print_wrapped(
            "Settings marked (estimate) need more than the "
            f"{format_count(result.trials[-1].workers, 'worker')} that this command measured. "
            "They assume that each worker has a free core, and that the disk and the network are "
            "fast enough."
        )


def _format_settings(daemons: "DaemonSizing") -> str:
    prefetch = f", prefetch = {daemons.prefetch:,}" * (daemons.prefetch > _DEFAULT_PREFETCH)
    mark = " (estimate)" * daemons.is_estimate
    return f"workers = {daemons.workers}, queue_mb = {daemons.queue_mb}{prefetch}{mark}"


def _transport_name(trial: "TrialResult") -> str:
    if trial.transport == "memory":
        return "shared memory"
    return "encrypted TCP" if trial.encrypted else "loopback TCP"


def _stage_name(stage: str, result: "BenchResult") -> str:
    """As in `Loader.stats()`, reading from an object store is called "storage"."""
    return "storage" if stage == "disk" and result.is_remote else stage


def _advice(result: "BenchResult") -> Iterator[str]:
    trials = result.trials
    # With one worker, no stage's time includes waiting for a core.
    stages = {_stage_name(name, result): each for name, each in trials[0].stage_seconds.items()}
    slowest = max(stages, key=stages.__getitem__)
    share = stages[slowest] / sum(stages.values())
    yield f"With one worker, {share:.0%} of a batch's time goes to {slowest}. {_ADVICE[slowest]}"
    if any(trial.worker_load < _LOW_WORKER_LOAD for trial in trials):
        yield (
            f"In at least one trial, the workers were less than {_LOW_WORKER_LOAD:.0%} busy, so "
            "something else limited the speed: planning the epochs, handing batches over to the "
            "trainer, a small `queue_mb`, or too few free cores."
        )


def _caveats(result: "BenchResult") -> Iterator[str]:
    """Yields the reasons why a real job may see other speeds than these."""
    trials = result.trials
    cache_note = "A corpus that does not fit in memory may be slower."
    if result.is_remote:
        if result.epochs_read > 1:
            yield (
                f"The trials read the whole corpus {_format_number(result.epochs_read)} times. If "
                "`data_cache_mb` is set, a corpus that does not fit in that cache may be slower."
            )
    elif result.epochs_read > 1:
        yield (
            f"The trials read the whole corpus {_format_number(result.epochs_read)} times, and "
            f"files that are read again come from the page cache. {cache_note}"
        )
    elif trials[0].disk_mb is None:
        yield (
            "This operating system does not report whether files came from the page cache. "
            f"{cache_note}"
        )
    elif all((trial.disk_mb or 0) < _NEGLIGIBLE_DISK_MB for trial in trials):
        yield (
            "The operating system counted almost no disk reads, so the files came from the page "
            f"cache. {cache_note}"
        )
    if result.host_load is not None and result.host_load > _HIGH_HOST_LOAD:
        yield (
            f"Before the trials, the host's load was {result.host_load:.0%} of its cores. An idle "
            "host may be faster."
        )
    for name, share in result.stored.items():
        if share < 1:
            yield (
                f"The feature store held `{name}` for {int(100 * share)}% of the clips, and more "
                "were added during the trials. For stable results, run `feeder prepare` first."
            )
    if unreadable := max(trial.unreadable_clips for trial in trials):
        yield (
            f"{format_count(unreadable, 'clip')} could not be read. Run `feeder check --deep` for "
            "the causes."
        )


def _format_number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 3}f}"


def _print_wrapped(text: str) -> None:
    for line in textwrap.wrap(text, _LINE_WIDTH, subsequent_indent="  "):
        print_line(line)

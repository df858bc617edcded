"""`feeder prepare` fills the feature store, and prints what was made."""

import signal
import sys
import time
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from feeder._cli.configs import open_config, read_config
from feeder._cli.options import DEFAULT_CONFIG, ConfigArgument
from feeder._cli.terminal import (
    format_count,
    print_examples,
    print_line,
    print_table,
    progress_bar,
    reserving_stdout,
    stderr_console,
)

if TYPE_CHECKING:
    from feeder._prepare.job import PrepareJob
    from feeder._prepare.losses import ClipLoss
    from feeder._prepare.progress import PrepareProgress
    from feeder._prepare.workers import PrepareWorkers


def prepare(
    config: ConfigArgument = DEFAULT_CONFIG,
    stream: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Prepare only this stream. You can repeat this option."),
    ] = None,
    verify: Annotated[
        bool,
        Option("--verify", help="Read every stored value, and compute the damaged values again."),
    ] = False,
    worst: Annotated[
        int,
        Option(
            min=0,
            metavar="N",
            help=(
                "For fields that use an aligner model, list the N clips in use that have the "
                "highest CTC loss."
            ),
        ),
    ] = 3,
    device: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help=(
                "Run batched functions (those with `batch_size` or `batch_seconds`) on this "
                "device, such as cuda:0. The default is all GPUs. You can repeat this option."
            ),
        ),
    ] = None,
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS", help="Run the work on the Ray cluster at this address, or `auto`."
        ),
    ] = None,
) -> None:
    """Compute expensive fields once, and save them in the feature store.

    Run this command before training if a field has `store = true` or is of kind `durations`. Values
    that are already stored are not computed again, so you can stop the command and run it again
    later.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    from feeder._cluster.index import run_on_ray
    from feeder._core.errors import SettingsError
    from feeder._prepare.job import PrepareJob
    from feeder._stream.catalog import StreamCatalog

    began = time.monotonic()
    values = read_config(config)  # once, so that an edit cannot reach only some of Ray's workers
    settings = open_config(config, values)
    try:
        with reserving_stdout():
            run_shards = partial(run_on_ray, ray) if ray else None
            catalog = StreamCatalog(
                settings, progress_bar, lenient=True, preparing=True, run_shards=run_shards
            )
            job = PrepareJob(catalog, stream or (), verify)
            if device and not job.has_batched_functions:
                raise SettingsError(
                    "--device is for stored functions with `batch_seconds` or `batch_size`, and "
                    "these streams have none. Remove --device. Other models choose their own "
                    "device."
                )
            job.run(partial(_start_workers, ray, values, device or []), progress_bar)
    except KeyboardInterrupt:
        stderr_console.print(
            "Stopped. The values computed so far are saved, and the next run continues from there."
        )
        raise Exit(130) from None
    if not job.streams:
        print_line("Nothing to prepare: no field is of kind `durations`, or has `store = true`.")
        return
    print_line(f"Prepared {settings.store} in {time.monotonic() - began:,.1f} s")
    _print_totals(job.totals)
    _print_losses(job, worst)


def _start_workers(
    cluster: str | None, values: dict[str, object], devices: list[str], job: "PrepareJob"
) -> "PrepareWorkers":
    if cluster:
        from feeder._cluster.prepare import RayWorkers

        return RayWorkers(cluster, values, job, devices)
    from feeder._prepare.workers import ThreadWorkers

    return ThreadWorkers(job.streams, job.catalog.config.workers, devices)


def _print_totals(totals: "PrepareProgress") -> None:
    from feeder._prepare.job import format_bytes

    rows = [["Field", "Computed", "Already stored", "Failed", "Written", "Audio s/s per worker"]]
    for each in totals.features:
        counts = (f"{count:,}" for count in (each.made, each.stored, len(each.failures)))
        speed = f"{each.audio_made / each.seconds:,.1f}" if each.seconds else "-"
        rows.append([each.name, *counts, format_bytes(each.nbytes), speed])
    print_table(rows)
    if totals.reading_seconds:
        print_line(
            f"Reading and decoding took the workers another {totals.reading_seconds:,.1f} s."
        )
    for each in totals.features:
        if failures := sorted(each.failures):
            print_line("")
            clips = format_count(len(failures), "clip")
            print_line(f"`{each.name}` failed for {clips}, which the next run will try again:")
            print_examples([f"{id}  {cause}" for id, cause in failures])


def _print_losses(job: "PrepareJob", worst: int) -> None:
    from feeder._prepare.losses import rank_losses

    sys.stdout.flush()
    for stream in job.streams:
        if not any(stored.is_model for stored in stream.builder.stored):
            continue
        # If the model's outputs leave the stream unusable, this reports it now and not at serving.
        name = stream.config.name
        for ranking in rank_losses(job.catalog.rebuild(name, preparing=False), worst):
            print_line("")
            print_line(
                f"Stream `{name}`, `{ranking.field}`: the median CTC loss is {ranking.median:.3f}"
            )
            _print_clips(
                f"{format_count(len(ranking.outliers), 'outlier')}, left out:", ranking.outliers
            )
            _print_clips("The clips in use with the highest loss:", ranking.worst)


def _print_clips(heading: str, clips: "list[ClipLoss]") -> None:
    if clips:
        print_line(heading)
    for id, loss, text in clips:
        print_line(f"  {id}  {loss:.3f}  {text}".rstrip())

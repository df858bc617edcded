import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from feeder._cli.terminal import progress_bar
from feeder._errors import FeederError, SettingsError
from feeder._wire.limits import MAX_WORLD_SIZE

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.001, 3600


def bench(
    config: Annotated[Path, Argument(help="The file of settings.")] = Path("config.toml"),
    stream: Annotated[
        str | None, Option(metavar="NAME", help="`train` by default, or else the first.")
    ] = None,
    seconds: Annotated[float, Option(help="How long to measure each of up to three trials.")] = 3,
    step_seconds: Annotated[
        float | None, Option(help="A training step's time: says what keeps the GPUs fed.")
    ] = None,
    gpus: Annotated[
        int, Option(min=1, max=MAX_WORLD_SIZE, help="How many ranks take such steps.")
    ] = 1,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure what this host delivers of a stream, by stage, and size a job's workers."""
    # As `feeder serve` does. The daemons inherit it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from feeder._cli.bench_text import say_measurement, say_sizing
    from feeder._review.bare import is_config
    from feeder._review.bench.measuring import measure
    from feeder._review.bench.sizing import size

    try:
        _check_time("--seconds", seconds)
        if step_seconds is not None:
            _check_time("--step-seconds", step_seconds)
        elif gpus > 1:
            raise SettingsError("--gpus needs --step-seconds, the time of one training step.")
        if config.exists() and not is_config(config):
            raise SettingsError(f"{config} is not a config. `feeder init` writes one for a corpus.")
        with redirect_stdout(sys.stderr):  # a user's text function may print
            measured = measure(config, stream, seconds, progress_bar)
    except (FeederError, OSError) as error:
        if as_json:
            sys.stdout.write(json.dumps({"error": str(error)}) + "\n")
        raise

    sizing = size(measured, step_seconds, gpus) if step_seconds else None
    if as_json:
        result = msgspec.structs.asdict(measured) | {"sizing": sizing}
        sys.stdout.write(json.dumps(msgspec.to_builtins(result)) + "\n")
        return
    say_measurement(measured)
    if sizing:
        say_sizing(sizing, measured)


def _check_time(flag: str, seconds: float) -> None:
    if not _SHORTEST_SECONDS <= seconds <= _LONGEST_SECONDS:  # NaN too
        raise SettingsError(
            f"{flag} {seconds:g} is not valid. Give seconds, from {_SHORTEST_SECONDS} to "
            f"{_LONGEST_SECONDS}."
        )

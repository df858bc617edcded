from typing import Annotated

import msgspec
from typer import Option

from feeder._cli.configs import open_config
from feeder._cli.options import CONFIG, AsJson, ConfigFile, Stream
from feeder._cli.terminal import progress_bar, say_json, working
from feeder._core.errors import SettingsError
from feeder._wire.limits import MAX_WORLD_SIZE

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.001, 3600


def bench(
    config: ConfigFile = CONFIG,
    stream: Stream = None,
    seconds: Annotated[float, Option(help="How long to measure each of up to three trials.")] = 3,
    step_seconds: Annotated[
        float | None, Option(help="A training step's time: says what keeps the GPUs fed.")
    ] = None,
    gpus: Annotated[
        int, Option(min=1, max=MAX_WORLD_SIZE, help="How many ranks take such steps.")
    ] = 1,
    as_json: AsJson = False,
) -> None:
    """Measure what this host delivers of a stream, by stage, and size a job's workers."""
    from feeder._cli.bench_text import say_measurement, say_sizing
    from feeder._tools.bench.measuring import measure
    from feeder._tools.bench.sizing import size

    with working(as_json):
        _check_time("--seconds", seconds)
        if step_seconds is not None:
            _check_time("--step-seconds", step_seconds)
        elif gpus > 1:
            raise SettingsError("--gpus needs --step-seconds, the time of one training step.")
        measured = measure(open_config(config), config, stream, seconds, progress_bar)

    sizing = size(measured, step_seconds, gpus) if step_seconds else None
    if as_json:
        say_json(msgspec.structs.asdict(measured) | {"sizing": sizing})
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

"""`feeder serve` runs a daemon, or several replicas on Ray."""

from typing import Annotated

from typer import Option

from feeder._cli.configs import open_config
from feeder._cli.options import DEFAULT_CONFIG, ConfigArgument
from feeder._cli.terminal import progress_bar
from feeder._core.errors import SettingsError


def serve(
    config: ConfigArgument = DEFAULT_CONFIG,
    bind: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help=(
                "The address to listen on, such as tcp://0.0.0.0:5555. Overrides `bind` under "
                "[server]."
            ),
        ),
    ] = None,
    insecure: Annotated[
        bool,
        Option(
            "--insecure",
            help=(
                "Let other hosts connect without keys or encryption. Use this option only on a "
                "trusted network."
            ),
        ),
    ] = False,
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS", help="Run the daemons on the Ray cluster at this address, or `auto`."
        ),
    ] = None,
    replicas: Annotated[
        int, Option(min=1, help="The number of daemons to run on Ray. Needs --ray.")
    ] = 1,
) -> None:
    """Start a daemon that builds batches and sends them to trainers.

    Use this command when several jobs share the same data, or when other hosts build the batches.
    Trainers connect with `Loader("tcp://HOST:PORT")`. You do not need this command for
    `Loader("config.toml")`, which starts its own daemon.

    The daemon indexes the corpora first. It then runs until you press Ctrl-C or send SIGTERM.
    """
    if replicas > 1 and not ray:
        raise SettingsError("--replicas needs --ray. Without Ray, run `feeder serve` on each host.")

    from feeder._server.signals import stopped_by_signals

    with stopped_by_signals():
        from feeder._server.daemon import run_daemon

        settings = open_config(config)
        settings = settings.with_server(bind=bind or settings.server.bind)
        if ray:
            from feeder._cluster.replicas import run_replicas

            run_replicas(config.absolute(), settings, ray, replicas, insecure, progress_bar)
        else:
            run_daemon(settings, insecure=insecure, display=progress_bar)

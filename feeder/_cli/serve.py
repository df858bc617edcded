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
        str | None, Option(metavar="ADDRESS", help="Listen here, not where the settings say.")
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Let other hosts connect without keys.")
    ] = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the daemons on this Ray cluster.")
    ] = None,
    replicas: Annotated[int, Option(min=1, help="How many daemons to run on Ray.")] = 1,
) -> None:
    """Index the corpora, then serve the streams until Ctrl-C or SIGTERM."""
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

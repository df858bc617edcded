import logging
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from rich.live import Live
from typer import Argument, Option

from feeder._cli.options import AsJson
from feeder._cli.status_text import describe
from feeder._cli.terminal import output, say_json
from feeder._core.errors import DaemonError
from feeder._core.keys import client_keys
from feeder._wire.messages import DaemonStatus, StatusReply, StatusRequest

if TYPE_CHECKING:
    from feeder._client.connection import Connection

_TIMEOUT_SECONDS = 3


def status(
    address: Annotated[str, Argument(help="The daemon's address.")] = "tcp://127.0.0.1:5555",
    as_json: AsJson = False,
    watch: Annotated[bool, Option("--watch", help="Update every second until Ctrl-C.")] = False,
    keys: Annotated[Path | None, Option(help="A client's secret file.")] = None,
) -> None:
    """Show a daemon's streams, trainers, queue and workers, and what holds trainers up."""
    from feeder._client.connection import Connection
    from feeder._core.endpoints import Endpoint

    Endpoint.parse(address)
    logging.getLogger("feeder").setLevel(logging.ERROR)
    secret = client_keys(keys) if keys else None
    with ExitStack() as stack:
        connections: dict[str, Connection] = {}

        def connect(to: str) -> Connection:
            if to not in connections:
                connections[to] = stack.enter_context(
                    closing(Connection([to], secret, _TIMEOUT_SECONDS))
                )
            return connections[to]

        _ask(connect(address))  # also learns of the replicas, where the address lists some
        live = stack.enter_context(Live(console=output)) if watch and output.is_terminal else None
        while True:
            daemons = {to: _ask_or_explain(connect(to)) for to in connect(address).daemons()}
            if as_json:
                say_json(_as_object(daemons))
            else:
                (live.update if live else output.print)(describe(daemons))
            if not watch:
                return
            time.sleep(1)


def _ask(connection: "Connection") -> DaemonStatus:
    reply: StatusReply = connection.wait(connection.call(StatusRequest(), StatusReply)).value
    return reply.status


def _ask_or_explain(connection: "Connection") -> DaemonStatus | str:
    try:
        return _ask(connection)
    except DaemonError as error:
        return str(error)


def _as_object(daemons: dict[str, DaemonStatus | str]) -> object:
    return {
        "daemons": [
            {"address": address}
            | ({"error": status} if isinstance(status, str) else msgspec.to_builtins(status))
            for address, status in daemons.items()
        ]
    }

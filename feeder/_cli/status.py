"""`feeder status` asks running daemons for their status, and prints it."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from feeder._cli.configs import is_config
from feeder._cli.options import JsonOption
from feeder._cli.terminal import escape_controls, print_json, stdout_console
from feeder._core.errors import DaemonError, SettingsError
from feeder._core.keys import client_keys
from feeder._wire.messages import DaemonStatus, StatusReply, StatusRequest

if TYPE_CHECKING:
    from feeder._client.connection import Connection

_TIMEOUT_SECONDS = 3
_MEGABYTE = 2**20
_DEFAULT_ADDRESS = "tcp://127.0.0.1:5555"


def status(
    address: Annotated[str, Argument(help="The address of the daemon.")] = _DEFAULT_ADDRESS,
    as_json: JsonOption = False,
    watch: Annotated[
        bool, Option("--watch", help="Update the output every second until you press Ctrl-C.")
    ] = False,
    keys: Annotated[
        Path | None,
        Option(help="A NAME.secret file from `feeder keygen`, if the daemon uses keys."),
    ] = None,
) -> None:
    """Show what a running daemon is doing, and whether trainers wait for data.

    Use this command when training is slow or seems to hang. It shows the daemon's workers, queue
    and streams. It also shows the share of time that each trainer waits for data, and the main
    cause for the trainer that waits most.

    The daemon must have been started with `feeder serve`. If your Loader was given a config file,
    print `loader.stats()` in the trainer instead.
    """
    from feeder._client.connection import Connection
    from feeder._core.endpoints import Endpoint

    if "://" not in address and is_config(Path(address)):
        raise SettingsError(
            f"`feeder status` needs the address of a daemon, such as {_DEFAULT_ADDRESS}, but "
            f"{address} is a config file. A Loader that is given a config file starts a private "
            "daemon, which this command cannot find. Print `loader.stats()` in the trainer "
            f"instead. Or run `feeder serve {address}`, and pass the address that it prints to the "
            "Loader and to this command."
        )
    Endpoint.parse(address)
    logging.getLogger("feeder").setLevel(logging.ERROR)
    key_file = client_keys(keys) if keys else None
    with ExitStack() as stack:
        connections: dict[str, Connection] = {}

        def connect(daemon_address: str) -> Connection:
            if daemon_address not in connections:
                connections[daemon_address] = stack.enter_context(
                    closing(Connection([daemon_address], key_file, _TIMEOUT_SECONDS))
                )
            return connections[daemon_address]

        # The first reply also names the replicas, if the address lists any.
        _request_status(connect(address))
        is_live = watch and stdout_console.is_terminal
        live = stack.enter_context(Live(console=stdout_console)) if is_live else None
        while True:
            daemons = {each: _status_or_error(connect(each)) for each in connect(address).daemons()}
            if as_json:
                print_json(_as_json_object(daemons))
            else:
                (live.update if live else stdout_console.print)(_render(daemons))
            if not watch:
                return
            time.sleep(1)


def _request_status(connection: "Connection") -> DaemonStatus:
    reply: StatusReply = connection.wait(connection.submit(StatusRequest(), StatusReply)).value
    return reply.status


def _status_or_error(connection: "Connection") -> DaemonStatus | str:
    try:
        return _request_status(connection)
    except DaemonError as error:
        return str(error)


def _as_json_object(daemons: dict[str, DaemonStatus | str]) -> object:
    return {
        "daemons": [
            {"address": address}
            | ({"error": status} if isinstance(status, str) else msgspec.to_builtins(status))
            for address, status in daemons.items()
        ]
    }


def _render(daemons: dict[str, DaemonStatus | str]) -> Group:
    """A daemon that did not answer has an error message in place of its status."""
    return Group(*(part for daemon in daemons.items() for part in _render_daemon(*daemon)))


def _render_daemon(address: str, status: DaemonStatus | str) -> list[RenderableType]:
    if isinstance(status, str):
        return [Text(escape_controls(status))]
    total_seconds = sum(status.stage_seconds.values()) or 1
    stages = ", ".join(
        f"{name} {s / total_seconds:.0%}" for name, s in status.stage_seconds.items()
    )
    reserved, cached = status.queue_reserved_bytes / _MEGABYTE, status.queue_kept_bytes / _MEGABYTE
    summary = (
        f"{address}: up {status.uptime_seconds:,.0f} s, {status.batches_sent:,} batches sent, "
        f"{status.batches_lent:,} through shared memory\n"
        f"Workers: {status.workers_busy} of {status.workers} busy, "
        f"{status.worker_load:.0%} load since the start ({stages})\n"
        f"Queue: {reserved:,.0f} of {status.queue_capacity_bytes / _MEGABYTE:,.0f} MB in use, "
        f"and {cached:,.0f} MB cached for sharing"
    )
    streams = [
        (s.name, f"{s.clips:,}", f"{s.left_out:,}", f"{s.hours:.2f}", f"{s.batches_built:,}")
        for s in status.streams
    ]
    trainers = [
        (
            *(t.name, t.stream, f"{t.rank}/{t.world_size}", t.epoch, t.step),
            *(f"{t.batches_per_second:.1f}", f"{t.waiting:.0%}", f"{t.silent_seconds:.0f} s ago"),
            t.transport,
        )
        for t in status.trainers
    ]
    parts: list[RenderableType] = [
        Text(escape_controls(summary)),
        _table("Stream|Clips|Left out|Hours|Batches built", streams),
    ]
    if trainers:
        longest_waiting = max(status.trainers, key=lambda trainer: trainer.waiting)
        parts.append(
            _table("Trainer|Stream|Rank|Epoch|Step|Batches/s|Waiting|Last seen|Via", trainers)
        )
        parts.append(Text())
        parts.append(Text(escape_controls(f"{longest_waiting.name}: {longest_waiting.verdict}")))
    parts += [Text(escape_controls(f"Waiting for storage. {e}")) for e in status.storage_errors]
    parts += [Text(escape_controls(each)) for each in status.waiting_for]
    if unreadable := [(clip.stream, clip.id, clip.cause) for clip in status.bad_clips]:
        parts.append(_table("Stream|Unreadable clip|Cause", unreadable))
    return parts


def _table(header: str, rows: Sequence[Sequence[object]]) -> Padding:
    table = Table(*header.split("|"), box=None, pad_edge=False)  # borders would not fit 80 columns
    for row in rows:
        table.add_row(*(Text(escape_controls(cell), overflow="fold") for cell in row))
    return Padding(table, (1, 0, 0, 0), expand=False)

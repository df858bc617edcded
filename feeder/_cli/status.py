import json
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from feeder._cli.terminal import output, plain
from feeder._errors import DaemonError
from feeder._keys import client_keys
from feeder._wire.messages import Inspect, Inspected, Status

if TYPE_CHECKING:
    from feeder._trainer.connection import Connection

_TIMEOUT_SECONDS = 3
_MEGABYTE = 2**20


def status(
    address: Annotated[str, Argument(help="The daemon's address.")] = "tcp://127.0.0.1:5555",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    watch: Annotated[bool, Option("--watch", help="Update every second until Ctrl-C.")] = False,
    keys: Annotated[Path | None, Option(help="A client's secret file.")] = None,
) -> None:
    """Show a daemon's streams, trainers, queue and workers, and what holds trainers up."""
    from feeder._endpoints import Endpoint
    from feeder._trainer.connection import Connection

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
                sys.stdout.write(json.dumps(_as_object(daemons)) + "\n")
                sys.stdout.flush()
            else:
                page = Group(*(part for daemon in daemons.items() for part in _describe(*daemon)))
                (live.update if live else output.print)(page)
            if not watch:
                return
            time.sleep(1)


def _ask(connection: "Connection") -> Status:
    reply: Inspected = connection.wait(connection.call(Inspect(), Inspected)).value
    return reply.status


def _ask_or_explain(connection: "Connection") -> Status | str:
    try:
        return _ask(connection)
    except DaemonError as error:
        return str(error)


def _as_object(daemons: dict[str, Status | str]) -> object:
    return {
        "daemons": [
            {"address": address}
            | ({"error": status} if isinstance(status, str) else msgspec.to_builtins(status))
            for address, status in daemons.items()
        ]
    }


def _describe(address: str, status: Status | str) -> list[RenderableType]:
    if isinstance(status, str):
        return [Text(plain(status))]
    building = sum(status.stage_seconds.values()) or 1
    stages = ", ".join(f"{name} {s / building:.0%}" for name, s in status.stage_seconds.items())
    reserved, kept = status.queue_reserved_bytes / _MEGABYTE, status.queue_kept_bytes / _MEGABYTE
    summary = (
        f"{address}: up {status.uptime_seconds:,.0f} s, {status.batches_sent:,} batches sent, "
        f"{status.batches_lent:,} through shared memory\n"
        f"Workers: {status.workers_busy} of {status.workers} busy, "
        f"{status.worker_load:.0%} load since the start ({stages})\n"
        f"Queue: {reserved:,.0f} of {status.queue_capacity_bytes / _MEGABYTE:,.0f} MB in use, "
        f"and {kept:,.0f} MB kept for sharing"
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
        Text(plain(summary)),
        _table("Stream|Clips|Left out|Hours|Batches built", streams),
    ]
    if trainers:
        worst = max(status.trainers, key=lambda trainer: trainer.waiting)
        parts.append(_table("Trainer|Stream|Rank|Epoch|Step|Batches/s|Waits|Heard|By", trainers))
        parts.append(Text(plain(f"{worst.name}: {worst.verdict}")))
    if bad := [(clip.stream, clip.id, clip.cause) for clip in status.bad_clips]:
        parts.append(_table("Stream|Unreadable clip|Cause", bad))
    return parts


def _table(header: str, rows: Sequence[Sequence[object]]) -> Table:
    table = Table(*header.split("|"))
    for row in rows:
        table.add_row(*(Text(plain(cell), overflow="fold") for cell in row))
    return table

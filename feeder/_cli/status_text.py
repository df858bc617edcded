"""The words and tables of `feeder status`."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from feeder._cli.terminal import plain
from feeder._wire.messages import DaemonStatus

_MEGABYTE = 2**20


def describe(daemons: dict[str, DaemonStatus | str]) -> Group:
    """A string says why a daemon gave no status."""
    return Group(*(part for daemon in daemons.items() for part in _daemon(*daemon)))


def _daemon(address: str, status: DaemonStatus | str) -> list[RenderableType]:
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

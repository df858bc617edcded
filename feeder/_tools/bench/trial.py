"""Times one daemon, from the seat of trainers that take no time for their steps."""

import statistics
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial

from feeder._client.connection import Connection
from feeder._client.devices import Copier, make_copier, reuse_large_blocks
from feeder._client.dispatcher import PendingRequest, Response
from feeder._tools.bench.batches import Batches
from feeder._tools.bench.daemon import TrialDaemon
from feeder._tools.bench.figures import MEGABYTE, Trial
from feeder._wire.frames import Frame, decode_arrays
from feeder._wire.messages import BatchReply, DaemonStatus, StatusReply, StatusRequest

_TIMEOUT_SECONDS = 300
# One receiving thread cannot copy all that a large host builds, and no real job asks it to.
_WORKERS_PER_RECEIVER = 4
_LONE_BATCHES = 15
_LONE_SHARE = 0.2  # of the trial's time, at most


def run_trial(daemon: TrialDaemon, workers: int, batches: Batches, seconds: float) -> Trial:
    reuse_large_blocks()
    with ExitStack() as stack:
        connect = partial(Connection, [daemon.address], daemon.keys, _TIMEOUT_SECONDS, daemon.check)
        count = -(-workers // _WORKERS_PER_RECEIVER)
        receivers = _Receivers(
            [stack.enter_context(closing(connect())) for _ in range(count)], batches
        )
        ahead = 2 * workers + 2

        # Untimed: the last compiling, the epoch's plan, and the first touch of the queue's pages.
        warming = [batches.take() for _ in range(ahead)]
        receivers.receive(warming, ahead)
        batches.tally(warming)

        before, disk_before, first = receivers.status(), daemon.disk_bytes(), batches.taken
        began = time.perf_counter()
        answers = receivers.receive(_for(seconds, iter(batches.take, None), ahead), ahead)
        elapsed = time.perf_counter() - began
        after, disk_after = receivers.status(), daemon.disk_bytes()

        # Among others a batch also waits its turn, so its way to the trainer is timed alone.
        timed = range(first, batches.taken)
        again = _for(seconds * _LONE_SHARE, timed[-_LONE_BATCHES:], 1)
        journeys = [answer.seconds for answer in receivers.receive(again, 1)]

    tally = batches.tally(timed)
    work = {name: spent - before.stage_seconds[name] for name, spent in after.stage_seconds.items()}
    sizing = statistics.median(journey["planning"] for journey in journeys)
    stages = {
        "planning": batches.plan_seconds / batches.steps + sizing,
        **{name: spent / len(timed) for name, spent in work.items()},
        "handover": statistics.median(each["network"] + each["copy"] for each in journeys),
    }
    disk_mb = None
    if disk_before is not None and disk_after is not None:
        disk_mb = (disk_after - disk_before) / MEGABYTE
    return Trial(
        workers=after.workers,
        transport="memory" if after.batches_lent > before.batches_lent else "socket",
        encrypted=daemon.keys is not None,
        seconds=elapsed,
        batches=len(timed),
        batches_per_second=len(timed) / elapsed,
        audio_seconds_per_second=tally.audio_seconds / elapsed,
        mb_per_second=sum(answer.value for answer in answers) / MEGABYTE / elapsed,
        worker_load=sum(work.values()) / (workers * elapsed),
        stage_seconds=stages,
        first_reads=tally.new_clips / tally.clips,
        disk_mb=disk_mb,
        unreadable_clips=len(after.bad_clips),
    )


def _for(seconds: float, numbers: Iterable[int], at_least: int) -> Iterator[int]:
    """The numbers until the time is up. It takes none that it does not give."""
    deadline = time.perf_counter() + seconds
    for count, number in enumerate(numbers, 1):
        yield number
        if count >= at_least and time.perf_counter() >= deadline:
            return


class _Receivers:
    def __init__(self, connections: list[Connection], batches: Batches) -> None:
        self._receivers = [(connection, make_copier(None)) for connection in connections]
        self._batches = batches

    def status(self) -> DaemonStatus:
        connection, _ = self._receivers[0]
        reply: StatusReply = connection.wait(connection.call(StatusRequest(), StatusReply)).value
        return reply.status

    def receive(self, numbers: Iterable[int], ahead: int) -> list[Response]:
        """With `ahead` batches on order at a time. An answer's value is its batch's bytes."""
        ordered: deque[tuple[Connection, PendingRequest]] = deque()
        answers = []
        for number in numbers:
            connection, copier = self._receivers[number % len(self._receivers)]
            request = self._batches.request(number)
            call = connection.call(request, BatchReply, unpack=partial(_copy, copier))
            ordered.append((connection, call))
            if len(ordered) == ahead:
                answers.append(Connection.wait(*ordered.popleft()))
        return answers + [connection.wait(call) for connection, call in ordered]


def _copy(copier: Copier, built: BatchReply, frames: list[Frame]) -> int:
    return sum(array.nbytes for array in copier(decode_arrays(built, frames))())

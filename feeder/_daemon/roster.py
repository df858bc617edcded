"""The trainers that a daemon has heard from lately."""

import time
from collections import OrderedDict

from feeder._wire.limits import MAX_CLIENTS
from feeder._wire.messages import Report, TrainerStatus, Want
from feeder._wire.verdict import verdict

_FORGET_SECONDS = 2 * 3600


class Roster:
    def __init__(self) -> None:
        self._last: OrderedDict[bytes, tuple[float, str, int, int, int, int, Report]] = (
            OrderedDict()
        )

    def note(self, client: bytes, want: Want) -> None:
        epoch = want.epoch
        step = want.step + sum(steps for _, steps in epoch.earlier)
        place = epoch.edition.stream, want.rank, epoch.layout.world_size, epoch.number, step
        report = want.report or Report(f"client {client.hex()}", 0.0, 0.0, None)
        self._last[client] = (time.monotonic(), *place, report)
        self._last.move_to_end(client)
        if len(self._last) > MAX_CLIENTS:
            self._last.popitem(last=False)

    def forget(self, client: bytes) -> None:
        self._last.pop(client, None)

    def trainers(self) -> list[TrainerStatus]:
        now = time.monotonic()
        # A trainer that has reconnected stands here twice; its later entry wins.
        trainers = {
            (report.trainer, stream, rank): TrainerStatus(
                *(report.trainer, stream, rank, world_size, epoch, step),
                batches_per_second=report.batches_per_second,
                waiting=report.waiting,
                cause=report.cause,
                verdict=verdict(report.waiting, report.cause),
                silent_seconds=now - seen,
            )
            for seen, stream, rank, world_size, epoch, step, report in self._last.values()
            if now - seen < _FORGET_SECONDS
        }
        return sorted(trainers.values(), key=lambda t: (t.stream, t.rank, t.name))

"""The trainers that a daemon has heard from lately."""

import time
from collections import OrderedDict
from collections.abc import Container

from msgspec.structs import replace

from feeder._wire.limits import MAX_CLIENTS
from feeder._wire.messages import Report, TrainerStatus, Want
from feeder._wire.verdict import verdict

_FORGET_SECONDS = 2 * 3600


class Roster:
    def __init__(self) -> None:
        self._last: OrderedDict[bytes, tuple[float, TrainerStatus]] = OrderedDict()

    def note(self, client: bytes, want: Want) -> None:
        report = want.report or Report(f"client {client.hex()}", 0.0, 0.0, None)
        trainer = TrainerStatus(
            name=report.trainer,
            stream=want.epoch.edition.stream,
            rank=want.rank,
            world_size=want.epoch.layout.world_size,
            epoch=want.epoch.number,
            step=want.epoch.steps_before + want.step,
            batches_per_second=report.batches_per_second,
            waiting=report.waiting,
            cause=report.cause,
            verdict=verdict(report.waiting, report.cause),
            silent_seconds=0.0,
        )
        self._last[client] = time.monotonic(), trainer
        self._last.move_to_end(client)
        if len(self._last) > MAX_CLIENTS:
            self._last.popitem(last=False)

    def forget(self, client: bytes) -> None:
        self._last.pop(client, None)

    def trainers(self, borrowers: Container[bytes]) -> list[TrainerStatus]:
        now = time.monotonic()
        # A trainer that has reconnected stands here twice; its later entry wins.
        trainers = {
            (trainer.stream, trainer.rank, trainer.name): replace(
                trainer,
                silent_seconds=now - seen,
                transport="memory" if client in borrowers else "socket",
            )
            for client, (seen, trainer) in self._last.items()
            if now - seen < _FORGET_SECONDS
        }
        return [trainers[key] for key in sorted(trainers)]

"""The trainers that a daemon has heard from lately."""

import time
from collections import Counter, OrderedDict
from collections.abc import Container, Hashable
from dataclasses import dataclass

from feeder._wire.limits import MAX_CLIENTS
from feeder._wire.messages import BatchRequest, TrainerStats, TrainerStatus, verdict

_FORGET_SECONDS = 2 * 3600
# The share of the queue that a lone job's first batches may keep, for one that starts just after.
_HEAD_START = 1 / 8


@dataclass
class _Trainer:
    course: Hashable  # the same for trainers that ask for the same batches
    want: BatchRequest
    seen: float = 0.0
    ordered_bytes: int = 0


class ClientRegistry:
    def __init__(self) -> None:
        self._trainers: OrderedDict[bytes, _Trainer] = OrderedDict()
        self._courses: Counter[Hashable] = Counter()

    def note(self, client: bytes, want: BatchRequest) -> None:
        course = want.epoch.stream_version.stream, want.epoch.seed, want.epoch.layout, want.rank
        trainer = self._trainers.get(client)
        if trainer is None or trainer.course != course:
            self.forget(client)
            trainer = self._trainers[client] = _Trainer(course, want)
            self._courses[course] += 1
        trainer.want, trainer.seen = want, time.monotonic()
        self._trainers.move_to_end(client)
        if len(self._trainers) > MAX_CLIENTS:
            self.forget(next(iter(self._trainers)))

    def is_worth_keeping(self, client: bytes, nbytes: int, capacity: int) -> bool:
        """Counts the client's next batch, and says whether another job may come to ask for it.

        Keeping them all would fill the queue, and have every batch written to cold memory.
        """
        if (trainer := self._trainers.get(client)) is None:
            return False
        trainer.ordered_bytes += nbytes * trainer.want.epoch.layout.world_size
        return self._courses[trainer.course] > 1 or trainer.ordered_bytes <= capacity * _HEAD_START

    def forget(self, client: bytes) -> None:
        if trainer := self._trainers.pop(client, None):
            self._courses[trainer.course] -= 1
            if not self._courses[trainer.course]:
                del self._courses[trainer.course]

    def trainers(self, borrowers: Container[bytes]) -> list[TrainerStatus]:
        now = time.monotonic()
        found = (
            _status(client, trainer.want, now - trainer.seen, client in borrowers)
            for client, trainer in self._trainers.items()
            if now - trainer.seen < _FORGET_SECONDS
        )
        # A trainer that has reconnected stands here twice; its later entry wins.
        trainers = {(each.stream, each.rank, each.name): each for each in found}
        return [trainers[key] for key in sorted(trainers)]


def _status(
    client: bytes, want: BatchRequest, silent_seconds: float, borrows: bool
) -> TrainerStatus:
    report = want.report or TrainerStats(f"client {client.hex()}", 0.0, 0.0, None)
    return TrainerStatus(
        name=report.trainer,
        stream=want.epoch.stream_version.stream,
        rank=want.rank,
        world_size=want.epoch.layout.world_size,
        epoch=want.epoch.number,
        step=want.epoch.steps_before + want.step,
        batches_per_second=report.batches_per_second,
        waiting=report.waiting,
        cause=report.cause,
        verdict=verdict(report.waiting, report.cause),
        silent_seconds=silent_seconds,
        transport="memory" if borrows else "socket",
    )

"""Keeps track of the trainers that have recently asked the daemon for batches."""

import time
from collections import Counter, OrderedDict
from collections.abc import Container, Hashable
from dataclasses import dataclass

from feeder._wire.limits import MAX_CLIENTS
from feeder._wire.messages import BatchRequest, TrainerStats, TrainerStatus, verdict

_MAX_SILENT_SECONDS = 2 * 3600  # after this, a trainer is no longer shown in the status
# While a training job is alone, only its first batches are cached, up to this share of the queue.
# They are for a second job that starts just after it.
_LONE_JOB_CACHE_SHARE = 1 / 8


@dataclass
class _TrainerRecord:
    """What the daemon remembers about one trainer, mainly its latest batch request."""

    sequence_key: Hashable  # equal for trainers that ask for the same sequence of batches
    last_request: BatchRequest
    last_seen: float = 0.0
    requested_bytes: int = 0  # an estimate for all ranks of its job together


class ClientRegistry:
    """Tracks the daemon's trainers, to report their status and to decide which batches to cache."""

    def __init__(self) -> None:
        self._trainers: OrderedDict[bytes, _TrainerRecord] = OrderedDict()  # least recent first
        self._trainers_per_sequence: Counter[Hashable] = Counter()

    def record(self, client: bytes, request: BatchRequest) -> None:
        epoch = request.epoch
        sequence_key = epoch.stream_version.stream, epoch.seed, epoch.layout, request.rank
        trainer = self._trainers.get(client)
        if trainer is None or trainer.sequence_key != sequence_key:
            self.remove(client)
            trainer = self._trainers[client] = _TrainerRecord(sequence_key, request)
            self._trainers_per_sequence[sequence_key] += 1
        trainer.last_request, trainer.last_seen = request, time.monotonic()
        self._trainers.move_to_end(client)
        if len(self._trainers) > MAX_CLIENTS:
            self.remove(next(iter(self._trainers)))

    def should_cache(self, client: bytes, nbytes: int, capacity: int) -> bool:
        """Counts the client's next batch, and returns whether another job may ask for it too.

        Caching every batch would fill the queue, so that each one is written to cold memory.
        """
        if (trainer := self._trainers.get(client)) is None:
            return False
        trainer.requested_bytes += nbytes * trainer.last_request.epoch.layout.world_size
        return (
            self._trainers_per_sequence[trainer.sequence_key] > 1
            or trainer.requested_bytes <= capacity * _LONE_JOB_CACHE_SHARE
        )

    def remove(self, client: bytes) -> None:
        if trainer := self._trainers.pop(client, None):
            self._trainers_per_sequence[trainer.sequence_key] -= 1
            if not self._trainers_per_sequence[trainer.sequence_key]:
                del self._trainers_per_sequence[trainer.sequence_key]

    def statuses(self, using_shared_memory: Container[bytes]) -> list[TrainerStatus]:
        now = time.monotonic()
        statuses = (
            _status(client, each.last_request, now - each.last_seen, client in using_shared_memory)
            for client, each in self._trainers.items()
            if now - each.last_seen < _MAX_SILENT_SECONDS
        )
        # A trainer that has reconnected has two records. The later one wins.
        unique = {(each.stream, each.rank, each.name): each for each in statuses}
        return [unique[key] for key in sorted(unique)]


def _status(
    client: bytes, request: BatchRequest, silent_seconds: float, uses_shared_memory: bool
) -> TrainerStatus:
    stats = request.report or TrainerStats(f"client {client.hex()}", 0.0, 0.0, None)
    return TrainerStatus(
        name=stats.trainer,
        stream=request.epoch.stream_version.stream,
        rank=request.rank,
        world_size=request.epoch.layout.world_size,
        epoch=request.epoch.number,
        step=request.epoch.steps_before + request.step,
        batches_per_second=stats.batches_per_second,
        waiting=stats.waiting,
        cause=stats.cause,
        verdict=verdict(stats.waiting, stats.cause),
        silent_seconds=silent_seconds,
        transport="memory" if uses_shared_memory else "socket",
    )

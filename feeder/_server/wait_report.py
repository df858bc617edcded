"""Says what the daemon's open requests are waiting for, and who holds that."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Protocol

from feeder._core import waits
from feeder._server.plan_cache import PlanCache, background_waits
from feeder._server.scheduler import MAX_SENDING, QueueEntry, ScheduledRequest
from feeder._server.worker_pool import WorkerPool
from feeder._wire.frames import escape_surrogates
from feeder._wire.messages import BatchRequest, Request

_MAX_ITEMS = 3  # in any list
_MEGABYTE = 2**20


class OpenRequest(Protocol):
    """What a report needs to know about a request that the daemon has not finished."""

    client: bytes
    request: Request
    received_at: float
    scheduled: ScheduledRequest | None
    is_sending: bool
    storage_error: str | None


class WaitReport:
    """The waits of the daemon's requests at one moment, in words. Use it on the event loop."""

    def __init__(
        self, requests: Mapping[bytes, Collection[OpenRequest]], plans: PlanCache, pool: WorkerPool
    ) -> None:
        self._requests = requests
        self._plans = plans
        self._pool = pool
        self._now = time.monotonic()

    def hangs(self) -> list[waits.LongWait]:
        """Returns all files that hang, including those that no request waits for any more."""
        return waits.one_for_each_file([*waits.long_waits(), *self._builds.values()])

    def storage_errors(self) -> list[str]:
        failures = (each.storage_error for each in chain(*self._requests.values()))
        errors = dict.fromkeys(filter(None, chain(map(str, self.hangs()), failures)))
        return list(map(escape_surrogates, errors))[:_MAX_ITEMS]

    def storage_error(self, client: bytes) -> str | None:
        """Names a file that one of the client's requests waits for."""
        errors = map(self._storage_error, self._requests.get(client, ()))
        return next((escape_surrogates(error) for error in errors if error), None)

    def other_waits(self, clients: Iterable[bytes], min_seconds: float) -> list[str]:
        """Describes the oldest request of each client that waits long, and not for the storage."""
        long = [
            each
            for client in clients
            for each in self._requests.get(client, ())
            if self._now - each.received_at >= min_seconds and not each.is_sending
        ]
        oldest: dict[bytes, OpenRequest] = {}
        for each in sorted(long, key=lambda each: each.received_at):
            if not self._storage_error(each):
                oldest.setdefault(each.client, each)
        return [
            f"A request of {self._name(each.client)} has waited "
            f"{self._now - each.received_at:,.0f} s for {self._cause(each)}."
            for each in list(oldest.values())[:_MAX_ITEMS]
        ]

    @cached_property
    def _builds(self) -> dict[QueueEntry, waits.LongWait]:
        return self._pool.hangs()

    @cached_property
    def _by_stream(self) -> dict[str, waits.LongWait]:
        return {entry.stream: wait for entry, wait in reversed(self._builds.items())}

    @cached_property
    def _in_background(self) -> waits.LongWait | None:
        return next(iter(background_waits()), None)

    def _storage_error(self, request: OpenRequest) -> str | None:
        scheduled, wait = request.scheduled, None
        if scheduled and scheduled.entry:
            wait = self._builds.get(scheduled.entry)
        elif not request.is_sending and self._now - request.received_at >= waits.LONG_SECONDS:
            wait = self._by_stream.get(scheduled.stream) if scheduled else self._in_background
        return str(wait) if wait else request.storage_error

    def _cause(self, request: OpenRequest) -> str:
        scheduler, scheduled = self._pool.scheduler, request.scheduled
        if not scheduled:
            return ", or for ".join(self._plans.running()[:_MAX_ITEMS]) or "the plan of an epoch"
        if scheduled.entry:
            return f"its batch of the stream `{scheduled.stream}` to be built"
        if sum(each.is_sending for each in self._requests[request.client]) >= MAX_SENDING:
            return "that client to receive the batches that were already sent to it"
        if not scheduler.idle_workers:
            streams = scheduler.builds_by_stream().most_common(_MAX_ITEMS)
            return "a free worker. Batches being built: " + ", ".join(
                f"{n} of `{s}`" for s, n in streams
            )
        return "free space in the queue. " + (
            "; ".join(self._holders())
            or "The queue is filled by unfinished batches that no client needs any more"
        )

    def _holders(self) -> Iterator[str]:
        for client, nbytes in self._pool.scheduler.bytes_by_client().most_common(_MAX_ITEMS):
            assert isinstance(client, bytes)
            yield f"{nbytes / _MEGABYTE:,.1f} MB are held for {self._name(client)}"

    def _name(self, client: bytes) -> str:
        for each in self._requests.get(client, ()):
            if isinstance(each.request, BatchRequest) and each.request.report:
                return each.request.report.trainer
        return f"client {client.hex()}"

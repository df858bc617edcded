"""Decides which batch to build or send next, within the memory limit of the daemon's queue.

A batch's bytes are reserved from the start of its build until the last request for it is released.
Then, if one of those requests asked for it, the batch is cached for other trainers until its memory
is needed. The rules are:

- Trainers take turns, and each gets its earliest request first.
- A trainer with no request in flight goes before those that are only prefetching. Each of those may
  hold no more than an equal share of the queue.
- While all requested batches are fast to build, handing one over takes as long as building it. So
  several times as many builds are queued for each worker, and may be on their way to each trainer.
- When all workers are stuck, as in a function that hangs, a spare builds for other streams.
  So a build is never queued behind so many of other streams that those could block every worker.
- A build that hangs on a file is set aside: it stops counting toward the workers and the queue.
  Its stream may then have twice as many builds as there are workers, and one queue's bytes in them.
- A batch waits until enough memory is free in one piece.
- A batch larger than the whole queue is built when nothing else is reserved.
- A trainer that does not take what was sent gets no more. When memory is short, the batches that
  wait for such a stalled trainer stop counting as reserved.
"""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

STALL_SECONDS = 2.0  # a trainer is stalled if it has not taken a sent batch within this time
STUCK_SECONDS = 2.0  # busy workers are stuck if none has been given a build within this time
MAX_BUILDS_WITH_HANG = 2  # for each worker, in a stream of which a build hangs
MAX_SENDING = 2  # batches on their way to one trainer
FAST_DEPTH = 4  # while builds are fast, this multiplies MAX_SENDING and the builds for each worker
MAX_CACHED = 4096  # each cached batch costs a little memory beyond its bytes

_PRIORITY = attrgetter("priority")


@dataclass(eq=False, slots=True)
class QueueEntry:
    """A batch in the daemon's queue, being built or finished, with the requests that share it."""

    key: Hashable
    nbytes: int
    stream: str
    requests: list["ScheduledRequest"] = field(default_factory=list)
    result: Any = None  # None until the build has finished
    should_cache: bool = False


@dataclass(eq=False, slots=True)
class ScheduledRequest:
    """One client's request for a batch, as the scheduler tracks it until it is released."""

    client: Hashable
    priority: int  # among one client's requests, the lowest goes first
    key: Hashable  # requests with equal keys share one batch
    nbytes: int
    should_cache: bool
    is_fast: bool
    stream: str
    entry: QueueEntry | None = None  # None while it waits, and after its trainer has stalled
    sent_at: float | None = None
    # Why it last had to wait although a worker was free: "queue" or "network".
    blocked_by: str | None = None


class BuildAction(NamedTuple):
    """The scheduler's instruction to start building the batch for a request."""

    request: ScheduledRequest
    entry: QueueEntry
    on_spare: bool


class SendAction(NamedTuple):
    """The scheduler's instruction to send a finished build to the client that requested it."""

    request: ScheduledRequest
    result: Any


@dataclass
class _ClientQueue:
    """The requests of one client: those that wait to start, and those being built or sent."""

    waiting: list[ScheduledRequest] = field(default_factory=list)  # sorted by priority
    in_flight: list[ScheduledRequest] = field(default_factory=list)
    sending: int = 0  # how many of those in flight are being sent


class Scheduler:
    """Decides which requested batch to build or send next, sharing workers and memory fairly.

    It is a state machine without sockets, threads or a clock. `capacity` is in bytes, and
    `has_free_block` says whether a number of bytes is free in one piece.
    """

    def __init__(
        self,
        capacity: int,
        workers: int,
        cache_sent: bool = True,
        has_free_block: Callable[[int], bool] = lambda _: True,
    ) -> None:
        self.capacity = capacity
        self.workers = workers
        self.building = 0  # includes the builds that are queued for a worker, but not the spare's
        self.reserved_bytes = 0
        self.cached_bytes = 0
        # The time at which to call `next_action` again, even if no event has happened.
        self.deadline: float | None = None
        self._cache_sent = cache_sent
        self._has_free_block = has_free_block
        self._queues: OrderedDict[Hashable, _ClientQueue] = OrderedDict()  # by client, next first
        self._entries: dict[Hashable, QueueEntry] = {}  # all that can be shared, by key
        self._cached: OrderedDict[Hashable, QueueEntry] = OrderedDict()  # oldest first
        self._ready_to_send: list[ScheduledRequest] = []
        self._waiting = 0  # in all queues
        self._building_by_stream: Counter[str] = Counter()
        self._last_start = 0.0
        self._on_spare: QueueEntry | None = None
        self._unfinished: set[QueueEntry] = set()
        self._set_aside: set[QueueEntry] = set()  # these are unfinished too

    @property
    def idle_workers(self) -> int:
        return max(self.workers - self.building, 0)

    def submit(
        self,
        client: Hashable,
        priority: int,
        key: Hashable,
        nbytes: int,
        should_cache: bool = True,
        is_fast: bool = False,
        stream: str = "",
    ) -> ScheduledRequest:
        should_cache = should_cache and self._cache_sent
        request = ScheduledRequest(client, priority, key, nbytes, should_cache, is_fast, stream)
        self._enqueue(request)
        return request

    def finish(self, entry: QueueEntry, result: object, shareable: bool = True) -> None:
        """Records the end of a build.

        A result that is not shareable goes to the first request only. Others wait for new builds.
        """
        self._unfinished.remove(entry)
        if entry in self._set_aside:
            self._set_aside.remove(entry)
            self.reserved_bytes += entry.nbytes
            self._trim_cache()
        else:
            self._free_worker(entry)
        entry.result = result
        if not shareable:
            del self._entries[entry.key]
            for request in entry.requests[1:]:
                self._queues[request.client].in_flight.remove(request)
                self._detach(request)
                self._enqueue(request)
        self._ready_to_send += entry.requests
        self._unreserve_if_unused(entry)

    def set_aside(self, entry: QueueEntry) -> None:
        """Records that a build hangs on a file, and that another thread has taken its place."""
        if entry not in self._set_aside:
            self._set_aside.add(entry)
            self._free_worker(entry)
            self.reserved_bytes -= entry.nbytes

    def builds_by_stream(self) -> Counter[str]:
        """Counts the builds that hold a worker or are queued for one."""
        return +self._building_by_stream

    def bytes_by_client(self) -> Counter[Hashable]:
        """Sums the bytes that are reserved for each client's requests."""
        held: Counter[Hashable] = Counter()
        for client, queue in self._queues.items():
            for request in queue.in_flight:
                if request.entry and request.entry not in self._set_aside:
                    held[client] += request.nbytes
        return held

    def release(self, request: ScheduledRequest) -> None:
        """Removes a request whose batch has left the process, or is no longer wanted."""
        queue = self._queues[request.client]
        is_waiting = request in queue.waiting
        (queue.waiting if is_waiting else queue.in_flight).remove(request)
        self._waiting -= is_waiting
        queue.sending -= request.sent_at is not None
        if request in self._ready_to_send:
            self._ready_to_send.remove(request)
        self._detach(request)
        if not queue.waiting and not queue.in_flight:
            del self._queues[request.client]

    def next_action(self, now: float) -> BuildAction | SendAction | None:
        """Returns the next thing to do. Call it after every event, until it returns None."""
        self.deadline = None
        while not self._ready_to_send:
            if not self._waiting:
                return None
            if request := self._next_to_share():
                self._attach(request)
            elif request := self._next_for_spare(now):
                self._on_spare = self._attach(request)
                return BuildAction(request, self._on_spare, on_spare=True)
            elif not (request := self._next_to_build(now)):
                return None
            elif request.key in self._entries:
                self._attach(request)
            else:
                self.building += 1
                self._building_by_stream[request.stream] += 1
                self._last_start = now
                return BuildAction(request, self._attach(request), on_spare=False)
        request = self._ready_to_send.pop(0)
        request.sent_at = now
        self._queues[request.client].sending += 1
        assert request.entry is not None
        return SendAction(request, request.entry.result)

    def evict_oldest(self) -> bool:
        """Drops the batch that has been cached longest. Returns False if none is cached."""
        if not self._cached:
            return False
        key, entry = self._cached.popitem(last=False)
        self.cached_bytes -= entry.nbytes
        del self._entries[key]
        return True

    def _free_worker(self, entry: QueueEntry) -> None:
        if entry is self._on_spare:
            self._on_spare = None
        else:
            self.building -= 1
            self._building_by_stream[entry.stream] -= 1

    def _queues_to_serve(self) -> Collection[_ClientQueue]:
        """Leaves out the clients that can only wait for a file that hangs."""
        if not self._set_aside:
            return self._queues.values()
        room = dict.fromkeys((entry.stream for entry in self._set_aside), self.capacity)
        builds = Counter(entry.stream for entry in self._unfinished)
        for entry in self._unfinished:
            if entry.stream in room:
                room[entry.stream] -= entry.nbytes

        def can_go_on(queue: _ClientQueue) -> bool:
            if not queue.waiting:
                return any(request.entry not in self._set_aside for request in queue.in_flight)
            request = queue.waiting[0]
            return request.stream not in room or (
                request.nbytes <= room[request.stream]
                and builds[request.stream] < MAX_BUILDS_WITH_HANG * self.workers
            )

        return list(filter(can_go_on, self._queues.values()))

    def _enqueue(self, request: ScheduledRequest) -> None:
        if (queue := self._queues.get(request.client)) is None:
            queue = self._queues[request.client] = _ClientQueue()
        bisect.insort(queue.waiting, request, key=_PRIORITY)
        self._waiting += 1

    def _next_to_share(self) -> ScheduledRequest | None:
        """Finds a waiting request whose batch is already built or being built."""
        for queue in self._queues.values():
            can_start = queue.waiting and queue.sending < MAX_SENDING
            if can_start and queue.waiting[0].key in self._entries:
                return queue.waiting[0]
        return None

    def _next_for_spare(self, now: float) -> ScheduledRequest | None:
        if self._on_spare or self.idle_workers:
            return None
        for queue in self._queues_to_serve():
            if not queue.waiting or queue.sending >= MAX_SENDING:
                continue
            if not self._building_by_stream[(request := queue.waiting[0]).stream]:
                if now < self._last_start + STUCK_SECONDS:
                    self.deadline = self._last_start + STUCK_SECONDS
                    return None
                return request if self._make_room(request, now) else None
        return None

    def _next_to_build(self, now: float) -> ScheduledRequest | None:
        if self.building >= self.workers * FAST_DEPTH:
            return None
        queues = self._queues_to_serve()
        candidates = [queue for queue in queues if queue.waiting]
        depth = FAST_DEPTH if all(self._may_queue(queue.waiting[0]) for queue in candidates) else 1
        if not candidates or self.building >= self.workers * depth:
            return None
        for queue in candidates:
            if not queue.in_flight:
                # No other request may overtake this one, or a large batch could wait for ever.
                if self._make_room(queue.waiting[0], now):
                    return queue.waiting[0]
                for other in candidates:
                    self._mark_blocked(other.waiting[0], "queue")
                return None
        fair_share = self.capacity / len(queues)
        for queue in candidates:
            request = queue.waiting[0]
            held_bytes = sum(other.nbytes for other in queue.in_flight)
            if queue.sending >= MAX_SENDING * depth:
                self._mark_blocked(request, "network")
            elif held_bytes + request.nbytes > fair_share or not self._make_room(request, now):
                self._mark_blocked(request, "queue")
            else:
                return request
        return None

    def _may_queue(self, request: ScheduledRequest) -> bool:
        of_other_streams = self.building - self._building_by_stream[request.stream]
        return request.is_fast and of_other_streams < self.workers

    def _mark_blocked(self, request: ScheduledRequest, cause: str) -> None:
        if self.idle_workers:
            request.blocked_by = cause

    def _make_room(self, request: ScheduledRequest, now: float) -> bool:
        """Frees memory for a request's batch if needed. Returns whether its build can start."""
        if self._fits(request.nbytes):
            return True
        self._unreserve_stalled(now)
        return self._fits(request.nbytes)

    def _fits(self, nbytes: int) -> bool:
        is_within_capacity = self.reserved_bytes + nbytes <= self.capacity
        return not self.reserved_bytes or (is_within_capacity and self._evict_for_block(nbytes))

    def _evict_for_block(self, nbytes: int) -> bool:
        """Evicts batches until a block is free. Returns False if the build should wait for one.

        A stalled trainer or a build that hangs may never free its blocks. So while there is one,
        the build does not wait, and uses memory outside the arena.
        """
        while not self._has_free_block(nbytes):
            if not self.evict_oldest():
                in_flight = (each for queue in self._queues.values() for each in queue.in_flight)
                return bool(self._set_aside) or any(each.entry is None for each in in_flight)
        return True

    def _unreserve_stalled(self, now: float) -> None:
        """Stops counting the batches of stalled trainers, and sets `deadline` for the others."""
        for queue in self._queues.values():
            for request in queue.in_flight:
                if request.sent_at is None or request.entry is None:
                    continue
                due = request.sent_at + STALL_SECONDS
                if due <= now:
                    self._detach(request)
                else:
                    self.deadline = min(self.deadline or due, due)

    def _attach(self, request: ScheduledRequest) -> QueueEntry:
        """Links a waiting request to its batch, which is new if no other request has it."""
        queue = self._queues[request.client]
        queue.in_flight.append(queue.waiting.pop(0))
        self._waiting -= 1
        self._queues.move_to_end(request.client)
        entry = self._entries.get(request.key)
        is_new = entry is None
        if entry is None:
            entry = QueueEntry(request.key, request.nbytes, request.stream)
            self._entries[request.key] = entry
            self._unfinished.add(entry)
        was_cached = self._cached.pop(request.key, None) is not None
        self.cached_bytes -= entry.nbytes * was_cached
        self.reserved_bytes += entry.nbytes * (is_new or was_cached)
        self._trim_cache()
        entry.requests.append(request)
        entry.should_cache |= request.should_cache
        request.entry = entry
        if entry.result is not None:
            self._ready_to_send.append(request)
        return entry

    def _detach(self, request: ScheduledRequest) -> None:
        entry, request.entry = request.entry, None
        if entry is not None:
            entry.requests.remove(request)
            self._unreserve_if_unused(entry)

    def _unreserve_if_unused(self, entry: QueueEntry) -> None:
        """Caches or drops a finished batch once no request needs it."""
        if entry.requests or entry.result is None:
            return
        self.reserved_bytes -= entry.nbytes
        if self._entries.get(entry.key) is not entry:  # it was not shareable
            return
        if entry.should_cache:
            self._cached[entry.key] = entry
            self.cached_bytes += entry.nbytes
            self._trim_cache()
        else:
            del self._entries[entry.key]

    def _trim_cache(self) -> None:
        room = self.capacity - self.reserved_bytes
        while self._cached and (self.cached_bytes > room or len(self._cached) > MAX_CACHED):
            self.evict_oldest()

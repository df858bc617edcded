"""Decides what to build and send next. A state machine, without sockets, threads or a clock.

A trainer's request is a claim on a batch. A batch's bytes are reserved from the start of its build
until the last claim on it is released; then, if a claim said so, it is kept for others until its
room is needed.

- Trainers take turns, and each gets its earliest request first.
- A trainer that has nothing under way goes before those that only work ahead, and they may hold
  no more than an equal share of the queue.
- While all that is asked for is quick to build, handing over takes as long as building. So several
  times as many are lined up for each worker, and may be on their way to each trainer.
- A batch waits for its room to be free in one piece.
- A batch larger than the whole queue runs when nothing else is reserved.
- A trainer that does not take what was sent gets no more, and when room is short, the bytes that
  wait for it stop counting.
"""

import bisect
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

STALL_SECONDS = 2.0
QUICK_DEPTH = 4
MAX_SENDING = 2
MAX_KEPT = 4096  # each costs a little beyond its bytes


@dataclass(eq=False)
class QueueEntry:
    """A batch that is being built, or has been."""

    key: Hashable
    nbytes: int
    claims: list["Claim"] = field(default_factory=list)
    result: Any = None
    keep: bool = False


@dataclass(eq=False)
class Claim:
    client: Hashable
    order: int
    key: Hashable
    nbytes: int
    keep: bool
    is_quick: bool
    entry: QueueEntry | None = None
    sent_at: float | None = None
    # Why it was last passed over while a worker was free: "queue" or "network".
    held_by: str | None = None


class Build(NamedTuple):
    claim: Claim
    entry: QueueEntry


class Send(NamedTuple):
    claim: Claim
    result: Any


@dataclass
class _Client:
    waiting: list[Claim] = field(default_factory=list)
    under_way: list[Claim] = field(default_factory=list)
    sending: int = 0  # of those under way


class Scheduler:
    """`has_gap` says whether so many bytes are free in one piece."""

    def __init__(
        self,
        capacity: int,
        workers: int,
        keep_sent: bool = True,
        has_gap: Callable[[int], bool] = lambda _: True,
    ) -> None:
        self.capacity = capacity
        self.workers = workers
        self.building = 0  # those that are lined up included
        self.reserved = 0
        self.kept_bytes = 0
        # When `next` may have something to do though nothing else happens.
        self.deadline: float | None = None
        self._keep_sent = keep_sent
        self._has_gap = has_gap
        self._clients: OrderedDict[Hashable, _Client] = OrderedDict()
        self._entries: dict[Hashable, QueueEntry] = {}
        self._kept: OrderedDict[Hashable, QueueEntry] = OrderedDict()
        self._sendable: list[Claim] = []

    @property
    def idle_workers(self) -> int:
        return max(self.workers - self.building, 0)

    def ask(
        self,
        client: Hashable,
        order: int,
        key: Hashable,
        nbytes: int,
        keep: bool = True,
        is_quick: bool = False,
    ) -> Claim:
        claim = Claim(client, order, key, nbytes, keep and self._keep_sent, is_quick)
        self._enqueue(claim)
        return claim

    def finish(self, entry: QueueEntry, result: object, shareable: bool = True) -> None:
        """A build has ended. A result that is not shareable goes to one claim only."""
        self.building -= 1
        entry.result = result
        if not shareable:
            del self._entries[entry.key]
            for claim in entry.claims[1:]:
                self._clients[claim.client].under_way.remove(claim)
                self._detach(claim)
                self._enqueue(claim)
        self._sendable += entry.claims
        self._settle(entry)

    def release(self, claim: Claim) -> None:
        """The claim's batch has left the process, or is no longer wanted."""
        client = self._clients[claim.client]
        (client.waiting if claim in client.waiting else client.under_way).remove(claim)
        client.sending -= claim.sent_at is not None
        if claim in self._sendable:
            self._sendable.remove(claim)
        self._detach(claim)
        if not client.waiting and not client.under_way:
            del self._clients[claim.client]

    def next(self, now: float) -> Build | Send | None:
        """The next thing to do. Call it after every event until it gives None."""
        self.deadline = None
        while not self._sendable:
            claim = self._next_shared() or self._next_to_build(now)
            if claim is None:
                return None
            if build := self._attach(claim):
                return build
        claim = self._sendable.pop(0)
        claim.sent_at = now
        self._clients[claim.client].sending += 1
        assert claim.entry is not None
        return Send(claim, claim.entry.result)

    def drop_oldest(self) -> bool:
        """Give up the batch that has been kept longest, if there is one."""
        if not self._kept:
            return False
        key, entry = self._kept.popitem(last=False)
        self.kept_bytes -= entry.nbytes
        del self._entries[key]
        return True

    def _enqueue(self, claim: Claim) -> None:
        if (client := self._clients.get(claim.client)) is None:
            client = self._clients[claim.client] = _Client()
        bisect.insort(client.waiting, claim, key=lambda claim: claim.order)

    def _next_shared(self) -> Claim | None:
        for client in self._clients.values():
            is_open = client.waiting and client.sending < MAX_SENDING
            if is_open and client.waiting[0].key in self._entries:
                return client.waiting[0]
        return None

    def _next_to_build(self, now: float) -> Claim | None:
        if self.building >= self.workers * QUICK_DEPTH:
            return None
        asking = [client for client in self._clients.values() if client.waiting]
        depth = QUICK_DEPTH if all(client.waiting[0].is_quick for client in asking) else 1
        if not asking or self.building >= self.workers * depth:
            return None
        for client in asking:
            if not client.under_way:
                # Nothing overtakes it, or a large batch could wait for ever.
                if self._has_room(client.waiting[0], now):
                    return client.waiting[0]
                for other in asking:
                    self._pass_over(other.waiting[0], "queue")
                return None
        share = self.capacity / len(self._clients)
        for client in asking:
            claim = client.waiting[0]
            held = sum(other.nbytes for other in client.under_way)
            if client.sending >= MAX_SENDING * depth:
                self._pass_over(claim, "network")
            elif held + claim.nbytes > share or not self._has_room(claim, now):
                self._pass_over(claim, "queue")
            else:
                return claim
        return None

    def _pass_over(self, claim: Claim, cause: str) -> None:
        if self.idle_workers:
            claim.held_by = cause

    def _has_room(self, claim: Claim, now: float) -> bool:
        if self._fits(claim.nbytes):
            return True
        self._write_off_stalled(now)
        return self._fits(claim.nbytes)

    def _fits(self, nbytes: int) -> bool:
        is_within = self.reserved + nbytes <= self.capacity
        return not self.reserved or (is_within and self._clear_gap(nbytes))

    def _clear_gap(self, nbytes: int) -> bool:
        """False where a gap is worth waiting for, which it is not behind a stalled trainer."""
        while not self._has_gap(nbytes):
            if not self.drop_oldest():
                claims = (claim for client in self._clients.values() for claim in client.under_way)
                return any(claim.entry is None for claim in claims)
        return True

    def _write_off_stalled(self, now: float) -> None:
        for client in self._clients.values():
            for claim in client.under_way:
                if claim.sent_at is None or claim.entry is None:
                    continue
                due = claim.sent_at + STALL_SECONDS
                if due <= now:
                    self._detach(claim)
                else:
                    self.deadline = min(self.deadline or due, due)

    def _attach(self, claim: Claim) -> Build | None:
        client = self._clients[claim.client]
        client.under_way.append(client.waiting.pop(0))
        self._clients.move_to_end(claim.client)
        entry = self._entries.get(claim.key)
        is_new = entry is None
        if entry is None:
            entry = self._entries[claim.key] = QueueEntry(claim.key, claim.nbytes)
            self.building += 1
        was_kept = self._kept.pop(claim.key, None) is not None
        self.kept_bytes -= entry.nbytes * was_kept
        self.reserved += entry.nbytes * (is_new or was_kept)
        self._evict()
        entry.claims.append(claim)
        entry.keep |= claim.keep
        claim.entry = entry
        if entry.result is not None:
            self._sendable.append(claim)
        return Build(claim, entry) if is_new else None

    def _detach(self, claim: Claim) -> None:
        entry, claim.entry = claim.entry, None
        if entry is not None:
            entry.claims.remove(claim)
            self._settle(entry)

    def _settle(self, entry: QueueEntry) -> None:
        """End the reservation of a built batch that nobody claims."""
        if entry.claims or entry.result is None:
            return
        self.reserved -= entry.nbytes
        if self._entries.get(entry.key) is not entry:
            return
        if entry.keep:
            self._kept[entry.key] = entry
            self.kept_bytes += entry.nbytes
            self._evict()
        else:
            del self._entries[entry.key]

    def _evict(self) -> None:
        room = self.capacity - self.reserved
        while self._kept and (self.kept_bytes > room or len(self._kept) > MAX_KEPT):
            self.drop_oldest()

"""Which daemon gets which request, and what happens when one refuses or goes away."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

import zmq

from feeder._client.daemon_socket import DaemonSocket, Watch
from feeder._core.errors import DaemonError, FeederError, MismatchError
from feeder._core.keys import KeyFile
from feeder._wire import messages as wire
from feeder._wire.address import StreamVersion
from feeder._wire.frames import Frame, decode_reply, encode, error_of

log = logging.getLogger("feeder")

_QUIET_SECONDS = 1.0  # an outage is logged once it has lasted this long
_GOODBYE_MS = 200
# A replica that answers pings but delivers nothing for this long is probably stuck on its disk.
_OVERDUE_SECONDS, _AVOID_SECONDS = 5.0, 60.0


@dataclass
class Response:
    value: Any
    seconds: dict[str, float]  # the request's journey, by cause


# Runs on the background thread, and gives an answer's value, which must keep no read-only frame.
Unpack = Callable[[Any, list[Frame]], Any]


@dataclass(eq=False)
class PendingRequest:
    id: int
    frames: list[Frame]
    stream_version: StreamVersion | None
    reply_type: type[wire.Message]
    unpack: Unpack
    batch: bytes = b""  # names the batch that a `want` is for, the same for every job
    patience: float = _OVERDUE_SECONDS
    outcome: SimpleQueue[Response | Exception] = field(default_factory=SimpleQueue)  # it gets one
    made_at: float = field(default_factory=time.monotonic)
    link: DaemonSocket | None = None
    sent_at: float = 0.0
    unpacking_before: float = 0.0
    refusals: dict[DaemonSocket, FeederError] = field(default_factory=dict)
    is_answered: bool = False


class Dispatcher:
    """Belongs to one thread, like its sockets. Others may only read what it knows."""

    def __init__(self, addresses: Sequence[str], keys: KeyFile | None) -> None:
        self._calls: dict[int, PendingRequest] = {}
        self._addresses = addresses
        self._keys = keys
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._links: dict[str, DaemonSocket] = {}
        self._unpacking_seconds = 0.0
        self._outage_is_logged = False
        self._links_may_differ = True

    @property
    def is_answered(self) -> bool:
        """Whether any daemon is there just now."""
        return any(link.is_ready for link in self._serving())

    @property
    def daemons(self) -> list[str]:
        """The addresses that serve batches, listed replicas included."""
        return [link.address for link in self._serving()]

    @property
    def is_starting(self) -> bool:
        return any(link.is_starting for link in list(self._links.values()))

    def describe(self) -> str:
        return "; ".join(link.describe() for link in list(self._links.values()))

    def add(self, call: PendingRequest) -> None:
        # The trainer has been told why it is barred, and may have mended that.
        if not self._calls and all(link.barred for link in self._serving()):
            for link in self._serving():
                link.try_again()
        self._calls[call.id] = call

    def cancel(self, id: int) -> None:
        if call := self._calls.pop(id, None):
            self._take_back(call)

    def receive(self, stirred: Container[object]) -> None:
        """Do what is due, given which watches have fired."""
        for link in list(self._links.values()):
            due = link.deadline(bool(self._calls))
            if link.has_news(stirred) or (due is not None and due <= time.monotonic()):
                self._tend(link)

    def send(self) -> tuple[list[Watch], float]:
        """Give each call a daemon. Returns what to watch, and a time to wake."""
        if self._links_may_differ:
            self._update_links()
        self._take_back_overdue()
        self._route()
        watches, soonest = [], self._log_outage()
        for link in self._links.values():
            watches += link.watches()
            if (due := link.deadline(bool(self._calls))) is not None:
                soonest = min(soonest, due)
        return watches, soonest

    def close(self) -> None:
        for link in self._links.values():
            link.close(_GOODBYE_MS)
        self._context.term()

    def _serving(self) -> list[DaemonSocket]:
        """All links but those that only list replicas."""
        return [link for link in list(self._links.values()) if link.replicas is None]

    def _tend(self, link: DaemonSocket) -> None:
        # One reply at a time, so that the trainer's next request never waits behind many copies.
        if frames := link.receive(time.monotonic()):
            self._take(link, frames)
        elif not link.check(time.monotonic(), bool(self._calls)):
            if link.is_ready and self._calls:
                log.warning("Lost the daemon at %s; asking again", link.describe())
            self._recall(link)
            link.reset()

    def _take(self, link: DaemonSocket, frames: list[Frame]) -> None:
        try:
            reply = decode_reply(frames[0])
        except DaemonError as error:
            reply = wire.ErrorReply(kind="daemon", message=str(error))
        if isinstance(reply, wire.HelloReply):
            link.welcome(reply)
            self._links_may_differ = True
        elif isinstance(reply, wire.ErrorReply) and not reply.id:
            link.barred = DaemonError(f"{link.address}: {reply.message}")
            link.is_ready = False
            self._recall(link)
        elif (call := self._calls.get(reply.id)) and call.link is link:
            self._unassign(call)
            if isinstance(reply, wire.ErrorReply):
                self._note_refusal(call, link, error_of(reply))
            elif isinstance(reply, call.reply_type):
                link.delivered_at = time.monotonic()
                self._complete(call, link, reply, frames[1:])
                return
            else:
                call.refusals[link] = DaemonError(f"{link.address} gave the wrong kind of reply.")
        if loan := _loan_of(reply):  # of a batch that is no longer wanted
            link.borrower.give_back(loan.number)

    def _note_refusal(self, call: PendingRequest, link: DaemonSocket, error: FeederError) -> None:
        if not isinstance(error, MismatchError):
            call.refusals[link] = error
        elif (
            link.mismatches.setdefault(call.stream_version, error) is error and len(self._links) > 1
        ):
            log.warning("Not using the daemon at %s: %s", link.address, error)

    def _complete(
        self, call: PendingRequest, link: DaemonSocket, reply: wire.Reply, frames: list[Frame]
    ) -> None:
        began, loan, failure = time.monotonic(), _loan_of(reply), None
        try:
            value = call.unpack(reply, link.borrower.frames(loan, frames) if loan else frames)
        except Exception as error:
            failure = error
        if loan and not link.borrower.give_back(loan.number):
            return  # the copy may be torn, so the call is made again
        if failure:
            self._answer(call, failure)
            return
        now = time.monotonic()
        self._unpacking_seconds += now - began
        seconds = dict(reply.seconds) if isinstance(reply, wire.BatchReply) else {}
        # A reply also waits for the copies of those before it.
        away = max(now - call.sent_at - sum(seconds.values()), now - began)
        seconds["copy"] = min(self._unpacking_seconds - call.unpacking_before, away)
        seconds["network"] = seconds.get("network", 0) + away - seconds["copy"]
        if call.sent_at - call.made_at > _QUIET_SECONDS:
            seconds["outage"] = call.sent_at - call.made_at
        self._answer(call, Response(value, seconds))

    def _answer(self, call: PendingRequest, outcome: Response | Exception) -> None:
        del self._calls[call.id]
        call.is_answered = True
        call.outcome.put(outcome)

    def _route(self) -> None:
        for call in [call for call in self._calls.values() if call.link is None]:
            links = self._serving()
            errors = [
                link.barred or link.mismatches.get(call.stream_version) or call.refusals.get(link)
                for link in links
            ]
            willing = [link for link, error in zip(links, errors, strict=True) if not error]
            if ready := [link for link in willing if link.is_ready]:
                self._send(call, _choose(call, ready))
            elif call.refusals or (links and not willing):
                # Daemons that are away are waited for only where those here are the wrong ones.
                error = next(error for error in (*call.refusals.values(), *errors) if error)
                self._answer(call, error)
                for link in links:
                    link.mismatches.pop(call.stream_version, None)

    def _send(self, call: PendingRequest, link: DaemonSocket) -> None:
        now = time.monotonic()
        if link.send(call.frames, now):
            link.requests.add(call.id)
            call.link, call.sent_at, call.unpacking_before = link, now, self._unpacking_seconds

    def _take_back_overdue(self) -> None:
        if len(self._links) < 2 or sum(link.is_ready for link in self._serving()) < 2:
            return
        now = time.monotonic()
        for call in self._calls.values():
            link = call.link
            if link and call.batch and now - max(call.sent_at, link.delivered_at) > call.patience:
                link.avoid_until = now + _AVOID_SECONDS
                call.patience *= 2  # in case they are all just slow
                self._take_back(call)

    def _take_back(self, call: PendingRequest) -> None:
        if call.link:
            call.link.send([encode(wire.CancelRequest(id=call.id))], time.monotonic())
            self._unassign(call)

    def _unassign(self, call: PendingRequest) -> None:
        if call.link:
            call.link.requests.discard(call.id)
            call.link = None

    def _recall(self, link: DaemonSocket) -> None:
        for id in list(link.requests):
            self._unassign(self._calls[id])

    def _update_links(self) -> None:
        """Keep a link to each address given, and to each replica that those list."""
        self._links_may_differ = False
        given = [self._links[address] for address in self._addresses if address in self._links]
        wanted = [*self._addresses, *(address for link in given for address in link.replicas or ())]
        for address in set(self._links).difference(wanted):
            self._recall(self._links[address])
            self._links.pop(address).close(0)
        for address in wanted:
            if address not in self._links:
                self._links[address] = DaemonSocket(self._context, address, self._keys)

    def _log_outage(self) -> float:
        """Returns when to look again."""
        since = min((call.made_at for call in self._calls.values() if not call.link), default=None)
        if since is None:
            if self._outage_is_logged and self.is_answered:
                log.warning("A daemon answers; going on")
            self._outage_is_logged = False
        elif not self._outage_is_logged:
            if time.monotonic() < since + _QUIET_SECONDS:
                return since + _QUIET_SECONDS
            log.warning("Waiting for a daemon: %s", self.describe())
            self._outage_is_logged = True
        return math.inf


def _loan_of(reply: wire.Reply) -> wire.Lease | None:
    return reply.loan if isinstance(reply, wire.BatchReply) else None


def _choose(call: PendingRequest, links: list[DaemonSocket]) -> DaemonSocket:
    return links[0] if len(links) == 1 else min(links, key=partial(_preference, call))


def _preference(call: PendingRequest, link: DaemonSocket) -> tuple[bool, int, bytes]:
    """The fewest open requests first. Jobs break a tie alike, and so share the batch's build."""
    tie = hashlib.blake2b(call.batch + link.address.encode(), digest_size=4).digest()
    return link.avoid_until > time.monotonic(), len(link.requests), tie

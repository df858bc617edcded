"""Chooses a daemon for each request, and tries another if that one fails or has other data."""

import contextlib
import hashlib
import logging
import math
import queue
import time
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import zmq

from feeder._client.content_check import ContentCheck, RunContent
from feeder._client.daemon_socket import DaemonSocket, PollItem
from feeder._client.descriptors import check_descriptors
from feeder._core.errors import DaemonError, FeederError, MismatchError
from feeder._core.keys import KeyFile
from feeder._wire import messages as wire
from feeder._wire.address import StreamVersion
from feeder._wire.content import UNREADABLE
from feeder._wire.frames import Frame, decode_reply, encode, error_from_reply

log = logging.getLogger("feeder")

_OUTAGE_SECONDS = 1.0  # a request that has had no daemon for this long counts as an outage
_GOODBYE_MS = 200
# A replica that answers pings but delivers nothing for this long is probably stuck on its disk.
_OVERDUE_SECONDS = 5.0
_AVOID_SECONDS = 60.0  # for how long other replicas are then preferred
# The receiving thread unpacks waiting replies for this long before it passes them on and sends
# new requests. Switching threads for each small batch would cost as much as unpacking it.
_UNPACK_TURN_SECONDS = 0.002

_REQUEST_NAMES = {
    wire.OpenRequest: "the stream's description",
    wire.RefreshRequest: "the scan of `refresh()`",
    wire.SpeakersRequest: "the speaker table",
    wire.EpochSizeRequest: "the epoch's plan",
    wire.FetchRequest: "the batch of `fetch()`",
    wire.InferRequest: "the batch of `infer()`",
}

# Turns a reply and its frames into the response's value, on the receiving thread. The value must
# not refer to a read-only frame, because that is shared memory which the daemon will reuse.
Unpack = Callable[[Any, list[Frame]], Any]


@dataclass(slots=True)
class Response:
    """The unpacked reply to a request, and how long each stage of the request took."""

    value: Any
    seconds: dict[str, float]  # by cause, such as "disk", "network" or "copy"


@dataclass(eq=False, slots=True)
class PendingRequest:
    """A submitted request whose response can be waited for, like a future."""

    id: int
    request: wire.Request
    frames: list[Frame]
    stream_version: StreamVersion | None
    reply_type: type[wire.Message]
    unpack: Unpack
    batch_key: bytes = b""  # names the batch of a `BatchRequest`, the same way in every job
    compared_version: StreamVersion | None = None  # set if the answer depends on the clips' bytes
    overdue_seconds: float = field(default_factory=lambda: _OVERDUE_SECONDS)
    # This queue receives exactly one value.
    result: queue.SimpleQueue[Response | Exception] = field(default_factory=queue.SimpleQueue)
    submitted_at: float = field(default_factory=time.monotonic)
    daemon: DaemonSocket | None = None  # the one that is working on it
    slow_daemons: set[DaemonSocket] = field(default_factory=set)  # overdue, but still at work
    sent_at: float = 0.0
    unpack_seconds_at_send: float = 0.0  # the dispatcher's running total when this was sent
    errors: dict[DaemonSocket, FeederError] = field(default_factory=dict)
    is_answered: bool = False


class Dispatcher:
    """Sends each request to one of the daemons, and to another if that one fails or is stuck.

    It belongs to the receiving thread, like its sockets. Other threads may only call the
    read-only methods at the top, which copy the list of daemons before they go through it.
    """

    def __init__(self, addresses: Sequence[str], keys: KeyFile | None, ids: Iterator[int]) -> None:
        self._ids = ids
        self._contents: dict[StreamVersion, RunContent] = {}
        self._pending: dict[int, PendingRequest] = {}
        self._results: list[tuple[PendingRequest, Response | Exception]] = []  # not yet delivered
        self._addresses = addresses
        self._keys = keys
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._daemons: dict[str, DaemonSocket] = {}
        self._unpack_seconds = 0.0  # a running total
        self._outage_is_logged = False
        self._must_update_daemons = True

    def serving_daemons(self) -> list[DaemonSocket]:
        """Return all daemons except the directories, which only list replicas."""
        return [daemon for daemon in list(self._daemons.values()) if daemon.replicas is None]

    @property
    def has_ready_daemon(self) -> bool:
        return any(daemon.is_ready for daemon in self.serving_daemons())

    @property
    def has_starting_daemon(self) -> bool:
        return any(daemon.is_starting for daemon in list(self._daemons.values()))

    def describe(self) -> str:
        return "; ".join(daemon.describe() for daemon in list(self._daemons.values()))

    def describe_wait(self, pending: PendingRequest) -> str:
        """Say what a request is for, who has it, and what is known about the delay."""
        asked = "; ".join(daemon.address for daemon in _daemons_of(pending))
        source = asked or f"a daemon. Tried {self.describe()}"
        return f"{_describe(pending.request)} from {source}.{known_causes(pending)}"

    def add(self, pending: PendingRequest) -> None:
        # The trainer has been told why all daemons rejected it, and may have fixed that since.
        if not self._pending and all(daemon.rejection for daemon in self.serving_daemons()):
            for daemon in self.serving_daemons():
                daemon.try_again()
        self._pending[pending.id] = pending

    def cancel(self, id: int) -> None:
        if pending := self._pending.pop(id, None):
            self._cancel_at_daemons(pending)

    def close(self) -> None:
        for daemon in self._daemons.values():
            with contextlib.suppress(zmq.ZMQError):
                daemon.close(_GOODBYE_MS)
        self._context.destroy(linger=0)  # also closes a socket that was left half made

    # Sending

    def send(self) -> tuple[list[PollItem], float]:
        """Send the requests that have no daemon yet. Return what to poll, and until when."""
        if self._must_update_daemons:
            self._update_daemons()
        self._fail_over()
        hold_until = self._assign_requests()
        poll_items, soonest = [], min(hold_until, self._ask_for_contents(), self._log_outage())
        for daemon in self._daemons.values():
            poll_items += daemon.poll_items()
            if (due := daemon.deadline(bool(self._pending))) is not None:
                soonest = min(soonest, due)
        return poll_items, soonest

    def _assign_requests(self) -> float:
        """Return the time at which to try again for the requests that are held back."""
        daemons, hold_until = self.serving_daemons(), math.inf
        for pending in [each for each in self._pending.values() if each.daemon is None]:
            errors = [self._error_of(daemon, pending) for daemon in daemons]
            usable = [daemon for daemon, error in zip(daemons, errors, strict=True) if not error]
            if conflict := self._find_conflict(pending):
                self._set_result(pending, conflict)
                self._deliver_results()
            elif ready := [each for each in usable if self._can_take(each, pending)]:
                if until := self._hold_for_comparison(pending, usable):
                    hold_until = min(hold_until, until)
                else:
                    self._send_to(_choose_daemon(pending, ready), pending)
            elif any(daemon.is_ready for daemon in usable):
                continue  # they have the request already, or are being compared
            elif pending.errors or (daemons and not usable):
                # An error about the request itself is final. The request waits for a daemon that
                # is down only if the others reject this client or have other data.
                error = next(error for error in (*pending.errors.values(), *errors) if error)
                self._set_result(pending, error)
                self._deliver_results()
                for daemon in daemons:
                    daemon.mismatches.pop(pending.stream_version, None)
        return hold_until

    def _error_of(self, daemon: DaemonSocket, pending: PendingRequest) -> FeederError | None:
        """Return the reason why a daemon cannot answer a request, if one is known."""
        error = daemon.rejection or daemon.mismatches.get(pending.stream_version)
        if (version := pending.compared_version) and not error:
            check = daemon.content_checks.get(version)
            error = _changed_data_error(daemon, check) if check and check.difference else None
        return error or pending.errors.get(daemon)

    def _can_take(self, daemon: DaemonSocket, pending: PendingRequest) -> bool:
        """Whether a daemon may be sent a request now. This starts its comparison, if one is due."""
        if not daemon.is_ready or daemon in pending.slow_daemons:
            return False
        if not (version := pending.compared_version):
            return True
        if not (check := daemon.content_checks.get(version)):
            run = self._contents.setdefault(version, RunContent())
            is_alone = not run.numbers and len(self.serving_daemons()) == 1
            check = daemon.content_checks[version] = ContentCheck(time.monotonic(), is_alone)
        return check.is_passed

    def _send_to(self, daemon: DaemonSocket, pending: PendingRequest) -> None:
        now = time.monotonic()
        if daemon.send(pending.frames, now):
            daemon.request_ids.add(pending.id)
            pending.daemon, pending.sent_at = daemon, now
            pending.unpack_seconds_at_send = self._unpack_seconds

    # Receiving

    def receive(self, readable: Container[object]) -> None:
        """Handle each daemon whose sockets are readable, or whose deadline has come."""
        try:
            for daemon in list(self._daemons.values()):
                if daemon.is_readable(readable) or daemon.is_due(bool(self._pending)):
                    self._receive_from(daemon)
        finally:
            self._deliver_results()

    def _receive_from(self, daemon: DaemonSocket) -> None:
        began = now = time.monotonic()
        has_received = False
        while now - began < _UNPACK_TURN_SECONDS and (frames := daemon.receive(now)):
            self._handle_reply(daemon, frames)
            has_received, now = True, time.monotonic()
        if not has_received and not daemon.keep_alive(now, bool(self._pending)):
            if daemon.is_ready and self._pending:
                log.warning("Lost the daemon at %s; sending its requests again", daemon.describe())
            self._unassign_all(daemon)
            daemon.reconnect()

    def _handle_reply(self, daemon: DaemonSocket, frames: list[Frame]) -> None:
        try:
            reply = decode_reply(frames[0])
        except DaemonError as error:
            reply = wire.ErrorReply(kind="daemon", message=str(error))
        if isinstance(reply, wire.HelloReply):
            daemon.handle_hello(reply)
            self._must_update_daemons = True
        elif isinstance(reply, wire.ErrorReply) and not reply.id:
            daemon.handle_refusal(reply.message)
            self._unassign_all(daemon)
        elif reply.id in daemon.request_ids:
            self._unassign(pending := self._pending[reply.id], daemon)
            if isinstance(reply, wire.ErrorReply):
                failure = error_from_reply(reply)
                if isinstance(failure, MismatchError):
                    self._record_mismatch(daemon, pending.stream_version, failure)
                else:
                    pending.errors[daemon] = failure
            elif isinstance(reply, pending.reply_type):
                daemon.delivered_at = time.monotonic()
                if isinstance(pending.request, wire.RefreshRequest):
                    self._forget_contents()
                self._complete(pending, daemon, reply, frames[1:])
                return
            else:
                message = f"{daemon.address} gave the wrong kind of reply."
                pending.errors[daemon] = DaemonError(message)
        else:
            self._handle_content(daemon, reply)
        if lease := _lease_of(reply):  # the batch is no longer wanted
            daemon.shared_memory.release(lease.number)

    def _complete(
        self, pending: PendingRequest, daemon: DaemonSocket, reply: wire.Reply, frames: list[Frame]
    ) -> None:
        """Unpack a reply, release its shared memory, and pass the result to the waiting thread."""
        began, lease, failure = time.monotonic(), _lease_of(reply), None
        try:
            value = pending.unpack(
                reply, daemon.shared_memory.frames(lease, frames) if lease else frames
            )
        except Exception as error:
            failure = error
        if lease and not daemon.shared_memory.release(lease.number):
            return  # the memory may have changed during the copy, so the request is sent again
        if failure:
            self._set_result(pending, failure)
            return
        now = time.monotonic()
        self._unpack_seconds += now - began
        seconds = dict(reply.seconds) if isinstance(reply, wire.BatchReply) else {}
        outside_daemon = max(now - pending.sent_at - sum(seconds.values()), now - began)
        # A reply also waits for the copies of the replies before it.
        seconds["copy"] = min(self._unpack_seconds - pending.unpack_seconds_at_send, outside_daemon)
        seconds["network"] = seconds.get("network", 0) + outside_daemon - seconds["copy"]
        if pending.sent_at - pending.submitted_at > _OUTAGE_SECONDS:
            seconds["outage"] = pending.sent_at - pending.submitted_at
        self._set_result(pending, Response(value, seconds))

    def _set_result(self, pending: PendingRequest, result: Response | Exception) -> None:
        del self._pending[pending.id]
        self._cancel_at_daemons(pending)
        self._results.append((pending, result))

    def _deliver_results(self) -> None:
        results, self._results = self._results, []
        for pending, result in results:
            pending.is_answered = True
            pending.result.put(result)

    # Comparing the daemons' data

    def _ask_for_contents(self) -> float:
        """Send the questions that are due. Return the time of the next one."""
        now, soonest = time.monotonic(), math.inf
        for daemon in self._daemons.values():
            for version, check in daemon.content_checks.items() if daemon.is_ready else ():
                if check.ask_at <= now:
                    request = wire.OpenRequest(version.stream, version, 0, id=next(self._ids))
                    if daemon.send([encode(request)], now):
                        check.request_id, check.ask_at = request.id, math.inf
                    else:
                        check.ask_at = now + _OUTAGE_SECONDS
                soonest = min(soonest, check.ask_at)
        return soonest

    def _handle_content(self, daemon: DaemonSocket, reply: wire.Reply) -> None:
        checks, now = daemon.content_checks, time.monotonic()
        version = next((v for v, check in checks.items() if check.request_id == reply.id), None)
        if version is None or not reply.id:
            return
        check, run = checks[version], self._contents[version]
        if isinstance(reply, wire.OpenReply):
            check.update(run, daemon.address, reply.content, now)
        elif isinstance(reply, wire.ErrorReply) and reply.kind == "mismatch":
            del checks[version]
            self._record_mismatch(daemon, version, error_from_reply(reply))
        else:  # if the cause lasts, a request for a batch will report it
            check.update(run, daemon.address, UNREADABLE, now)
        if check.difference:
            if daemon.address in run.agreeing:
                error = _changed_data_error(daemon, check)
                log.warning("Not using the daemon at %s: %s", daemon.address, error)
            for pending in map(self._pending.__getitem__, list(daemon.request_ids)):
                if pending.compared_version == version:
                    self._cancel_at_daemons(pending)

    def _find_conflict(self, pending: PendingRequest) -> MismatchError | None:
        """Return an error if a daemon has other data, and nothing says that it is the wrong one.

        One that had the run's data before is the wrong one, so the run can go on without it.
        """
        if version := pending.compared_version:
            for daemon in self._daemons.values():
                check = daemon.content_checks.get(version)
                if check and check.difference:
                    agreeing = self._contents[version].agreeing
                    if daemon.address not in agreeing:
                        return MismatchError(
                            f"The daemons at {agreeing[0]} and {daemon.address} have the same "
                            f"clip names and lengths in the stream `{version.stream}`, but "
                            f"different audio or arrays: {check.difference}. Give them the same "
                            "files, or give a new Loader only the addresses of the daemons that "
                            "have the right files."
                        )
        return None

    def _hold_for_comparison(self, pending: PendingRequest, usable: list[DaemonSocket]) -> float:
        """Return until when a run's first batches wait for more daemons to be compared, or 0."""
        if not (version := pending.compared_version) or len(usable) == 1:
            return 0
        start_by = self._contents[version].start_by
        is_early = time.monotonic() < start_by < math.inf
        if is_early and any(d.is_listening and not self._can_take(d, pending) for d in usable):
            return start_by
        self._contents[version].start_by = 0
        return 0

    def _forget_contents(self) -> None:
        """A refresh accepts the files as they are now, even if they have been rewritten."""
        self._contents.clear()
        for daemon in self._daemons.values():
            daemon.content_checks.clear()

    # Failover

    def _record_mismatch(
        self, daemon: DaemonSocket, version: StreamVersion | None, error: FeederError
    ) -> None:
        """A mismatch applies to all requests for that stream version."""
        is_new = daemon.mismatches.setdefault(version, error) is error
        if is_new and len(self._daemons) > 1:
            log.warning("Not using the daemon at %s: %s", daemon.address, error)

    def _fail_over(self) -> None:
        """Give the requests of a daemon that seems stuck to another one, if one can take them.

        A batch of an epoch is moved. Any other request also stays where it is, and the first answer
        counts: it may rightly take minutes, and must not start again and again. A refresh keeps its
        token, so daemons that share a cache give both copies the same version.
        """
        if len(self._daemons) < 2:
            return
        now = time.monotonic()
        for pending in self._pending.values():
            daemon = pending.daemon
            if not daemon:
                continue
            if now - max(pending.sent_at, daemon.delivered_at) <= pending.overdue_seconds:
                continue
            others = (each for each in self.serving_daemons() if each is not daemon)
            if not any(
                not self._error_of(d, pending) and self._can_take(d, pending) for d in others
            ):
                continue
            if daemon.avoid_until < now:
                log.warning(
                    "Asking another replica, after %.3g s of waiting for %s",
                    *(pending.overdue_seconds, self.describe_wait(pending)),
                )
            daemon.avoid_until = now + _AVOID_SECONDS
            pending.overdue_seconds *= 2  # in case all daemons are just slow
            if pending.batch_key:
                self._cancel_at_daemons(pending)
            else:
                pending.slow_daemons.add(daemon)
                pending.daemon = None

    def _cancel_at_daemons(self, pending: PendingRequest) -> None:
        for daemon in _daemons_of(pending):
            daemon.send([encode(wire.CancelRequest(id=pending.id))], time.monotonic())
            self._unassign(pending, daemon)

    def _unassign(self, pending: PendingRequest, daemon: DaemonSocket) -> None:
        """Detach a request from a daemon. If it stays pending, `send` will assign it again."""
        daemon.request_ids.discard(pending.id)
        pending.slow_daemons.discard(daemon)
        if pending.daemon is daemon:
            pending.daemon = None

    def _unassign_all(self, daemon: DaemonSocket) -> None:
        for id in list(daemon.request_ids):
            self._unassign(self._pending[id], daemon)

    def _update_daemons(self) -> None:
        """Keep a socket to each address that was given, and to each replica that those list."""
        self._must_update_daemons = False
        given = [self._daemons[address] for address in self._addresses if address in self._daemons]
        listed = [address for daemon in given for address in daemon.replicas or ()]
        wanted = [*self._addresses, *listed]
        for address in set(self._daemons).difference(wanted):
            self._unassign_all(self._daemons[address])
            self._daemons.pop(address).close(0)
        for address in wanted:
            if address not in self._daemons:
                self._daemons[address] = DaemonSocket(self._context, address, self._keys)

    def _log_outage(self) -> float:
        """Log the start and the end of an outage. Return the time at which to check again."""
        unassigned = (each.submitted_at for each in self._pending.values() if not _daemons_of(each))
        since = min(unassigned, default=None)
        if since is None:
            if self._outage_is_logged and self.has_ready_daemon:
                log.warning("A daemon answers again, so loading continues")
            self._outage_is_logged = False
        elif not self._outage_is_logged:
            if time.monotonic() < since + _OUTAGE_SECONDS:
                return since + _OUTAGE_SECONDS
            log.warning("Waiting for a daemon: %s", self.describe())
            if not self.has_ready_daemon and not self.has_starting_daemon:
                check_descriptors(1)  # without one, ZeroMQ never connects and does not say why
            self._outage_is_logged = True
        return math.inf


def version_of(request: wire.Request) -> StreamVersion | None:
    """Return the stream version that a daemon must have to answer a request."""
    if isinstance(request, wire.BatchRequest | wire.EpochSizeRequest):
        return request.epoch.stream_version
    if isinstance(
        request, wire.OpenRequest | wire.RefreshRequest | wire.FetchRequest | wire.InferRequest
    ):
        return request.stream_version
    return None


def _changed_data_error(daemon: DaemonSocket, check: ContentCheck) -> MismatchError:
    return MismatchError(
        f"The daemon at {daemon.address} now has different audio or arrays than earlier in this "
        f"run, with the same clip names and lengths: {check.difference}. Restore the original "
        "files, or create a new Loader to accept the new files."
    )


def _daemons_of(pending: PendingRequest) -> list[DaemonSocket]:
    """Return the daemons that are working on a request. Any thread may call this."""
    return list(filter(None, [*pending.slow_daemons, pending.daemon]))


def known_causes(pending: PendingRequest) -> str:
    """Return what the daemons have said about a request, with a space before each statement."""
    said = [(daemon, daemon.storage_error or daemon.waiting_for) for daemon in _daemons_of(pending)]
    causes = (*said, *list(pending.errors.items()))
    return "".join(f" {daemon.address} says: {cause}" for daemon, cause in causes if cause)


def _describe(request: wire.Request) -> str:
    if isinstance(request, wire.BatchRequest):
        return (
            f"the batch of epoch {request.epoch.number}, step {request.step}, rank {request.rank}"
        )
    return _REQUEST_NAMES.get(type(request), "an answer")


def _lease_of(reply: wire.Reply) -> wire.Lease | None:
    return reply.lease if isinstance(reply, wire.BatchReply) else None


def _choose_daemon(pending: PendingRequest, daemons: list[DaemonSocket]) -> DaemonSocket:
    if len(daemons) == 1:
        return daemons[0]
    return min(daemons, key=partial(_preference, pending, time.monotonic()))


def _preference(
    pending: PendingRequest, now: float, daemon: DaemonSocket
) -> tuple[float, int, bytes]:
    """Return a sort key that prefers a daemon that is not stuck and has the fewest open requests.

    All jobs break a tie in the same way, so a batch that several of them need is built once.
    """
    tie = hashlib.blake2b(pending.batch_key + daemon.address.encode(), digest_size=4).digest()
    return max(daemon.avoid_until, now), len(daemon.request_ids), tie

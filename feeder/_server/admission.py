"""Admits connections to the daemon's socket while enough file descriptors stay free."""

import errno
import logging
import math
import os
import socket
import threading
import time

import zmq
from zmq.utils.monitor import recv_monitor_message

from feeder._core.errors import DaemonError
from feeder._server.accept_gate import AcceptGate
from feeder._server.descriptors import has_room, open_file_limit

log = logging.getLogger("feeder")

_EVENTS = (
    zmq.EVENT_LISTENING
    | zmq.EVENT_ACCEPTED
    | zmq.EVENT_ACCEPT_FAILED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_MONITOR_STOPPED
)
# A connection that there is no room for is still accepted, so that it can be told why. Together
# such extra connections leave this share of the reserve free, and each is closed after this long.
_SHARE_LEFT_BY_EXTRA, _EXTRA_SECONDS = 0.6, 1.0
_SHARE_LEFT_BY_FIRST = 0.25
_RETRY_SECONDS, _WARNING_SECONDS = 0.1, 30


class Admission:
    """Decides, on a thread of its own, which of a socket's connections are served.

    Make it before the socket is bound, and call `start` afterwards. A connection is known by its
    descriptor.
    """

    def __init__(self, router: zmq.Socket[bytes]) -> None:
        self._router = router
        router.monitor("inproc://connections", _EVENTS)
        self._monitor = router.context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # a full queue would block ZeroMQ's thread
        self._monitor.connect("inproc://connections")
        self._admitted: set[int] = set()
        self._extra: dict[int, float] = {}  # with the time at which to close each
        # While ZeroMQ is accepting through the gate: whether that connection will be served.
        self._will_admit: bool | None = None
        self._warned_at = self._paused_until = -math.inf
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="feeder-admission", daemon=True)

    def start(self) -> None:
        self._listener = int(recv_monitor_message(self._monitor)["value"])
        self._gate = AcceptGate.install(self._listener)
        self._thread.start()

    def refusal(self, frame: zmq.Frame) -> DaemonError | None:
        """Returns the error for a frame of an extra connection. Any thread may call this."""
        if self._will_admit is False:  # a frame may arrive before its connection is recorded
            is_extra = frame.get(zmq.SRCFD) not in self._admitted
        else:
            is_extra = bool(self._extra) and frame.get(zmq.SRCFD) in self._extra
        return self._error() if is_extra else None

    def close(self) -> None:
        self._router.monitor(None, 0)
        if self._thread.is_alive():
            self._thread.join()
        self._monitor.close(linger=0)

    def _error(self) -> DaemonError:
        return DaemonError(
            f"The daemon cannot accept another client: it may open only {open_file_limit():,} "
            f"files, and has {len(self._admitted):,} clients. Start it with a higher `ulimit -n` "
            "(LimitNOFILE under systemd), add a replica, or try again when a client has left."
        )

    def _run(self) -> None:
        while not self._is_stopped:
            try:
                self._wait_and_handle()
            except Exception:  # without this thread, nobody could ever connect again
                log.exception("Cannot accept a connection now")
                time.sleep(_EXTRA_SECONDS)

    def _wait_and_handle(self) -> None:
        now, due = time.monotonic(), min(self._extra.values(), default=math.inf)
        watched: list[zmq.Socket[bytes] | int] = [self._monitor]
        if now < self._paused_until:
            due = min(due, self._paused_until)
        elif self._gate and self._will_admit is None:
            watched.append(self._listener)
        timeout_ms = -1 if due == math.inf else math.ceil(max(due - now, 0) * 1000)
        readable = dict(zmq.zmq_poll([(each, zmq.POLLIN) for each in watched], timeout_ms))
        self._read_events()
        self._close_overdue()
        if self._gate and self._listener in readable:
            self._accept_one(self._gate)

    def _accept_one(self, gate: AcceptGate) -> None:
        admits = self._check_room()
        if admits or has_room(_SHARE_LEFT_BY_EXTRA):
            self._will_admit = admits
            gate.accept_one()
        else:  # it could not even be refused, so it waits in the backlog
            self._paused_until = time.monotonic() + _RETRY_SECONDS

    def _check_room(self) -> bool:
        # The reserve is of no use to a daemon that serves nobody.
        if has_room(1 if self._admitted else _SHARE_LEFT_BY_FIRST):
            return True
        if time.monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("%s", self._error())
        return False

    def _read_events(self) -> None:
        while self._monitor.poll(0):
            message = recv_monitor_message(self._monitor)
            event, connection = message["event"], int(message["value"])
            if event in (zmq.EVENT_ACCEPTED, zmq.EVENT_DISCONNECTED):
                self._admitted.discard(connection)
                self._extra.pop(connection, None)
            if event == zmq.EVENT_ACCEPTED:
                if self._check_room() if self._will_admit is None else self._will_admit:
                    self._admitted.add(connection)
                else:
                    self._extra[connection] = time.monotonic() + _EXTRA_SECONDS
            if event in (zmq.EVENT_ACCEPTED, zmq.EVENT_ACCEPT_FAILED):
                self._will_admit = None
            self._is_stopped |= event == zmq.EVENT_MONITOR_STOPPED

    def _close_overdue(self) -> None:
        """ZeroMQ cannot close one connection, but does so when it finds the socket shut down."""
        for connection, deadline in list(self._extra.items()):
            if deadline > time.monotonic():
                continue
            self._extra[connection] = retry_at = time.monotonic() + _RETRY_SECONDS
            # The number may have been reused since. The copy shows for what, and ZeroMQ reports
            # a disconnection before it closes the descriptor.
            try:
                with _copy_of(connection) as copy, _copy_of(self._listener) as listener:
                    self._read_events()
                    if _port_or_path(copy) != _port_or_path(listener):
                        self._extra.pop(connection, None)
                    elif self._extra.get(connection) == retry_at:
                        copy.shutdown(socket.SHUT_RDWR)
            except OSError as error:
                if error.errno in (errno.EBADF, errno.ENOTSOCK):
                    self._extra.pop(connection, None)


def _copy_of(descriptor: int) -> socket.socket:
    copy = os.dup(descriptor)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def _port_or_path(bound: socket.socket) -> object:
    name = bound.getsockname()
    return name[1] if isinstance(name, tuple) else name

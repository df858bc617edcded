"""The ZeroMQ socket to one daemon: connecting, pinging, and explaining a failed handshake."""

import errno
import time
import uuid
from collections.abc import Container

import zmq
from zmq.utils.monitor import recv_monitor_message

from feeder._client.content_check import ContentCheck
from feeder._client.handshake import hangs_up_on_keys, probe_mechanism, use_keys
from feeder._client.shared_memory import SharedMemoryClient
from feeder._core.endpoints import Endpoint
from feeder._core.errors import DaemonError, FeederError
from feeder._core.keys import KeyFile
from feeder._wire.address import StreamVersion
from feeder._wire.frames import Frame, encode
from feeder._wire.limits import MAX_OPEN_REQUESTS
from feeder._wire.messages import GoodbyeRequest, HelloReply, HelloRequest
from feeder._wire.shared_memory import SUPPORTS_SHARED_MEMORY

_PING_SECONDS = 1.0  # a daemon that owes a reply is pinged after this much silence
_MIN_PING_TIMEOUT_SECONDS = 3.0
_MAX_HANG_UPS = 3  # in a row, because a single one may be the network's
_KEY_NOT_LISTED = 400  # The other status codes of a key check mean that it could not be made.
_TIMED_OUT = (errno.EAGAIN, errno.ETIMEDOUT)
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.05, 1.0
_REJECTED_SECONDS = 30.0  # after which a daemon that has rejected the client is tried again
_STARTING = "it listens, and may still be indexing"
_MONITORED_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
# These are plain integers, because arithmetic on pyzmq's flags costs more than sending a frame.
READABLE = int(zmq.POLLIN)
_DONTWAIT, _DONTWAIT_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)

# A socket or a file descriptor, and the events to wait for.
PollItem = tuple[zmq.Socket[bytes] | int, int]


class DaemonSocket:
    """A client's socket to one daemon, which keeps track of whether that daemon is alive.

    It sends a hello when the socket connects, and is ready for requests once the daemon replies.
    Later hellos serve as pings.
    """

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], address: str, keys: KeyFile | None):
        self.address = address
        self.request_ids: set[int] = set()  # the requests that this daemon is working on
        self.replicas: list[str] | None = None  # set if this is a directory, which serves nothing
        self.storage_error: str | None = None  # from its last answer to a ping
        self.waiting_for: str | None = None  # from that answer too
        self.rejection: FeederError | None = None  # why this daemon will not serve this client
        self.delivered_at = 0.0  # when it last answered a request
        self.avoid_until = 0.0  # other daemons are preferred until then
        self._context = context
        self._keys = keys
        self._ping_timeout = _MIN_PING_TIMEOUT_SECONDS
        self._hang_ups = 0
        self._retry_seconds = _MIN_RETRY_SECONDS
        self._was_ready = False
        self._status = "nothing answers"
        self._pinged_at: float | None = None
        self.socket: zmq.Socket[bytes]
        self.shared_memory: SharedMemoryClient
        self._connect()

    @property
    def is_starting(self) -> bool:
        """Whether something listens at the address, and so may serve soon."""
        return self._hello_sent or self._status == _STARTING

    def describe(self) -> str:
        status = self._status
        checks = list(self.content_checks.values())  # another thread may be adding one
        if self.is_ready and not all(check.is_passed or check.difference for check in checks):
            status = "it is reading some clips to compare its data with the other replicas"
        return f"{self.address} ({self.rejection or status})"

    def poll_items(self) -> list[PollItem]:
        poll_items: list[PollItem] = [(self.socket, READABLE), (self.monitor, READABLE)]
        if (descriptor := self.shared_memory.poll_descriptor) is not None:
            poll_items.append((descriptor, READABLE))
        return poll_items

    def is_readable(self, readable: Container[object]) -> bool:
        """Whether a poll's result contains any of this daemon's poll items."""
        return (
            self.socket in readable
            or self.monitor in readable
            or self.shared_memory.poll_descriptor in readable
        )

    def send(self, frames: list[Frame], now: float) -> bool:
        """Send a message without waiting. Return False if the socket's queue is full."""
        if not self._owes_reply and self._pinged_at is None:
            self._heard_at = now  # silence counts only while the daemon owes a reply
        try:
            for number, frame in enumerate(frames, 1):
                flags = _DONTWAIT_MORE if number < len(frames) else _DONTWAIT
                self.socket.send(frame, flags, copy=number == 1)
        except zmq.Again:
            return False
        return True

    def receive(self, now: float) -> list[Frame] | None:
        """Return the frames of the next message, or None if there is none yet."""
        self.shared_memory.try_to_map()
        if self.shared_memory.is_broken:
            return None
        try:
            frames = [self.socket.recv(_DONTWAIT, copy=False)]
        except zmq.Again:
            return None
        while frames[-1].more:
            frames.append(self.socket.recv(copy=False))
        # On a slow network, a ping waits behind a batch. The timeout grows with the gaps between
        # messages, so that a slow daemon is not mistaken for a dead one.
        self._ping_timeout = max(
            _MIN_PING_TIMEOUT_SECONDS, 3 * (now - self._heard_at), 0.95 * self._ping_timeout
        )
        self._heard_at, self._pinged_at = now, None
        return [frame.buffer for frame in frames]

    def handle_hello(self, reply: HelloReply) -> None:
        if self._reconnect_at is not None:
            return
        if reply.offer:
            self.shared_memory.accept(reply.offer)
        replicas = reply.replicas
        self.replicas, self.rejection = replicas, None
        self.is_ready = self._was_ready = True
        self._status = "it answers" if replicas is None else f"{len(replicas)} replicas are up"
        self.storage_error, self.waiting_for = reply.storage_error, reply.waiting_for
        self._hang_ups, self._retry_seconds = 0, _MIN_RETRY_SECONDS

    def handle_refusal(self, message: str) -> None:
        """Take in an error about the whole connection, such as that the daemon has no room."""
        # A running job that is refused when it connects again waits, as it would for a restart.
        if self._was_ready and not self.is_ready:
            self._reconnect_later(message)
        else:
            self._reject(DaemonError(f"{self.address}: {message}"))

    def deadline(self, client_is_waiting: bool) -> float | None:
        """Return when `keep_alive` must next be called, or None if there is no need.

        While the client waits for any daemon, a directory is pinged too, for its list of replicas.
        """
        if self.shared_memory.is_broken:
            return 0.0
        if self._reconnect_at is not None:
            return self._reconnect_at if client_is_waiting else None
        if self._pinged_at is not None:
            return self._pinged_at + self._ping_timeout
        needs_pings = self._owes_reply or (
            client_is_waiting and self.is_ready and self.replicas is not None
        )
        return self._heard_at + _PING_SECONDS if needs_pings else None

    def is_due(self, client_is_waiting: bool) -> bool:
        deadline = self.deadline(client_is_waiting)
        return deadline is not None and deadline <= time.monotonic()

    def keep_alive(self, now: float, client_is_waiting: bool) -> bool:
        """Send a hello if one is due. Return False if the daemon is lost; then call `reconnect`."""
        if self._has_disconnected() or self.shared_memory.is_broken:
            self._status = "the connection was lost"
            return False
        deadline = self.deadline(client_is_waiting)
        is_due = deadline is not None and now >= deadline
        if self._reconnect_at is not None:
            return not is_due
        if is_due and self._pinged_at is not None:
            self._status = "it has stopped answering" if self.is_ready else _STARTING
            self._ping_timeout *= 2 if self.is_ready else 1
            return False
        if is_due or (self._is_connected and not self._hello_sent):
            hello = HelloRequest(
                wants_shared_memory=SUPPORTS_SHARED_MEMORY and not self._hello_sent
            )
            self._hello_sent |= self.send([encode(hello)], now)
            self._pinged_at = now if self._hello_sent else None
        return True

    def try_again(self) -> None:
        """Forget that the daemon rejected this client, and connect again."""
        self.rejection, self._hang_ups, self._was_ready = None, 0, False
        self._retry_seconds = _MIN_RETRY_SECONDS
        self.reconnect()

    def reconnect(self) -> None:
        """Start again on a new socket, which no late reply can reach."""
        self.close(linger_ms=0)
        self._connect()

    def close(self, linger_ms: int) -> None:
        if self.socket.closed:
            return
        if linger_ms and self.is_ready:
            self.send([encode(GoodbyeRequest())], 0)
        self.shared_memory.close()
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close(linger=linger_ms)

    @property
    def _owes_reply(self) -> bool:
        return bool(self.request_ids) or any(c.request_id for c in self.content_checks.values())

    def _connect(self) -> None:
        self.is_ready = self._hello_sent = self._is_connected = False
        self.is_listening = False  # the system knows this before a busy daemon has greeted
        self._reconnect_at: float | None = None  # set once this socket has been given up
        # Another daemon may listen at the address now, so its data is compared again.
        self.content_checks: dict[StreamVersion, ContentCheck] = {}
        # The stream versions that this daemon cannot serve, each with the reason.
        self.mismatches: dict[StreamVersion | None, FeederError] = {}
        self.shared_memory = SharedMemoryClient()
        self._heard_at = 0.0
        self._pinged_at = None
        # Never set `immediate`. With it, ZeroMQ aborts the process if the connection drops while
        # a reply is half read.
        self.socket = socket = self._context.socket(zmq.DEALER)
        socket.linger = 0
        socket.rcvhwm = socket.sndhwm = 4 * MAX_OPEN_REQUESTS
        socket.ipv6 = Endpoint.parse(self.address).is_ipv6
        socket.tcp_keepalive = 1
        socket.handshake_ivl = 10_000
        if self._keys:
            use_keys(socket, self._keys)
        # The default monitor address contains a file descriptor's number, and those numbers are
        # reused faster than ZeroMQ frees the address.
        monitor_address = f"inproc://monitor-{uuid.uuid4()}"
        self.monitor = socket.get_monitor_socket(_MONITORED_EVENTS, monitor_address)
        try:
            socket.connect(self.address)
        except zmq.ZMQError as error:
            self.rejection = DaemonError(
                f"Cannot connect to {self.address}: {error}. Correct the address."
            )

    def _reject(self, error: FeederError) -> None:
        self.rejection, self.is_ready = error, False
        self._reconnect_at = time.monotonic() + _REJECTED_SECONDS

    def _reconnect_later(self, status: str) -> None:
        """ZeroMQ does not connect again by itself after a daemon has sent it an error."""
        self._status, self.is_ready = status, False
        self._reconnect_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)

    def _has_disconnected(self) -> bool:
        """Read the monitor's events, and record a rejection if a handshake has failed for good."""
        has_disconnected, failure = False, None
        while int(self.monitor.get(zmq.EVENTS)) & READABLE:
            message = recv_monitor_message(self.monitor)
            self._is_connected = (event := message["event"]) == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self.is_listening = self._is_connected or event == zmq.EVENT_CONNECTED
            if event == zmq.EVENT_DISCONNECTED:
                has_disconnected = True
            elif event != zmq.EVENT_CONNECTED:
                failure = None if self._is_connected else (event, int(message["value"]))
        if self._reconnect_at is not None:
            return False
        if failure and not self._hello_sent:
            if reason := self._explain_failed_handshake(*failure):
                self._reject(DaemonError(f"The daemon at {self.address} {reason}"))
            elif failure[0] == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                self._reconnect_later("it cannot check keys now; see its log")
            elif self._was_ready:
                self._reconnect_later("the connection was lost")
            else:
                self._reconnect_later("something listens, but the handshake does not finish")
        return self._hello_sent and has_disconnected

    def _explain_failed_handshake(self, event: int, value: int) -> str | None:
        """Return the reason and the remedy, or None if the failure may be temporary."""
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            if value != _KEY_NOT_LISTED:
                return None
            return (
                "does not list this client's key. Copy the client's NAME.public file into the "
                "daemon's key folder."
            )
        is_cut = event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        if is_cut and value in _TIMED_OUT and self._was_ready:
            return None  # it is frozen, and a probe would delay the other daemons
        mechanism = probe_mechanism(self.address)
        if mechanism == "CURVE" and not self._keys:
            return (
                "admits only clients with keys. Pass `keys`, the path of a NAME.secret file from "
                "`feeder keygen`."
            )
        if mechanism == "NULL" and self._keys:
            return (
                "uses no keys. Remove `keys`, or set `keys` under [server] in the daemon's config."
            )
        if mechanism and self._keys and hangs_up_on_keys(self._context, self.address, self._keys):
            self._hang_ups += 1
        else:
            self._hang_ups = 0
        if self._hang_ups >= _MAX_HANG_UPS:
            return (
                "closes the connection, because the key is from another daemon's key folder. Use a "
                "NAME.secret file from this daemon's key folder."
            )
        return None

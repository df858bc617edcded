"""The ZeroMQ socket to one daemon: connecting, pinging, and explaining a failed handshake."""

import socket
import time
import uuid
from collections.abc import Container

import zmq
from zmq.utils.monitor import recv_monitor_message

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
_MAX_FAILED_HANDSHAKES = 3
_STARTING = "it listens, and may still be indexing"
_MONITORED_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
# These are plain integers, because arithmetic on pyzmq's flags costs more than sending a frame.
READABLE = int(zmq.POLLIN)
_DONTWAIT, _DONTWAIT_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)

# A ZMTP 3 greeting starts with a signature and a major version. A peer that receives those sends
# its own whole greeting, which names its security mechanism.
_ZMTP_GREETING_START = b"\xff" + bytes(8) + b"\x7f\x03"
_ZMTP_MECHANISM = slice(12, 32)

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
        self.rejection: FeederError | None = None  # why this daemon will not serve this client
        self.delivered_at = 0.0  # when it last answered a request
        self.avoid_until = 0.0  # other daemons are preferred until then
        self._context = context
        self._keys = keys
        self._ping_timeout = _MIN_PING_TIMEOUT_SECONDS
        self._failed_handshakes = 0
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
        return f"{self.address} ({self.rejection or self._status})"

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
        if not self.request_ids and self._pinged_at is None:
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
        if reply.offer:
            self.shared_memory.accept(reply.offer)
        replicas = reply.replicas
        self.replicas, self.rejection = replicas, None
        self.is_ready = self._was_ready = True
        self._status = "it answers" if replicas is None else f"{len(replicas)} replicas are up"
        self.storage_error = reply.storage_error

    def deadline(self, client_is_waiting: bool) -> float | None:
        """Return when `keep_alive` must next be called, or None if there is no need.

        While the client waits for any daemon, a directory is pinged too, for its list of replicas.
        """
        if self.shared_memory.is_broken:
            return 0.0
        if self._pinged_at is not None:
            return self._pinged_at + self._ping_timeout
        needs_pings = self.request_ids or (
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
        if is_due and self._pinged_at is not None:
            self._status = "it has gone silent" if self.is_ready else _STARTING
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
        self.rejection, self._failed_handshakes, self._was_ready = None, 0, False
        self.reconnect()

    def reconnect(self) -> None:
        """Start again on a new socket, which no late reply can reach."""
        self.close(linger_ms=0)
        self._connect()

    def close(self, linger_ms: int) -> None:
        if linger_ms and self.is_ready:
            self.send([encode(GoodbyeRequest())], 0)
        self.shared_memory.close()
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close(linger=linger_ms)

    def _connect(self) -> None:
        self.is_ready = self._hello_sent = self._is_connected = False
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
        if keys := self._keys:
            socket.curve_publickey = keys.public.encode()
            socket.curve_secretkey = str(keys.secret).encode()
            socket.curve_serverkey = str(keys.daemon).encode()
        # The default monitor address contains a file descriptor's number, and those numbers are
        # reused faster than ZeroMQ frees the address.
        monitor_address = f"inproc://monitor-{uuid.uuid4()}"
        self.monitor = socket.get_monitor_socket(_MONITORED_EVENTS, monitor_address)
        try:
            socket.connect(self.address)
        except zmq.ZMQError as error:
            self.rejection = DaemonError(f"Cannot connect to {self.address}: {error}. Correct it.")

    def _has_disconnected(self) -> bool:
        """Read the monitor's events, and record a rejection if a handshake has failed for good."""
        events: set[int] = set()
        while int(self.monitor.get(zmq.EVENTS)) & READABLE:
            events.add(event := recv_monitor_message(self.monitor)["event"])
            self._is_connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        failures = events - {zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_DISCONNECTED}
        if failures and (reason := self._explain_failed_handshake(failures)):
            self.rejection = DaemonError(f"The daemon at {self.address} {reason}")
        return self._hello_sent and zmq.EVENT_DISCONNECTED in events

    def _explain_failed_handshake(self, failures: set[int]) -> str | None:
        """Return the reason and the remedy, or None if the failure may be temporary."""
        if zmq.EVENT_HANDSHAKE_FAILED_AUTH in failures:
            return "does not list this client's key. Put its NAME.public in the daemon's folder."
        if self._was_ready and zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL not in failures:
            return None  # it is frozen or restarting, and a probe would delay the other daemons
        mechanism = _probe_security_mechanism(self.address)
        if mechanism == "CURVE" and not self._keys:
            return "admits only clients with keys. Pass `keys`: a file from `feeder keygen`."
        if mechanism == "NULL" and self._keys:
            return "uses no keys. Remove `keys`, or give the daemon some."
        # A daemon disconnects a client whose keys were made for another daemon. One that is
        # restarting may disconnect it too, so a single failure proves nothing.
        self._failed_handshakes = self._failed_handshakes + 1 if mechanism == "CURVE" else 0
        if self._failed_handshakes >= _MAX_FAILED_HANDSHAKES:
            return "hangs up on keys from another daemon's key folder. Take a file from its own."
        self._status = "something listens, but no daemon greets"
        return None


def _probe_security_mechanism(address: str) -> str | None:
    """Ask a daemon how it is secured, because ZeroMQ often cannot say why a handshake failed.

    Return "NULL" or "CURVE", or None if no ZeroMQ peer answers, as behind an idle tunnel.
    """
    try:
        with _open_plain_socket(Endpoint.parse(address)) as peer, peer.makefile("rb") as incoming:
            peer.sendall(_ZMTP_GREETING_START)
            name = incoming.read(_ZMTP_MECHANISM.stop)[_ZMTP_MECHANISM].rstrip(b"\0")
    except OSError:
        return None
    return name.decode() if name in (b"NULL", b"CURVE") else None


def _open_plain_socket(endpoint: Endpoint) -> socket.socket:
    if not endpoint.path:
        return socket.create_connection((endpoint.host.strip("[]"), endpoint.port), timeout=1)
    peer = socket.socket(socket.AF_UNIX)
    peer.settimeout(1)
    peer.connect_ex(endpoint.path)
    return peer

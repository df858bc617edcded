"""One socket to one daemon, and what is known about that daemon."""

import socket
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
from feeder._wire.shared_memory import IS_POSSIBLE

PING_SECONDS = 1.0
PATIENCE_SECONDS = 3.0

_FAILED_HANDSHAKES = 3
_STARTING = "it listens, and may still be indexing"
_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
# As plain numbers: arithmetic on pyzmq's flags costs more than sending a frame does.
READABLE = int(zmq.POLLIN)
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)

# A socket or a descriptor, and the events to wait for.
Watch = tuple[zmq.Socket[bytes] | int, int]


class DaemonSocket:
    """A link greets its daemon when the socket connects, and is ready once welcomed."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], address: str, keys: KeyFile | None):
        self.address = address
        self.requests: set[int] = set()
        self.replicas: list[str] | None = None
        self.barred: FeederError | None = None  # why this daemon will serve nothing
        self.delivered_at = 0.0  # when a request was last answered
        self.avoid_until = 0.0
        self._context = context
        self._keys = keys
        self._patience = PATIENCE_SECONDS
        self._failed_handshakes = 0
        self._was_welcomed = False
        self._state = "nothing answers"
        self._pinged_at: float | None = None
        self.socket: zmq.Socket[bytes]
        self.borrower: SharedMemoryClient
        self._open()

    @property
    def is_starting(self) -> bool:
        """Whether something is there that may serve before long."""
        return self._greeted or self._state == _STARTING

    def describe(self) -> str:
        return f"{self.address} ({self.barred or self._state})"

    def watches(self) -> list[Watch]:
        watches: list[Watch] = [(self.socket, READABLE), (self.monitor, READABLE)]
        if (descriptor := self.borrower.awaited) is not None:
            watches.append((descriptor, READABLE))
        return watches

    def has_news(self, stirred: Container[object]) -> bool:
        return self.socket in stirred or self.monitor in stirred or self.borrower.awaited in stirred

    def send(self, frames: list[Frame], now: float) -> bool:
        if not self.requests and self._pinged_at is None:
            self._heard_at = now  # silence counts only while an answer is due
        try:
            for number, frame in enumerate(frames, 1):
                self.socket.send(frame, _MORE if number < len(frames) else _LAST, copy=number == 1)
        except zmq.Again:
            return False
        return True

    def receive(self, now: float) -> list[Frame] | None:
        self.borrower.advance()
        if self.borrower.is_broken:
            return None
        try:
            frames = [self.socket.recv(_LAST, copy=False)]
        except zmq.Again:
            return None
        while frames[-1].more:
            frames.append(self.socket.recv(copy=False))
        # A ping waits behind a batch on a slow link, which must not be taken for a dead one.
        self._patience = max(PATIENCE_SECONDS, 3 * (now - self._heard_at), 0.95 * self._patience)
        self._heard_at, self._pinged_at = now, None
        return [frame.buffer for frame in frames]

    def welcome(self, welcome: HelloReply) -> None:
        if welcome.offer:
            self.borrower.accept(welcome.offer)
        replicas = welcome.replicas
        self.replicas, self.barred = replicas, None
        self.is_ready = self._was_welcomed = True
        self._state = "it answers" if replicas is None else f"{len(replicas)} replicas are up"

    def deadline(self, is_needed: bool) -> float | None:
        """When `check` has something to do. `is_needed` says whether any request is open."""
        if self.borrower.is_broken:
            return 0.0
        if self._pinged_at is not None:
            return self._pinged_at + self._patience
        is_due = self.requests or (is_needed and self.is_ready and self.replicas is not None)
        return self._heard_at + PING_SECONDS if is_due else None

    def check(self, now: float, is_needed: bool) -> bool:
        """Greet or ping as is due. False where the connection is lost, and needs a `reset`."""
        if self._has_dropped() or self.borrower.is_broken:
            self._state = "the connection was lost"
            return False
        deadline = self.deadline(is_needed)
        is_due = deadline is not None and now >= deadline
        if is_due and self._pinged_at is not None:
            self._state = "it has gone silent" if self.is_ready else _STARTING
            self._patience *= 2 if self.is_ready else 1
            return False
        if is_due or (self._is_connected and not self._greeted):
            sent = self.send([encode(HelloRequest(borrow=IS_POSSIBLE and not self._greeted))], now)
            self._greeted |= sent
            self._pinged_at = now if self._greeted else None
        return True

    def try_again(self) -> None:
        self.barred, self._failed_handshakes, self._was_welcomed = None, 0, False
        self.reset()

    def reset(self) -> None:
        """Start again on a new socket, which no late reply can reach."""
        self.close(linger_ms=0)
        self._open()

    def close(self, linger_ms: int) -> None:
        if linger_ms and self.is_ready:
            self.send([encode(GoodbyeRequest())], 0)
        self.borrower.close()
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close(linger=linger_ms)

    def _open(self) -> None:
        self.is_ready = self._greeted = self._is_connected = False
        self.mismatches: dict[StreamVersion | None, FeederError] = {}
        self.borrower = SharedMemoryClient()
        self._heard_at = 0.0
        self._pinged_at = None
        # Never `immediate`: ZeroMQ then aborts the process if a half-read reply's connection drops.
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
        # Descriptors are reused faster than ZeroMQ frees the default address, which holds one.
        self.monitor = socket.get_monitor_socket(_EVENTS, f"inproc://monitor-{uuid.uuid4()}")
        try:
            socket.connect(self.address)
        except zmq.ZMQError as error:
            self.barred = DaemonError(f"Cannot connect to {self.address}: {error}. Correct it.")

    def _has_dropped(self) -> bool:
        events: set[int] = set()
        while int(self.monitor.get(zmq.EVENTS)) & READABLE:
            events.add(event := recv_monitor_message(self.monitor)["event"])
            self._is_connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        failures = events - {zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_DISCONNECTED}
        if failures and (reason := self._explain(failures)):
            self.barred = DaemonError(f"The daemon at {self.address} {reason}")
        return self._greeted and zmq.EVENT_DISCONNECTED in events

    def _explain(self, failures: set[int]) -> str | None:
        if zmq.EVENT_HANDSHAKE_FAILED_AUTH in failures:
            return "does not list this client's key. Put its NAME.public in the daemon's folder."
        if self._was_welcomed and zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL not in failures:
            return None  # it is frozen or restarting, and asking it would only hold up the others
        mechanism = security_mechanism(self.address)
        if mechanism == "CURVE" and not self._keys:
            return "admits only clients with keys. Pass `keys`: a file from `feeder keygen`."
        if mechanism == "NULL" and self._keys:
            return "uses no keys. Remove `keys`, or give the daemon some."
        # A daemon hangs up on keys that were made for another; one that is restarting may too.
        self._failed_handshakes = self._failed_handshakes + 1 if mechanism == "CURVE" else 0
        if self._failed_handshakes >= _FAILED_HANDSHAKES:
            return "hangs up on keys from another daemon's key folder. Take a file from its own."
        self._state = "something listens, but no daemon greets"
        return None


# MERGED: Asks a daemon how it is secured, since ZeroMQ often cannot say why a handshake failed.


# ZMTP 3: a signature and a major version. The peer's own greeting then names its mechanism.
_OPENING = b"\xff" + bytes(8) + b"\x7f\x03"
_MECHANISM = slice(12, 32)


def security_mechanism(address: str) -> str | None:
    """Either "NULL" or "CURVE"; None where no ZeroMQ peer greets, as behind an idle tunnel."""
    try:
        with _connect(Endpoint.parse(address)) as peer, peer.makefile("rb") as incoming:
            peer.sendall(_OPENING)
            name = incoming.read(_MECHANISM.stop)[_MECHANISM].rstrip(b"\0")
    except OSError:
        return None
    return name.decode() if name in (b"NULL", b"CURVE") else None


def _connect(endpoint: Endpoint) -> socket.socket:
    if not endpoint.path:
        return socket.create_connection((endpoint.host.strip("[]"), endpoint.port), timeout=1)
    peer = socket.socket(socket.AF_UNIX)
    peer.settimeout(1)
    peer.connect_ex(endpoint.path)
    return peer

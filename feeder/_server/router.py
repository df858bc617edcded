"""A ROUTER socket on the event loop: binding, admission, and bounded receiving."""

import asyncio
import contextlib
import ipaddress
import logging
import socket as sockets
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zmq
from numpy.typing import NDArray
from zmq.auth.thread import ThreadAuthenticator

from feeder._core.endpoints import Endpoint
from feeder._core.errors import DaemonError, SettingsError
from feeder._core.keys import daemon_keys, public_key
from feeder._wire import limits
from feeder._wire.frames import Frame, decode_request, encode, error_reply, request_id
from feeder._wire.messages import Message, Request

Handler = Callable[[bytes, Request, list[Frame]], None]

_MESSAGES_PER_TURN = 16
# The kernel ends a TCP connection whose peer has vanished, or has taken no data for this long.
# ZeroMQ's own heartbeats would cut healthy peers on slow links.
_DEAD_PEER_SECONDS = 60
# As plain numbers: arithmetic on pyzmq's flags costs more than sending a frame does.
_READABLE, _LAST, _MORE = int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class Router:
    def __init__(self, address: str, keys: Path | None, insecure: bool) -> None:
        self._is_closed = False
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(zmq.ROUTER)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._context.term)
        self._cleanup.callback(socket.close, linger=0)
        socket.router_mandatory = True
        socket.maxmsgsize = limits.MAX_REQUEST_BYTES
        socket.rcvhwm = 8
        socket.sndhwm = 2 * limits.MAX_OPEN_REQUESTS
        socket.backlog = limits.MAX_CLIENTS
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = _DEAD_PEER_SECONDS
        socket.tcp_maxrt = _DEAD_PEER_SECONDS * 1000
        try:
            if keys:
                self._cleanup.enter_context(admit_listed_clients(socket, keys))
            self.address = bind(socket, address, may_be_public=bool(keys) or insecure)
        except BaseException:
            self.close()
            raise
        self._cleanup.callback(unbind, self.address)

    def listen(self, handler: Handler) -> None:
        """Pass each well-formed request and its frames to `handler`; refuse the rest."""
        self._loop = asyncio.get_running_loop()
        self._handler = handler
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._cleanup.callback(self._loop.remove_reader, self._socket.fileno())
        self._receive()

    def reply(self, client: bytes, message: Message, arrays: Sequence[NDArray[Any]] = ()) -> bool:
        """False where the client is gone, or takes nothing."""
        return self._send([client, encode(message), *arrays])

    def send_batch(
        self,
        client: bytes,
        header: bytes,
        arrays: Sequence[NDArray[Any]],
        on_left: Callable[[], None],
    ) -> bool:
        """Send without copying. `on_left` is called when the arrays have left, or were dropped."""
        # ZeroMQ frees a message's frames in order, so the last large one speaks for all.
        large = (place for place, array in enumerate(arrays) if array.nbytes >= zmq.COPY_THRESHOLD)
        place = max(large, default=len(arrays) - 1)
        watched = arrays[place].view()
        weakref.finalize(watched, self._call_on_loop, on_left).atexit = False
        frame = zmq.Frame(watched, copy=False)
        return self._send([client, header, *arrays[:place], frame, *arrays[place + 1 :]])

    def close(self) -> None:
        self._is_closed = True
        self._cleanup.close()

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)

    def _send(self, frames: list[Any]) -> bool:
        try:
            for number, frame in enumerate(frames, 1):
                flags = _MORE if number < len(frames) else _LAST
                self._socket.send(frame, flags, copy=isinstance(frame, bytes))
        except zmq.ZMQError:
            return False
        finally:
            # The socket's descriptor is edge-triggered, and sending can swallow an edge.
            if self._is_readable():
                self._loop.call_soon(self._receive)
        return True

    def _is_readable(self) -> bool:
        return not self._is_closed and bool(int(self._socket.get(zmq.EVENTS)) & _READABLE)

    def _receive(self) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if not self._is_readable():
                return
            client, frames = self._read_message()
            try:
                request = decode_request(frames)
            except DaemonError as error:
                self.reply(client, error_reply(request_id(frames), error))
            else:
                self._handler(client, request, frames)
        self._loop.call_soon(self._receive)

    def _read_message(self) -> tuple[bytes, list[Frame]]:
        """Keeps just enough of a message that is past a limit to show that it is."""
        client = self._socket.recv()
        frames: list[Frame] = []
        size, has_more = 0, True
        while has_more:
            frame = self._socket.recv(copy=False)
            has_more = frame.more
            if len(frames) <= limits.MAX_FRAMES and size <= limits.MAX_REQUEST_BYTES:
                frames.append(frame.buffer)
                size += len(frame)
        return client, frames


# MERGED: Binding a socket where that is safe, with errors that say what to do.


def bind(socket: zmq.Socket[bytes], address: str, may_be_public: bool) -> str:
    """Returns the address with the real port, where it gave 0 or *."""
    endpoint = Endpoint.parse(address)
    if endpoint.path:
        _check_vacant(Path(endpoint.path))
    elif not may_be_public and not is_local(address):
        raise SettingsError(
            f"{address} is open to other hosts, and anyone who reaches it could read the corpus. "
            "Set `keys` under [server] (see `feeder keygen`), or pass --insecure on a trusted "
            "network."
        )
    socket.ipv6 = endpoint.is_ipv6
    try:
        socket.bind(address.replace("//localhost:", "//127.0.0.1:"))
    except zmq.ZMQError as error:
        if error.errno == zmq.EADDRINUSE:
            raise _in_use(address) from None
        raise SettingsError(
            f"Cannot listen on {address}: {zmq.strerror(error.errno or 0)}. Give an IP address of "
            "this host and a port from 1024 up, or a short ipc:// path in a folder that exists."
        ) from None
    return socket.get_string(zmq.LAST_ENDPOINT)


def unbind(address: str) -> None:
    if path := Endpoint.parse(address).path:
        Path(path).unlink(missing_ok=True)


def is_local(address: str) -> bool:
    """Whether only this host can reach the address."""
    host = Endpoint.parse(address).host
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host in ("", "localhost", "lo", "lo0")


def _check_vacant(path: Path) -> None:
    """ZeroMQ would replace whatever is there, even a live daemon's socket."""
    if not path.exists():
        return
    if not path.is_socket():
        raise SettingsError(f"{path} exists and is not a socket. Choose another ipc:// path.")
    with sockets.socket(sockets.AF_UNIX) as probe:
        probe.settimeout(1)
        with contextlib.suppress(ConnectionRefusedError):
            with contextlib.suppress(PermissionError, TimeoutError, BlockingIOError):
                probe.connect(str(path))
            raise _in_use(f"ipc://{path}")


def _in_use(address: str) -> SettingsError:
    return SettingsError(
        f"{address} is already in use. Stop what listens there, or choose another address with "
        "--bind or `bind` under [server]."
    )


# MERGED: Encrypts a socket with CURVE, and admits only the clients whose keys are in a folder.


log = logging.getLogger("feeder")


@contextmanager
def admit_listed_clients(socket: zmq.Socket[bytes], folder: Path) -> Iterator[None]:
    keys = daemon_keys(folder)
    # Without an authenticator, CURVE admits anyone who knows the daemon's public key.
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.start()
    try:
        authenticator.configure_curve_callback(credentials_provider=_ClientList(folder))
        socket.curve_server = True
        socket.curve_secretkey = str(keys.secret).encode()
        yield
    finally:
        socket.close(linger=0)
        authenticator.stop()


class _ClientList:
    """Reads the folder at each connection, so adding or removing a client needs no restart."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def callback(self, domain: str, key: bytes) -> bool:
        for path in self._folder.glob("*.public"):
            try:
                if public_key(path).encode() == key:
                    return True
            except SettingsError as error:
                log.warning("%s", error)
        log.warning("Refused a client whose key is not in %s: %s", self._folder, key.decode())
        return False

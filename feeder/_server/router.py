"""The daemon's ZeroMQ socket: binding it, receiving and sending."""

import asyncio
import contextlib
import ipaddress
import os
import socket as sockets
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import zmq
from numpy.typing import NDArray

from feeder._core.endpoints import Endpoint
from feeder._core.errors import DaemonError, SettingsError
from feeder._server.admission import Admission
from feeder._server.authentication import require_keys
from feeder._server.descriptors import raise_open_file_limit
from feeder._wire import limits
from feeder._wire.frames import Frame, decode_request, encode, error_reply, request_id
from feeder._wire.messages import Message, Request

# Receives the client's routing id, the decoded request, and all of the request's frames.
RequestCallback = Callable[[bytes, Request, list[Frame]], None]

_MESSAGES_PER_CALLBACK = 16  # after these, the event loop gets to do other work
# The kernel ends a TCP connection whose peer has vanished, or has taken no data for this long.
# ZeroMQ's own heartbeats would disconnect healthy peers on slow links.
_DEAD_PEER_SECONDS = 60
# These are plain numbers because arithmetic on pyzmq's flags costs more than sending a frame.
_DONTWAIT, _DONTWAIT_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class Router:
    """The daemon's ZeroMQ ROUTER socket, through which requests arrive and replies leave.

    `keys` is a key folder, and turns on encryption. `insecure` allows a public address without it.
    The connections are divided among `io_threads` threads, which copy and encrypt the frames.
    With `own_user_only`, an ipc:// socket on Linux closes the connections of other users.
    """

    def __init__(
        self,
        address: str,
        keys: Path | None,
        insecure: bool,
        io_threads: int = 1,
        own_user_only: bool = False,
    ) -> None:
        raise_open_file_limit()
        self._is_closed = False
        self._will_receive = False  # whether a call of `_receive` is running or scheduled
        self._context = zmq.Context(io_threads)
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
            if own_user_only and sys.platform == "linux":
                socket.ipc_filter_uid = os.geteuid()
            if keys:
                require_keys(socket, keys)
            self._admission = Admission(socket)
            self._cleanup.callback(self._admission.close)
            self.address = _bind(socket, address, may_be_public=bool(keys) or insecure)
            self._cleanup.callback(_remove_socket_file, self.address)
            self._admission.start()
        except BaseException:
            self.close()
            raise

    def listen(self, handler: RequestCallback) -> None:
        """Passes each well-formed request to `handler`, and answers the others with an error."""
        self._loop = asyncio.get_running_loop()
        self._handler = handler
        self._loop.add_reader(self._socket.fileno(), self._receive)
        self._cleanup.callback(self._loop.remove_reader, self._socket.fileno())
        self._receive()

    def reply(self, client: bytes, message: Message, arrays: Sequence[NDArray[Any]] = ()) -> bool:
        """Sends a reply. Returns False if the client is gone, or has stopped reading."""
        return self._send([client, encode(message), *arrays])

    def send_batch(
        self,
        client: bytes,
        header: bytes,
        arrays: Sequence[NDArray[Any]],
        on_freed: Callable[[], None],
    ) -> bool:
        """Sends without copying. Calls `on_freed` once ZeroMQ has sent or dropped the arrays."""
        # ZeroMQ frees a message's frames in order, so it is enough to watch the last large one.
        large = (index for index, array in enumerate(arrays) if array.nbytes >= zmq.COPY_THRESHOLD)
        index = max(large, default=len(arrays) - 1)
        watched = arrays[index].view()
        weakref.finalize(watched, self._call_on_loop, on_freed).atexit = False
        frame = zmq.Frame(watched, copy=False)
        return self._send([client, header, *arrays[:index], frame, *arrays[index + 1 :]])

    def close(self) -> None:
        self._is_closed = True
        self._cleanup.close()

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)

    def _send(self, frames: list[Any]) -> bool:
        # The socket's descriptor is edge-triggered, and a send can use up the read event.
        self._receive_soon()
        try:
            for number, frame in enumerate(frames, 1):
                flags = _DONTWAIT_MORE if number < len(frames) else _DONTWAIT
                self._socket.send(frame, flags, copy=isinstance(frame, bytes))
        except zmq.ZMQError:
            return False
        return True

    def _receive_soon(self) -> None:
        if not self._will_receive:
            self._will_receive = True
            self._loop.call_soon(self._receive)

    def _receive(self) -> None:
        if self._is_closed:
            return
        self._will_receive = True
        try:
            for _ in range(_MESSAGES_PER_CALLBACK):
                self._receive_one()
        except zmq.Again:
            return
        finally:
            self._will_receive = False
        self._receive_soon()

    def _receive_one(self) -> None:
        client, frames, last_frame = self._read_message()
        if refusal := self._admission.refusal(last_frame):
            self.reply(client, error_reply(0, refusal))  # with no id, it is about the connection
            return
        try:
            request = decode_request(frames)
        except DaemonError as error:
            self.reply(client, error_reply(request_id(frames), error))
        else:
            self._handler(client, request, frames)

    def _read_message(self) -> tuple[bytes, list[Frame], zmq.Frame]:
        """Returns a client, its frames up to a limit, and its last frame. Or raises `Again`."""
        client = self._socket.recv(_DONTWAIT)
        frames: list[Frame] = []
        size, has_more = 0, True
        while has_more:
            frame = self._socket.recv(copy=False)
            has_more = frame.more
            if len(frames) <= limits.MAX_FRAMES and size <= limits.MAX_REQUEST_BYTES:
                frames.append(frame.buffer)
                size += len(frame)
        return client, frames, frame


def _bind(socket: zmq.Socket[bytes], address: str, may_be_public: bool) -> str:
    """Binds the socket if that is safe. Returns the address, with the real port for 0 or *."""
    endpoint = Endpoint.parse(address)
    if endpoint.file:
        _check_path_is_free(endpoint.file)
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
            raise _address_in_use_error(address) from None
        raise SettingsError(
            f"Cannot listen on {address}: {zmq.strerror(error.errno or 0)}. Give an IP address of "
            "this host and a port from 1024 up, or a short ipc:// path in a folder that exists."
        ) from None
    return socket.get_string(zmq.LAST_ENDPOINT)


def _remove_socket_file(address: str) -> None:
    if file := Endpoint.parse(address).file:
        file.unlink(missing_ok=True)


def is_local(address: str) -> bool:
    """Returns whether only this host can reach the address."""
    host = Endpoint.parse(address).host
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host in ("", "localhost", "lo", "lo0")


def _check_path_is_free(path: Path) -> None:
    """Raises if the path is in use. ZeroMQ would replace anything, even a live daemon's socket."""
    if not path.exists():
        return
    if not path.is_socket():
        raise SettingsError(f"{path} exists and is not a socket. Choose another ipc:// path.")
    with sockets.socket(sockets.AF_UNIX) as probe:
        probe.settimeout(1)
        with contextlib.suppress(ConnectionRefusedError):
            with contextlib.suppress(PermissionError, TimeoutError, BlockingIOError):
                probe.connect(str(path))
            raise _address_in_use_error(f"ipc://{path}")


def _address_in_use_error(address: str) -> SettingsError:
    return SettingsError(
        f"{address} is already in use. Stop the program that listens there, or choose another "
        "address with --bind or `bind` under [server]."
    )

"""Binding a socket where that is safe, with errors that say what to do."""

import contextlib
import ipaddress
import socket as sockets
from pathlib import Path

import zmq

from feeder._endpoints import Endpoint
from feeder._errors import SettingsError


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

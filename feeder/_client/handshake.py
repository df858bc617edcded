"""Finds out why a handshake with a daemon has failed, which ZeroMQ often cannot say.

A daemon hangs up on keys that were made for another daemon. To ZeroMQ that looks the same as a
daemon that is killed, or has no descriptor left. These probes speak ZMTP 3 on plain sockets.
"""

import socket
from contextlib import suppress

import zmq

from feeder._core.endpoints import Endpoint
from feeder._core.keys import KeyFile

# A greeting starts with a signature and a major version. A peer that receives those sends its own
# whole greeting, which names its security mechanism. With CURVE, the client then sends a HELLO.
_GREETING_START = b"\xff" + bytes(8) + b"\x7f\x03"
_GREETING_BYTES, _HELLO_BYTES = 64, 202
_MECHANISM = slice(12, 32)
_TIMEOUT_SECONDS = 1.0
_EXIT_SECONDS = 0.05  # in which the system closes all connections of a process that has ended


def use_keys(dealer: zmq.Socket[bytes], keys: KeyFile) -> None:
    dealer.curve_publickey = keys.public.encode()
    dealer.curve_secretkey = str(keys.secret).encode()
    dealer.curve_serverkey = str(keys.daemon).encode()


def probe_mechanism(address: str) -> str | None:
    """Return "NULL" or "CURVE", or None if no ZeroMQ peer answers, as behind an idle tunnel."""
    with suppress(OSError), _connect(address) as peer:
        name = _exchange(peer, _GREETING_START, _GREETING_BYTES)[_MECHANISM].rstrip(b"\0")
        return name.decode() if name in (b"NULL", b"CURVE") else None
    return None


def hangs_up_on_keys(context: zmq.Context[zmq.Socket[bytes]], address: str, keys: KeyFile) -> bool:
    """Whether the daemon greets two connections, and closes just the one that sends our HELLO."""
    with suppress(OSError, zmq.ZMQError), _connect(address) as idle:
        greeting = _exchange(idle, _GREETING_START, _GREETING_BYTES)
        opening = _record_opening(context, keys, greeting)
        with _connect(address) as peer:
            _exchange(peer, opening[:_GREETING_BYTES], _GREETING_BYTES)
            peer.sendall(opening[_GREETING_BYTES:])
            if not _closes_within(peer, _TIMEOUT_SECONDS):
                return False
        return not _closes_within(idle, _EXIT_SECONDS)
    return False


def _record_opening(
    context: zmq.Context[zmq.Socket[bytes]], keys: KeyFile, greeting: bytes
) -> bytes:
    """Return the greeting and the HELLO that ZeroMQ sends. It has no other way to encrypt one."""
    with socket.create_server(("127.0.0.1", 0)) as listener, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        use_keys(dealer, keys)
        dealer.connect(f"tcp://127.0.0.1:{listener.getsockname()[1]}")
        listener.settimeout(_TIMEOUT_SECONDS)
        with listener.accept()[0] as client:
            client.settimeout(_TIMEOUT_SECONDS)
            return _exchange(client, greeting, _GREETING_BYTES + _HELLO_BYTES)


def _exchange(peer: socket.socket, sent: bytes, count: int) -> bytes:
    """Send some bytes, and then receive exactly `count`."""
    peer.sendall(sent)
    received = b""
    while len(received) < count:
        if not (part := peer.recv(count - len(received))):
            raise ConnectionResetError
        received += part
    return received


def _closes_within(peer: socket.socket, seconds: float) -> bool:
    peer.settimeout(seconds)
    try:
        return not peer.recv(1)
    except TimeoutError:
        return False
    except ConnectionError:
        return True


def _connect(address: str) -> socket.socket:
    endpoint = Endpoint.parse(address)
    if not endpoint.path:
        return socket.create_connection(
            (endpoint.host.strip("[]"), endpoint.port), _TIMEOUT_SECONDS
        )
    peer = socket.socket(socket.AF_UNIX)
    peer.settimeout(_TIMEOUT_SECONDS)
    peer.connect_ex(endpoint.path if endpoint.file else "\0" + endpoint.path[1:])
    return peer

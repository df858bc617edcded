"""Asks a daemon how it is secured, since ZeroMQ often cannot say why a handshake failed."""

import socket

from feeder._endpoints import Endpoint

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

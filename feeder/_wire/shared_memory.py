"""The protocol of the lease connection, the Unix socket over which a daemon shares its memory."""

import os
import socket
import struct
import sys

SUPPORTS_SHARED_MEMORY = sys.platform == "linux"

TOKEN_BYTES = 16
# After its token, a trainer sends numbers in this format: READY once it has mapped the memory, and
# then the number of each lease that it ends.
LEASE_NUMBER = struct.Struct("<Q")
READY = 0

_CREDENTIALS = struct.Struct("iII")  # the process, user and group ids


def socket_address(name: str) -> str:
    """Returns an address in Linux's abstract namespace, which leaves no file behind."""
    return f"\0feeder-{name}"


def peer_is_own_user(connection: socket.socket) -> bool:
    if sys.platform != "linux":
        return False
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user: int = _CREDENTIALS.unpack(credentials)[1]
    return user == os.geteuid()

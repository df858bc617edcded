"""What both ends know of the Unix socket over which a daemon lends its memory to a trainer."""

import os
import socket
import struct
import sys

IS_POSSIBLE = sys.platform == "linux"

TICKET_BYTES = 16
# What a trainer sends after its ticket: READY, and then the number of each loan that it returns.
NUMBER = struct.Struct("<Q")
READY = 0

_CREDENTIALS = struct.Struct("iII")


def socket_address(name: str) -> str:
    """In the abstract namespace, where nothing outlasts its process."""
    return f"\0feeder-{name}"


def peer_is_own_user(connection: socket.socket) -> bool:
    if sys.platform != "linux":
        return False
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user: int = _CREDENTIALS.unpack(credentials)[1]
    return user == os.geteuid()

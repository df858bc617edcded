"""Reads batches from the shared memory of a daemon on the same host."""

import contextlib
import logging
import mmap
import os
import socket
import sys
import weakref
from collections.abc import Sequence

from feeder._core.errors import DaemonError
from feeder._core.memory_files import F_GET_SEALS, F_SEAL_SHRINK
from feeder._wire.frames import Frame
from feeder._wire.messages import Lease, SharedMemoryOffer
from feeder._wire.shared_memory import LEASE_NUMBER, READY, peer_is_own_user, socket_address

log = logging.getLogger("feeder")

_all_clients: "weakref.WeakSet[SharedMemoryClient]" = weakref.WeakSet()


class SharedMemoryClient:
    """Maps one daemon's shared memory read-only, and releases each batch in it after the copy.

    The daemon leases a batch's memory to the client. The memory's file descriptor and the releases
    travel over a Unix socket, called the lease connection. Closing it ends all leases.

    No method waits. Until the memory is mapped, and if that fails, batches come through ZeroMQ.
    """

    def __init__(self) -> None:
        self.is_broken = False  # the daemon may have leased memory that can no longer be read
        self._lease_connection: socket.socket | None = None
        self._memory: memoryview | None = None
        _all_clients.add(self)

    def accept(self, offer: SharedMemoryOffer) -> None:
        """Open the lease connection, and ask for the memory's file descriptor."""
        if sys.platform != "linux" or self._lease_connection:
            return
        try:
            self._lease_connection = connection = socket.socket(socket.AF_UNIX)
            connection.setblocking(False)
            connection.connect(socket_address(offer.socket))
            if not peer_is_own_user(connection):
                raise PermissionError("the daemon belongs to another user")
            connection.send(offer.token, socket.MSG_NOSIGNAL)
        except OSError as error:
            self._fall_back_to_socket(error)

    @property
    def poll_descriptor(self) -> int | None:
        """The file descriptor that becomes readable when `try_to_map` has something to do."""
        if self._lease_connection and self._memory is None:
            return self._lease_connection.fileno()
        return None

    def try_to_map(self) -> None:
        """Map the memory if its file descriptor has arrived, and tell the daemon so."""
        if self._lease_connection and self._memory is None:
            try:
                self._memory = _receive_and_map(self._lease_connection)
            except BlockingIOError:
                return
            except (OSError, ValueError) as error:
                self._fall_back_to_socket(error)
            else:
                self.release(READY)

    def frames(self, lease: Lease, sent: Sequence[Frame]) -> list[Frame]:
        """Return a batch's frames in order: read-only views of the leased ones, and those sent."""
        memory, rest = self._memory, iter(sent)
        if memory is None or lease.spans.count(None) != len(sent):
            raise DaemonError("Malformed reply: its frames are neither leased nor sent.")
        return [
            next(rest) if span is None else memory[span[0] : span[0] + span[1]]
            for span in lease.spans
        ]

    def release(self, number: int) -> bool:
        """Release a lease. Return False if the daemon has closed the lease connection.

        The daemon may then have overwritten the memory while it was being read.
        """
        with contextlib.suppress(OSError):
            if self._lease_connection and sys.platform == "linux":
                self._lease_connection.send(LEASE_NUMBER.pack(number), socket.MSG_NOSIGNAL)
                return True
        self.is_broken = True
        return False

    def close(self) -> None:
        """End every lease. The memory is unmapped when its last view is dropped."""
        if self._lease_connection:
            self._lease_connection.close()
        self._lease_connection = self._memory = None

    def _fall_back_to_socket(self, error: Exception) -> None:
        log.debug("Batches are received through the socket, not through shared memory: %s", error)
        self.close()


def _receive_and_map(connection: socket.socket) -> memoryview:
    if sys.platform != "linux":
        raise OSError("shared memory is supported only on Linux")
    import fcntl

    # `socket.recv_fds` would be simpler, but it ignores its flags.
    _, ancillary, _, _ = connection.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    if not ancillary or len(ancillary[0][2]) != 4:
        raise PermissionError("the daemon sent no shared memory")
    descriptor = int.from_bytes(ancillary[0][2], sys.byteorder)
    try:
        # Reading past the end of a file that has shrunk would raise SIGBUS.
        if not fcntl.fcntl(descriptor, F_GET_SEALS) & F_SEAL_SHRINK:
            raise PermissionError("the daemon's memory is not protected against shrinking")
        return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
    finally:
        os.close(descriptor)


def _close_all_after_fork() -> None:
    """A forked child's copies would hold leases and memory after the trainer and daemon end."""
    for client in list(_all_clients):
        client.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all_after_fork)

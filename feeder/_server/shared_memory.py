"""Hands batches to trainers on the daemon's host through shared memory.

The reply to a client's `HelloRequest` holds a one-time token. The client sends that token over a
Unix socket, its lease connection, and receives a read-only descriptor of the memory. From then on
each batch is leased to it: the batch's block is not reused until the client ends the lease, or the
connection closes. The system closes the connection however the trainer ends.
"""

import asyncio
import contextlib
import errno
import itertools
import logging
import mmap
import os
import secrets
import socket
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from feeder._core import memory_files
from feeder._server.descriptors import has_room
from feeder._wire.limits import MAX_CLIENTS
from feeder._wire.messages import SharedMemoryOffer
from feeder._wire.shared_memory import (
    LEASE_NUMBER,
    READY,
    TOKEN_BYTES,
    peer_is_own_user,
    socket_address,
)

log = logging.getLogger("feeder")

_COMMIT_STEP_BYTES = 2**21  # pages are committed in steps of this size
_ACCEPT_RETRY_SECONDS = 0.1


class MemoryFile:
    """A writable mapping of a whole memory file, whose descriptor it takes over."""

    def __init__(self, file: int) -> None:
        self.file = file
        self.view = memoryview(mmap.mmap(file, 0))
        self._committed_bytes = 0
        self._lock = threading.Lock()
        self._has_run_out = False

    def commit(self, end: int) -> bool:
        """Makes the system allocate the pages up to offset `end`, and returns whether it did.

        Without this, a page that the system refuses on first use would cause a SIGBUS.
        """
        if end > self._committed_bytes:
            with self._lock:
                self._commit_up_to(min(end + -end % _COMMIT_STEP_BYTES, len(self.view)))
        return end <= self._committed_bytes

    def _commit_up_to(self, end: int) -> None:
        if sys.platform != "linux" or end <= self._committed_bytes or self.file < 0:
            return
        try:
            os.posix_fallocate(self.file, self._committed_bytes, end - self._committed_bytes)
            self._committed_bytes = end
        except OSError as error:
            if not self._has_run_out:
                log.warning(
                    "Shared memory ran out at %d MB (%s), so further batches are sent through the "
                    "socket. Lower `queue_mb`.",
                    *(self._committed_bytes >> 20, error.strerror),
                )
            self._has_run_out = True


class SharedMemory(MemoryFile):
    """An anonymous memory file (a memfd) that the daemon writes and trainers can only read.

    It has no name, so it disappears with its last user, and the size of /dev/shm does not limit it.
    Creating it raises OSError if the system has no such files, or refuses one. With
    `has_more_writers`, a process that is given `file` can map it for writing too.
    """

    descriptor: int  # read-only, for trainers

    def __init__(self, size: int, has_more_writers: bool = False) -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "this system has no memfd_create")
        import fcntl

        with contextlib.ExitStack() as files:
            file = memory_files.create_memory_file("feeder")
            files.callback(os.close, file)
            os.ftruncate(file, size)
            super().__init__(file)
            self.descriptor = os.open(f"/proc/self/fd/{file}", os.O_RDONLY)
            files.callback(os.close, self.descriptor)
            os.fchmod(file, 0)  # otherwise it could be opened again through /proc
            if not has_more_writers:
                with contextlib.suppress(OSError):
                    fcntl.fcntl(file, memory_files.F_ADD_SEALS, memory_files.F_SEAL_FUTURE_WRITE)
            seals = memory_files.F_SEAL_SHRINK | memory_files.F_SEAL_GROW | memory_files.F_SEAL_SEAL
            fcntl.fcntl(file, memory_files.F_ADD_SEALS, seals)
            self._files: contextlib.ExitStack = files.pop_all()

    def close(self) -> None:
        """Closes the file. The memory stays mapped for as long as a view of it exists."""
        with self._lock:
            self._files.close()
            self.file = -1


def try_shared_memory(size: int, has_more_writers: bool) -> SharedMemory | None:
    try:
        return SharedMemory(size, has_more_writers)
    except (OSError, ValueError) as error:
        log.info(
            "Every batch will be sent through the socket, because there is no shared memory: %s",
            error,
        )
        return None


class SharedMemoryServer:
    """Gives trainers on the daemon's host read access to its shared memory, over a Unix socket."""

    def __init__(self) -> None:
        # The connection of each client that has mapped the memory.
        self.connections: dict[bytes, LeaseConnection] = {}
        self._socket_name = secrets.token_hex(16)
        self._accepting: asyncio.Task[None] | None = None
        self._client_of_token: OrderedDict[bytes, bytes] = OrderedDict()

    async def listen(self, memory: SharedMemory) -> None:
        """Starts to accept connections. Until this has succeeded, `offer` returns None."""
        if sys.platform != "linux":
            return
        try:
            listener = socket.create_server(
                socket_address(self._socket_name), family=socket.AF_UNIX, backlog=MAX_CLIENTS
            )
        except OSError as error:
            log.info(
                "Every batch will be sent through the socket, because the memory cannot be shared "
                "with trainers: %s",
                error,
            )
            return
        listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept(listener, memory))
        self._accepting.add_done_callback(lambda _: listener.close())

    async def _accept(self, listener: socket.socket, memory: SharedMemory) -> None:
        """Accepts one connection at a time. asyncio's server would take every descriptor."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            if has_room():
                await loop.connect_accepted_socket(
                    lambda: LeaseConnection(self, memory), connection
                )
            else:
                connection.close()  # that trainer's batches go by the socket
                await asyncio.sleep(0)

    def offer(self, client: bytes) -> SharedMemoryOffer | None:
        """Creates a one-time token with which the client can connect."""
        if self._accepting is None:
            return None
        token = secrets.token_bytes(TOKEN_BYTES)
        self._client_of_token[token] = client
        if len(self._client_of_token) > MAX_CLIENTS:  # clients on other hosts never use theirs
            self._client_of_token.popitem(last=False)
        return SharedMemoryOffer(self._socket_name, token)

    def use_token(self, token: bytes) -> bytes | None:
        """Returns the client that was given the token, or None if it is unknown or already used."""
        return self._client_of_token.pop(token, None)

    def close(self) -> None:
        if self._accepting:
            self._accepting.cancel()
        for connection in list(self.connections.values()):
            connection.close()


class LeaseConnection(asyncio.Protocol):
    """A trainer's Unix socket connection, which tracks the shared-memory batches it still reads."""

    def __init__(self, server: SharedMemoryServer, memory: SharedMemory) -> None:
        self._server = server
        self._memory = memory
        self._client: bytes | None = None  # None until a valid token has arrived
        self._unread = b""
        self._lease_numbers = itertools.count(READY + 1)
        self._leases: dict[int, tuple[object, Callable[[], None]]] = {}

    def start_lease(self, batch: object, on_end: Callable[[], None]) -> int:
        """Keeps `batch` and its block alive until the lease ends. Returns the lease's number."""
        number = next(self._lease_numbers)
        self._leases[number] = batch, on_end
        return number

    def end_lease(self, number: int) -> None:
        if number in self._leases:
            on_end = self._leases.pop(number)[1]
            on_end()

    def close(self) -> None:
        """Closes the connection and ends all its leases."""
        # Shut down before any block is reused. A trainer that is still copying then fails to end
        # its lease, and so knows that it must discard the copy.
        with contextlib.suppress(OSError):
            self._transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        self._transport.abort()
        if self._client is not None and self._server.connections.get(self._client) is self:
            del self._server.connections[self._client]
        for number in list(self._leases):
            self.end_lease(number)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if not peer_is_own_user(transport.get_extra_info("socket")):
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if self._client is None:
            if len(self._unread) >= TOKEN_BYTES:
                self._authenticate()
            return
        complete = len(self._unread) - len(self._unread) % LEASE_NUMBER.size
        for (number,) in LEASE_NUMBER.iter_unpack(self._unread[:complete]):
            if number == READY:
                self._server.connections.setdefault(self._client, self)
            else:
                self.end_lease(number)
        self._unread = self._unread[complete:]

    def _authenticate(self) -> None:
        """Sends the memory's descriptor if the token is valid, and closes the connection if not."""
        self._client, self._unread = self._server.use_token(self._unread), b""
        if self._client is not None and sys.platform == "linux":
            with contextlib.suppress(OSError), self._transport.get_extra_info("socket").dup() as to:
                socket.send_fds(to, [b"\0"], [self._memory.descriptor])
                return
        self.close()

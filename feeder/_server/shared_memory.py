"""Memory that the daemon writes, and that trainers on its host may be let to read."""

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

from feeder._wire.limits import MAX_CLIENTS
from feeder._wire.messages import SharedMemoryOffer
from feeder._wire.shared_memory import NUMBER, READY, TICKET_BYTES, peer_is_own_user, socket_address

log = logging.getLogger("feeder")

_SEAL_FUTURE_WRITE = 0x10  # Linux 5.1; `fcntl` lacks the name
_GROWTH_BYTES = 2**21


class SharedMemory:
    """It has no name, so it ends with its last user, and the size of /dev/shm does not bound it.

    Raises OSError where the system has no such thing, or refuses it.
    """

    view: memoryview
    descriptor: int  # read-only, for trainers

    def __init__(self, size: int) -> None:
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            raise OSError(errno.ENOSYS, "this system has no memfd_create")
        import fcntl

        self._backed = 0
        self._growing = threading.Lock()
        self._has_run_out = False
        with contextlib.ExitStack() as files:
            self._file: int = os.memfd_create("feeder", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            files.callback(os.close, self._file)
            os.ftruncate(self._file, size)
            self.view = memoryview(mmap.mmap(self._file, size))
            self.descriptor = os.open(f"/proc/self/fd/{self._file}", os.O_RDONLY)
            files.callback(os.close, self.descriptor)
            os.fchmod(self._file, 0)  # or it could be opened again through /proc
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, _SEAL_FUTURE_WRITE)
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, seals)
            self._files: contextlib.ExitStack = files.pop_all()

    def back(self, end: int) -> bool:
        """Get the pages up to `end`. One that the system refused on first use would be a SIGBUS."""
        if end > self._backed:
            with self._growing:
                self._grow(min(end + -end % _GROWTH_BYTES, len(self.view)))
        return end <= self._backed

    def close(self) -> None:
        """The memory stays for as long as a view of it does."""
        with self._growing:
            self._files.close()
            self._file = -1

    def _grow(self, end: int) -> None:
        if sys.platform != "linux" or end <= self._backed or self._file < 0:
            return
        try:
            os.posix_fallocate(self._file, self._backed, end - self._backed)
            self._backed = end
        except OSError as error:
            if not self._has_run_out:
                log.warning(
                    "Shared memory ran out at %d MB (%s), so batches beyond that go by the "
                    "socket. Lower `queue_mb`.",
                    *(self._backed >> 20, error.strerror),
                )
            self._has_run_out = True


def try_shared_memory(size: int) -> SharedMemory | None:
    try:
        return SharedMemory(size)
    except (OSError, ValueError) as error:
        log.info("Every batch will go by the socket, as there is no shared memory: %s", error)
        return None


# MERGED: Lends blocks of the shared arena to trainers on this host.
# MERGED:
# MERGED: A trainer redeems a ticket, which it got as an admitted client, on a Unix socket: its lifeline. A
# MERGED: block stays out of use until its loan is returned there, or the lifeline ends, which the system sees
# MERGED: to however the trainer ends.
# MERGED:


class SharedMemoryServer:
    def __init__(self) -> None:
        self.lifelines: dict[
            bytes, LeaseConnection
        ] = {}  # of the clients that have mapped the memory
        self._name = secrets.token_hex(16)
        self._server: asyncio.AbstractServer | None = None
        self._tickets: OrderedDict[bytes, bytes] = OrderedDict()  # to clients

    async def listen(self, memory: SharedMemory) -> None:
        """Without this, nothing is offered."""
        try:
            self._server = await asyncio.get_running_loop().create_unix_server(
                lambda: LeaseConnection(self, memory),
                socket_address(self._name),
                backlog=MAX_CLIENTS,
            )
        except OSError as error:
            log.info("Every batch will go by the socket, as memory cannot be lent: %s", error)

    def offer(self, client: bytes) -> SharedMemoryOffer | None:
        if self._server is None:
            return None
        ticket = secrets.token_bytes(TICKET_BYTES)
        self._tickets[ticket] = client
        if len(self._tickets) > MAX_CLIENTS:  # clients on other hosts never redeem theirs
            self._tickets.popitem(last=False)
        return SharedMemoryOffer(self._name, ticket)

    def redeem(self, ticket: bytes) -> bytes | None:
        """The client that was given the ticket, which is good once."""
        return self._tickets.pop(ticket, None)

    def close(self) -> None:
        if self._server:
            self._server.close()
        for lifeline in list(self.lifelines.values()):
            lifeline.hang_up()


class LeaseConnection(asyncio.Protocol):
    def __init__(self, lender: SharedMemoryServer, memory: SharedMemory) -> None:
        self._lender = lender
        self._memory = memory
        self._client: bytes | None = None
        self._unread = b""
        self._numbers = itertools.count(READY + 1)
        self._loans: dict[int, tuple[object, Callable[[], None]]] = {}

    def lend(self, block: object, on_end: Callable[[], None]) -> int:
        """Keeps `block` alive until the loan ends. Gives the loan's number."""
        number = next(self._numbers)
        self._loans[number] = block, on_end
        return number

    def end_loan(self, number: int) -> None:
        if number in self._loans:
            on_end = self._loans.pop(number)[1]
            on_end()

    def hang_up(self) -> None:
        # First, so that a trainer that is still copying cannot return its loan, and drops the copy.
        with contextlib.suppress(OSError):
            self._transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        self._transport.abort()
        if self._client is not None and self._lender.lifelines.get(self._client) is self:
            del self._lender.lifelines[self._client]
        for number in list(self._loans):
            self.end_loan(number)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if not peer_is_own_user(transport.get_extra_info("socket")):
            self.hang_up()

    def connection_lost(self, exc: Exception | None) -> None:
        self.hang_up()

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if self._client is None:
            if len(self._unread) >= TICKET_BYTES:
                self._admit()
            return
        whole = len(self._unread) - len(self._unread) % NUMBER.size
        for (number,) in NUMBER.iter_unpack(self._unread[:whole]):
            if number == READY:
                self._lender.lifelines.setdefault(self._client, self)
            else:
                self.end_loan(number)
        self._unread = self._unread[whole:]

    def _admit(self) -> None:
        self._client, self._unread = self._lender.redeem(self._unread), b""
        if self._client is not None and sys.platform == "linux":
            with contextlib.suppress(OSError), self._transport.get_extra_info("socket").dup() as to:
                socket.send_fds(to, [b"\0"], [self._memory.descriptor])
                return
        self.hang_up()

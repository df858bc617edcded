"""Lends blocks of the shared arena to trainers on this host.

A trainer redeems a ticket, which it got as an admitted client, on a Unix socket: its lifeline. A
block stays out of use until its loan is returned there, or the lifeline ends, which the system sees
to however the trainer ends.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
import socket
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from feeder._daemon.shared_memory import SharedMemory
from feeder._wire.lifeline import NUMBER, READY, TICKET_BYTES, peer_is_own_user, socket_address
from feeder._wire.limits import MAX_CLIENTS
from feeder._wire.messages import Offer

log = logging.getLogger("feeder")


class Lender:
    def __init__(self) -> None:
        self.lifelines: dict[bytes, Lifeline] = {}  # of the clients that have mapped the memory
        self._name = secrets.token_hex(16)
        self._server: asyncio.AbstractServer | None = None
        self._tickets: OrderedDict[bytes, bytes] = OrderedDict()  # to clients

    async def listen(self, memory: SharedMemory) -> None:
        """Without this, nothing is offered."""
        try:
            self._server = await asyncio.get_running_loop().create_unix_server(
                lambda: Lifeline(self, memory), socket_address(self._name), backlog=MAX_CLIENTS
            )
        except OSError as error:
            log.info("Every batch will go by the socket, as memory cannot be lent: %s", error)

    def offer(self, client: bytes) -> Offer | None:
        if self._server is None:
            return None
        ticket = secrets.token_bytes(TICKET_BYTES)
        self._tickets[ticket] = client
        if len(self._tickets) > MAX_CLIENTS:  # clients on other hosts never redeem theirs
            self._tickets.popitem(last=False)
        return Offer(self._name, ticket)

    def redeem(self, ticket: bytes) -> bytes | None:
        """The client that was given the ticket, which is good once."""
        return self._tickets.pop(ticket, None)

    def close(self) -> None:
        if self._server:
            self._server.close()
        for lifeline in list(self.lifelines.values()):
            lifeline.hang_up()


class Lifeline(asyncio.Protocol):
    def __init__(self, lender: Lender, memory: SharedMemory) -> None:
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

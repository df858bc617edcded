"""The trainer's end of shared memory: a read-only view of one daemon's arena."""

import contextlib
import logging
import mmap
import os
import socket
import sys
import weakref
from collections.abc import Sequence

from feeder._core.errors import DaemonError
from feeder._wire.frames import Frame
from feeder._wire.messages import Lease, SharedMemoryOffer
from feeder._wire.shared_memory import NUMBER, READY, peer_is_own_user, socket_address

log = logging.getLogger("feeder")

_borrowers: "weakref.WeakSet[SharedMemoryClient]" = weakref.WeakSet()


class SharedMemoryClient:
    """It never waits. Until the memory is mapped, and if that fails, batches come by the socket."""

    def __init__(self) -> None:
        self.is_broken = False  # the daemon may have lent what can no longer be read
        self._lifeline: socket.socket | None = None
        self._memory: memoryview | None = None
        _borrowers.add(self)

    def accept(self, offer: SharedMemoryOffer) -> None:
        if sys.platform != "linux" or self._lifeline:
            return
        try:
            self._lifeline = lifeline = socket.socket(socket.AF_UNIX)
            lifeline.setblocking(False)
            lifeline.connect(socket_address(offer.socket))
            if not peer_is_own_user(lifeline):
                raise PermissionError("the daemon is another user's")
            lifeline.send(offer.ticket, socket.MSG_NOSIGNAL)
        except OSError as error:
            self._do_without(error)

    @property
    def awaited(self) -> int | None:
        """The descriptor that turns readable when `advance` has something to do."""
        return self._lifeline.fileno() if self._lifeline and self._memory is None else None

    def advance(self) -> None:
        """Map the memory, if its descriptor has come."""
        if self._lifeline and self._memory is None:
            try:
                self._memory = _map(self._lifeline)
            except BlockingIOError:
                return
            except (OSError, ValueError) as error:
                self._do_without(error)
            else:
                self.give_back(READY)

    def frames(self, loan: Lease, sent: Sequence[Frame]) -> list[Frame]:
        """All of a batch's frames: read-only views of those that are lent, among those `sent`."""
        memory, rest = self._memory, iter(sent)
        if memory is None or loan.places.count(None) != len(sent):
            raise DaemonError("Malformed reply: its frames are neither lent nor sent.")
        return [next(rest) if p is None else memory[p[0] : p[0] + p[1]] for p in loan.places]

    def give_back(self, number: int) -> bool:
        """False where the daemon has hung up: what was read from the loan may then be torn."""
        with contextlib.suppress(OSError):
            if self._lifeline and sys.platform == "linux":
                self._lifeline.send(NUMBER.pack(number), socket.MSG_NOSIGNAL)
                return True
        self.is_broken = True
        return False

    def close(self) -> None:
        """Ends every loan. The memory is unmapped with its last view."""
        if self._lifeline:
            self._lifeline.close()
        self._lifeline = self._memory = None

    def _do_without(self, error: Exception) -> None:
        log.debug("Batches come by the socket, not through shared memory: %s", error)
        self.close()


def _map(lifeline: socket.socket) -> memoryview:
    if sys.platform != "linux":
        raise OSError("only Linux shares memory")
    import fcntl

    # Not socket.recv_fds, which ignores its flags.
    _, extras, _, _ = lifeline.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    if not extras or len(extras[0][2]) != 4:
        raise PermissionError("the daemon gave no memory")
    file = int.from_bytes(extras[0][2], sys.byteorder)
    try:
        # Reading past the end of a file that has shrunk would be a SIGBUS.
        if not fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise PermissionError("the daemon's memory may shrink")
        return memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_READ))
    finally:
        os.close(file)


def _close_all() -> None:
    """A forked child's copies would keep loans and memory after the trainer and the daemon."""
    for borrower in list(_borrowers):
        borrower.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)

"""The part of a Loader that belongs to one process: its daemon, thread and prefetched batches."""

import os
import socket
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar, cast

from feeder._errors import DaemonError
from feeder._keys import Keys
from feeder._trainer.batch import Batch, Origin
from feeder._trainer.connection import Connection
from feeder._trainer.devices import Copier, PlainCopier, make_copier
from feeder._trainer.dispatch import Call
from feeder._trainer.memory import reuse_large_blocks
from feeder._trainer.orders import Address, Orders
from feeder._trainer.private import PrivateDaemon
from feeder._trainer.source import Source
from feeder._wire import messages as wire
from feeder._wire.arrays import assemble, decode_arrays
from feeder._wire.codec import Frame

R = TypeVar("R", bound=wire.Message)


class Session:
    def __init__(
        self,
        source: Source,
        keys: Keys | None,
        timeout: float,
        device: Any,
        prefetch: int,
        report: Callable[[str], wire.Report],
    ) -> None:
        self._name = f"{socket.gethostname()[:200]}:{os.getpid()}"
        reuse_large_blocks()
        self._pid = os.getpid()
        self._device = device
        self._report = report
        self._daemon = None
        if source.settings is None:
            self._connection = Connection(source.addresses, keys, timeout)
        else:
            self._daemon = PrivateDaemon(source.settings, source.folder)
            self._connection = Connection([self._daemon.address], None, timeout, self._daemon.check)
        self.orders = Orders(self._connection, self._want, prefetch)

    @property
    def is_usable(self) -> bool:
        return self._is_ours and not (self._daemon and self._daemon.has_failed)

    @property
    def has_wrong_share(self) -> bool:
        return self._daemon is not None and self._daemon.has_wrong_share

    def ask(self, request: wire.Request, reply_type: type[R]) -> R:
        call = self._connection.call(request, reply_type)
        return cast(R, self._connection.wait(call, patient=True).value)

    def ask_for_batch(self, request: wire.Request, files: Sequence[Frame] = ()) -> Batch:
        return cast(Batch, self._connection.wait(self._order(request, files)).value())

    def close(self) -> None:
        if self._is_ours:
            self._connection.close()
            self.orders.withdraw()
            if self._daemon:
                self._daemon.close()

    @property
    def _is_ours(self) -> bool:
        """False in a forked child, where the thread is gone and the sockets are the parent's."""
        return self._pid == os.getpid()

    @cached_property
    def _copier(self) -> Copier:
        return make_copier(self._device)

    def _want(self, address: Address) -> Call:
        return self._order(wire.Want(*address, self._report(self._name)))

    def _order(self, request: wire.Request, files: Sequence[Frame] = ()) -> Call:
        place: tuple[int | None, int | None] = None, None
        if isinstance(request, wire.Want):
            place = request.epoch.number, request.epoch.steps_before + request.step
        unpack = partial(_unpack, self._copier, *place)
        return self._connection.call(request, wire.Built, files, unpack)


class Sessions:
    """Starts a session on first use, and another after a fork or a private daemon's end."""

    def __init__(self, start: Callable[[], Session]) -> None:
        self._start = start
        self._session: Session | None = None
        self._is_closed = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_session": None}

    def current(self, amid_loop: bool = False) -> Session:
        """Amid a loop it skips the slow look at the launcher, which has spoken by then."""
        if self._is_closed:
            raise DaemonError("The Loader is closed. Make a new one.")
        session = self._session
        if not (session and session.is_usable) or (not amid_loop and session.has_wrong_share):
            self._end()
            session = self._session = self._start()
            weakref.finalize(self, session.close)
        return session

    def close(self) -> None:
        self._is_closed = True
        self._end()

    def _end(self) -> None:
        if self._session:
            self._session.close()
            self._session = None


def _unpack(
    copier: Copier,
    epoch: int | None,
    step: int | None,
    built: wire.Built,
    frames: list[Frame],
) -> Callable[[], Batch]:
    """Start a reply on its way to the device. The trainer's thread calls the result."""
    hand_over = copier(decode_arrays(built, frames))

    def finish() -> Batch:
        fields, repeated = assemble(built, hand_over())
        return Batch(fields, Origin(built.ids, epoch, step, repeated, built.order))

    if not (isinstance(copier, PlainCopier) and copier.stays_on_host):
        return finish
    batch = finish()  # here, where the trainer does not wait for it
    return lambda: batch

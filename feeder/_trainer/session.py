"""The part of a Loader that belongs to one process: its daemon, thread and prefetched batches."""

import os
import socket
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar, cast

from feeder._errors import DaemonError, FeederError
from feeder._keys import Keys
from feeder._trainer.batch import Batch, Origin
from feeder._trainer.connection import Connection
from feeder._trainer.devices import Copier, PlainCopier, make_copier
from feeder._trainer.dispatch import Call
from feeder._trainer.memory import reuse_large_blocks
from feeder._trainer.private import PrivateDaemon
from feeder._trainer.source import Source
from feeder._wire import messages as wire
from feeder._wire.address import Epoch
from feeder._wire.arrays import assemble, decode_arrays
from feeder._wire.codec import Frame

R = TypeVar("R", bound=wire.Message)


class Address(NamedTuple):
    epoch: Epoch
    step: int
    rank: int


class Session:
    def __init__(self, source: Source, keys: Keys | None, timeout: float, device: Any) -> None:
        self.name = f"{socket.gethostname()[:200]}:{os.getpid()}"
        reuse_large_blocks()
        self._pid = os.getpid()
        self._device = device
        self._ahead: dict[Address, Call] = {}
        self._daemon = None
        if source.settings is None:
            self._connection = Connection(source.addresses, keys, timeout)
        else:
            self._daemon = PrivateDaemon(source.settings, source.folder)
            self._connection = Connection([self._daemon.address], None, timeout, self._daemon.check)

    @property
    def is_usable(self) -> bool:
        return self._is_ours and (not self._daemon or self._daemon.is_usable)

    def ask(self, request: wire.Request, reply_type: type[R]) -> R:
        call = self._connection.call(request, reply_type)
        return cast(R, self._connection.wait(call, patient=True).value)

    def ask_for_batch(self, request: wire.Request, files: Sequence[Frame] = ()) -> Batch:
        return cast(Batch, self._connection.wait(self._order(request, files)).value())

    def take(
        self, address: Address, ahead: Iterable[Address], report: wire.Report
    ) -> tuple[Batch, dict[str, float]]:
        """The batch at `address` and its journey's seconds; afterwards just `ahead` is on order."""
        wanted = [address, *ahead]
        if list(self._ahead) != wanted[:-1]:  # which they are from one step to the next
            self._withdraw(set(self._ahead).difference(wanted))
            self._put_on_order(wanted[:-1], report)
        try:
            answer = self._connection.wait(self._ahead.pop(address))
        except FeederError:
            self._withdraw(list(self._ahead))  # they may have failed too, for a cause that passes
            raise
        batch = answer.value()
        # Last, since it wakes the receiving thread, which then wants the GIL.
        self._put_on_order(wanted[-1:], report)
        return batch, answer.seconds

    def close(self) -> None:
        if self._is_ours:
            self._connection.close()
            self._ahead.clear()
            if self._daemon:
                self._daemon.close()

    @property
    def _is_ours(self) -> bool:
        """False in a forked child, where the thread is gone and the sockets are the parent's."""
        return self._pid == os.getpid()

    def _withdraw(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            self._connection.cancel(self._ahead.pop(address))

    @cached_property
    def _copier(self) -> Copier:
        return make_copier(self._device)

    def _put_on_order(self, addresses: list[Address], report: wire.Report) -> None:
        for address in addresses:
            if address not in self._ahead:
                want = wire.Want(*address, report)
                self._ahead[address] = self._order(want)

    def _order(self, request: wire.Request, files: Sequence[Frame] = ()) -> Call:
        place: tuple[int | None, int | None] = None, None
        if isinstance(request, wire.Want):
            place = request.epoch.number, request.epoch.steps_before + request.step
        unpack = partial(_unpack, self._copier, *place)
        return self._connection.call(request, wire.Built, files, unpack)


class Sessions:
    """Starts a session on first use, and another after a fork or a private daemon's end."""

    def __init__(self, source: Source, keys: Keys | None, timeout: float, device: Any) -> None:
        self._start = partial(Session, source, keys, timeout, device)
        self._session: Session | None = None
        self._is_closed = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_session": None}

    def current(self) -> Session:
        if self._is_closed:
            raise DaemonError("The Loader is closed. Make a new one.")
        if self._session is None or not self._session.is_usable:
            self._end()
            self._session = self._start()
            weakref.finalize(self, self._session.close)
        return self._session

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

"""The part of a Loader that belongs to one process: its daemon, thread and prefetched batches."""

import os
import socket
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar, cast

from feeder._client.arguments import LoaderSource
from feeder._client.batch import Batch, BatchMetadata
from feeder._client.connection import Connection
from feeder._client.devices import Copier, PlainCopier, make_copier, reuse_large_blocks
from feeder._client.dispatcher import PendingRequest
from feeder._client.prefetch import BatchAddress, Prefetcher
from feeder._client.private_daemon import PrivateDaemon
from feeder._core.errors import DaemonError
from feeder._core.keys import KeyFile
from feeder._wire import messages as wire
from feeder._wire.frames import Frame, assemble, decode_arrays

R = TypeVar("R", bound=wire.Message)


class Session:
    def __init__(
        self,
        source: LoaderSource,
        keys: KeyFile | None,
        timeout: float,
        device: Any,
        prefetch: int,
        report: Callable[[str], wire.TrainerStats],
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
        self.orders = Prefetcher(self._connection, self._want, prefetch)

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

    def _want(self, address: BatchAddress) -> PendingRequest:
        return self._order(wire.BatchRequest(*address, self._report(self._name)))

    def _order(self, request: wire.Request, files: Sequence[Frame] = ()) -> PendingRequest:
        place: tuple[int | None, int | None] = None, None
        if isinstance(request, wire.BatchRequest):
            place = request.epoch.number, request.epoch.steps_before + request.step
        unpack = partial(_unpack, self._copier, *place)
        return self._connection.call(request, wire.BatchReply, files, unpack)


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
    built: wire.BatchReply,
    frames: list[Frame],
) -> Callable[[], Batch]:
    """Start a reply on its way to the device. The trainer's thread calls the result."""
    hand_over = copier(decode_arrays(built, frames))

    def finish() -> Batch:
        fields, repeated = assemble(built, hand_over())
        return Batch(fields, BatchMetadata(built.ids, epoch, step, repeated, built.order))

    if not (isinstance(copier, PlainCopier) and copier.stays_on_host):
        return finish
    batch = finish()  # here, where the trainer does not wait for it
    return lambda: batch

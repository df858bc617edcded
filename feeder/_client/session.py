"""Requests a Loader's batches ahead of time, and turns the replies into `Batch` objects."""

import itertools
import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar, cast

from feeder._client.arguments import LoaderSource
from feeder._client.batch import Batch, BatchMetadata
from feeder._client.connection import Connection
from feeder._client.cuda import CudaCopier
from feeder._client.descriptors import check_descriptors
from feeder._client.devices import Copier, NonCudaCopier, make_copier, reuse_large_blocks
from feeder._client.dispatcher import PendingRequest, Response
from feeder._client.private_daemon import PrivateDaemon
from feeder._core.errors import FeederError
from feeder._core.keys import KeyFile
from feeder._wire import messages as wire
from feeder._wire.address import EpochAddress
from feeder._wire.frames import Frame, assemble_fields, decode_arrays

# How many addresses the prefetcher lists in advance, beyond those that it has requested.
_UPCOMING_STEPS = 128
# Waking a thread can cost the trainer its core. So if training steps are shorter than this, the
# receiving thread polls for batches that were taken, and the trainer does not wake it.
_SHORT_STEP_SECONDS = 0.1
_LOCK_RETRY_SECONDS = 0.001
_DESCRIPTORS = 20  # for a private daemon's pipes, and the connection to it

R = TypeVar("R", bound=wire.Message)


class BatchAddress(NamedTuple):
    """The epoch, step and rank that identify a batch and fully decide its contents."""

    epoch: EpochAddress
    step: int
    rank: int


class Session:
    """A Loader's resources in one process: its connection, prefetcher and any private daemon.

    A Loader starts a new session after a fork, after unpickling, and when its connection or its
    private daemon has failed. The position is not kept here, so it survives that.
    """

    def __init__(
        self,
        source: LoaderSource,
        keys: KeyFile | None,
        timeout: float,
        device: Any,
        prefetch: int,
        report: Callable[[str], wire.TrainerStats],
    ) -> None:
        self._trainer_name = f"{socket.gethostname()[:200]}:{os.getpid()}"
        reuse_large_blocks()
        self._pid = os.getpid()
        self.device = device
        self._report = report
        self._daemon = None
        if source.settings is None:
            self._connection = Connection(source.addresses, keys, timeout)
        else:
            check_descriptors(_DESCRIPTORS)
            self._daemon = PrivateDaemon(source.settings, source.folder)
            self._connection = Connection(
                [self._daemon.address], None, timeout, self._daemon.check, compares_data=False
            )
        self.prefetcher = Prefetcher(self._connection, self._submit_address, prefetch)

    @property
    def is_usable(self) -> bool:
        has_failed = self._connection.has_failed or (self._daemon and self._daemon.has_failed)
        return self._is_in_own_process and not has_failed

    @property
    def has_wrong_host_share(self) -> bool:
        """Whether the private daemon was sized for another number of ranks on this host."""
        return self._daemon is not None and self._daemon.has_wrong_host_share

    def request(self, request: wire.Request, reply_type: type[R]) -> R:
        """Send a request that is not for a batch, and wait for as long as a daemon is alive."""
        pending = self._connection.submit(request, reply_type)
        return cast(R, self._connection.wait(pending, while_alive=True).value)

    def request_batch(self, request: wire.Request, files: Sequence[Frame] = ()) -> Batch:
        """Request one batch and wait for it, without the prefetcher."""
        return cast(Batch, self._connection.wait(self._submit(request, files)).value())

    def follow_current_gpu(self) -> None:
        """If the device is "cuda" and the current GPU has changed, send later batches there."""
        copier = self.__dict__.get("_copier")
        if isinstance(copier, CudaCopier) and copier.is_outdated:
            self.prefetcher.cancel_all()  # first, or the receiving thread could make the new copier
            del self._copier

    def close(self) -> None:
        if self._is_in_own_process:
            self._connection.close()
            self.prefetcher.cancel_all()
            if self._daemon:
                self._daemon.close()

    @property
    def _is_in_own_process(self) -> bool:
        """False in a forked child, where the thread is gone and the sockets are the parent's."""
        return self._pid == os.getpid()

    @cached_property
    def _copier(self) -> Copier:
        return make_copier(self.device)

    def _submit_address(self, address: BatchAddress) -> PendingRequest:
        return self._submit(wire.BatchRequest(*address, self._report(self._trainer_name)))

    def _submit(self, request: wire.Request, files: Sequence[Frame] = ()) -> PendingRequest:
        """Request a batch without waiting. The response's value is the result of `_unpack`."""
        epoch = step = None
        if isinstance(request, wire.BatchRequest):
            epoch, step = request.epoch.number, request.epoch.steps_before + request.step
        unpack = partial(_unpack, self._copier, epoch, step)
        return self._connection.submit(request, wire.BatchReply, files, unpack)


def _unpack(
    copier: Copier,
    epoch: int | None,
    step: int | None,
    reply: wire.BatchReply,
    frames: list[Frame],
) -> Callable[[], Batch]:
    """Start copying a reply's arrays to the device. This runs on the receiving thread.

    The trainer's thread calls the returned function to get the batch.
    """
    finish_copy = copier(decode_arrays(reply, frames))

    def finish() -> Batch:
        fields, repeated = assemble_fields(reply, finish_copy())
        return Batch(fields, BatchMetadata(reply.ids, epoch, step, repeated, reply.order))

    if not (isinstance(copier, NonCudaCopier) and copier.stays_on_host):
        return finish
    batch = finish()  # on this thread, so that the trainer does not wait for it
    return lambda: batch


class Prefetcher:
    """Keeps the next `depth` batches requested from the daemon while the trainer computes.

    The trainer's thread takes batches and lists the upcoming addresses. The receiving thread
    requests the next address for each batch taken, so the trainer spends no time on that.
    """

    def __init__(
        self, connection: Connection, submit: Callable[[BatchAddress], PendingRequest], depth: int
    ):
        self._connection = connection
        self._submit = submit
        self._depth = depth
        self._awaited: PendingRequest | None = None  # the batch that the trainer is waiting for
        self._requested: deque[tuple[BatchAddress, PendingRequest]] = deque()
        self._upcoming: deque[BatchAddress] = deque()  # to be requested next
        # Reentrant, because a finalizer or a signal handler may close the Loader on a thread that
        # holds the lock.
        self._lock = threading.RLock()
        self._taken_at = -math.inf
        self._step_seconds = math.inf  # the time between the last two batches taken
        self._is_polling = False
        connection.on_wake = self._poll

    def take(
        self,
        address: BatchAddress,
        addresses_after: Callable[[BatchAddress], Iterator[BatchAddress]],
    ) -> Response:
        """Wait for one batch. Afterwards, exactly the `depth` batches that follow are requested.

        `addresses_after` may wait for the daemon, so only the trainer's thread calls it.
        """
        if not self._requested:
            self._refill()
        if not (self._upcoming and self._requested and self._requested[0][0] == address):
            following = itertools.islice(addresses_after(address), self._depth + _UPCOMING_STEPS)
            self._reschedule([address, *following])
        now = time.monotonic()
        self._step_seconds, self._taken_at = now - self._taken_at, now
        self._awaited = pending = self._requested[0][1]
        self._requested.popleft()
        # A reply that has not arrived yet will wake the receiving thread anyway.
        must_wake = pending.is_answered and not (self._is_well_ahead() and self._will_wake_soon())
        try:
            response = self._connection.wait(pending)
        except FeederError:
            self.cancel_all()  # the other requests may have failed too, for a temporary reason
            raise
        finally:
            self._awaited = None
        if must_wake:
            self._connection.wake()
        return response

    def cancel_all(self) -> None:
        self._reschedule([])

    def forget_upcoming(self) -> None:
        """Drop the addresses that were listed in advance, because they may have changed."""
        with self._lock:
            self._upcoming.clear()

    def _reschedule(self, addresses: list[BatchAddress]) -> None:
        """Request the first `depth` of these addresses, and cancel all other requests."""
        with self._lock:
            requested, first = dict(self._requested), addresses[: self._depth]
            # Emptied first, so that Ctrl-C cannot leave a cancelled request in the queue.
            self._requested, self._upcoming = deque(), deque()
            for address in requested.keys() - first:
                self._connection.cancel(requested[address])
            self._requested = deque(
                (address, requested.get(address) or self._submit(address)) for address in first
            )
            self._upcoming = deque(addresses[self._depth :])

    def _is_well_ahead(self) -> bool:
        """Whether the queue is at least half full, and its first batch has arrived."""
        requested = self._requested
        return 2 * len(requested) >= self._depth and requested[0][1].is_answered

    def _will_wake_soon(self) -> bool:
        """Whether steps are short, and the receiving thread polls or has a reply to come."""
        is_short = self._step_seconds < _SHORT_STEP_SECONDS
        return self._is_polling or (is_short and not self._requested[-1][1].is_answered)

    def _poll(self) -> float:
        """Refill the queue, on the receiving thread. Return the time at which to poll again.

        If steps are short, that is a little after the trainer should have taken its next batch.
        """
        now, step_seconds, taken_at = time.monotonic(), self._step_seconds, self._taken_at
        self._is_polling = step_seconds < _SHORT_STEP_SECONDS and now < taken_at + 2 * step_seconds
        if not self._lock.acquire(blocking=False):  # its holder may be waiting for this thread
            return now + _LOCK_RETRY_SECONDS
        try:
            self._refill()
        finally:
            self._lock.release()
        if not self._is_polling:
            return math.inf
        return max(taken_at + 1.2 * step_seconds, now + step_seconds / 4)

    def _refill(self) -> None:
        with self._lock:
            while self._upcoming and self._count_requested() < self._depth:
                address = self._upcoming.popleft()
                self._requested.append((address, self._submit(address)))

    def _count_requested(self) -> int:
        queued, awaited = len(self._requested), self._awaited
        return queued + (awaited is not None and not awaited.is_answered)

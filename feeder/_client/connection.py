"""Sends requests to daemons and receives their replies, on a background thread.

`Connection` runs that thread, which is called the receiving thread, and lets other threads submit
requests and wait for them. The thread's own state is in dispatcher.py.
"""

import contextlib
import itertools
import logging
import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Container, Sequence

import zmq
from msgspec.structs import replace

from feeder._client.daemon_socket import READABLE, PollItem
from feeder._client.descriptors import check_descriptors, explain_exhaustion
from feeder._client.dispatcher import (
    Dispatcher,
    PendingRequest,
    Response,
    Unpack,
    known_causes,
    version_of,
)
from feeder._client.waiting import STEP_SECONDS, WaitLog
from feeder._core.cores import yield_to_running_threads
from feeder._core.errors import DaemonError, DataError, FeederError
from feeder._core.keys import KeyFile
from feeder._wire import messages as wire
from feeder._wire.frames import Frame, check_request_size, encode

log = logging.getLogger("feeder")

_CLOSE_SECONDS = 5.0
_DESCRIPTORS = 16  # for ZeroMQ's threads, and the connection to one daemon


class Connection:
    """A client's connection to one or more daemons, served by a background thread.

    Args:
        addresses: daemons, or directories that list replicas.
        keys: the client's keys, if the daemons require them.
        timeout: the seconds after which `wait` gives up.
        check: is called during a long wait, and raises an error if no reply can come any more.
        compares_data: False for a daemon that has no replicas and is never restarted.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        keys: KeyFile | None,
        timeout: float,
        check: Callable[[], None] = lambda: None,
        compares_data: bool = True,
    ) -> None:
        # The receiving thread calls this whenever it wakes. It returns the latest time at which
        # it must be called again.
        self.on_wake: Callable[[], float] = lambda: math.inf
        self._timeout = timeout
        self._check = check
        self._compares_data = compares_data
        check_descriptors(_DESCRIPTORS)
        self._ids = itertools.count(1)
        self._dispatcher = Dispatcher(addresses, keys, self._ids)
        self._inbox: queue.SimpleQueue[PendingRequest | int | None] = queue.SimpleQueue()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._failure: FeederError | None = None  # why the receiving thread has ended
        self.has_failed = False  # set once `wait` has raised that error
        self._thread = threading.Thread(target=self._run, name="feeder-receiver", daemon=True)
        self._thread.start()

    def submit(
        self,
        request: wire.Request,
        reply_type: type[wire.Message],
        files: Sequence[Frame] = (),
        unpack: Unpack = lambda reply, _: reply,
    ) -> PendingRequest:
        """Submit a request and return at once. Pass the result to `wait` or `cancel`."""
        request = replace(request, id=next(self._ids))
        frames = [encode(request), *files]
        check_request_size(frames)
        version = version_of(request)
        pending = PendingRequest(request.id, request, frames, version, reply_type, unpack)
        if self._compares_data and reply_type is wire.BatchReply:
            pending.compared_version = version
        if isinstance(request, wire.BatchRequest):
            pending.batch_key = f"{request.epoch.number} {request.step} {request.rank}".encode()
        self._post(pending)
        return pending

    def wait(self, pending: PendingRequest, while_alive: bool = False) -> Response:
        """Return a request's response, or raise its error.

        With `while_alive`, the timeout runs only while no daemon answers pings. That is for
        requests that may make a daemon index a corpus, which takes long.
        """
        try:
            if pending.is_answered:
                result = pending.result.get()
            else:
                result = self._wait_for_result(pending, while_alive)
        except BaseException:
            self.cancel(pending)
            raise
        if isinstance(result, Exception):
            raise result
        return result

    def cancel(self, pending: PendingRequest) -> None:
        if not pending.is_answered:
            self._post(pending.id)

    def daemons(self) -> list[str]:
        """Return the addresses that serve batches, including replicas that a directory lists."""
        return [daemon.address for daemon in self._dispatcher.serving_daemons()]

    def wake(self) -> None:
        """Make the receiving thread read its inbox and call `on_wake`."""
        with contextlib.suppress(OSError):  # wake-ups are already queued, or the thread has ended
            self._wake_writer.send(b"\0")

    def close(self) -> None:
        """Stop the receiving thread. Any thread may call this, including that one."""
        self._post(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_SECONDS)
            if self._thread.is_alive():  # it may hang in a name look-up, or in a copy to the GPU
                log.warning("The Loader's receiving thread did not stop, so it is left running")

    def _post(self, message: PendingRequest | int | None) -> None:
        """Give the receiving thread a request to send, the id of one to cancel, or None to stop."""
        self._inbox.put(message)
        if message is None or threading.get_ident() != self._thread.ident:
            self.wake()

    def _wait_for_result(self, pending: PendingRequest, while_alive: bool) -> Response | Exception:
        deadline, wait_log = time.monotonic() + self._timeout, WaitLog()
        while not pending.is_answered:
            if self._failure:
                self.has_failed = True
                raise self._failure
            self._check()
            if while_alive and self._dispatcher.has_ready_daemon:
                deadline = time.monotonic() + self._timeout
            if (left := deadline - time.monotonic()) <= 0:
                raise self._timeout_error(pending)
            wait_log.update(lambda: self._dispatcher.describe_wait(pending))
            with contextlib.suppress(queue.Empty):
                return pending.result.get(timeout=min(left, STEP_SECONDS))
        return pending.result.get()

    def _timeout_error(self, pending: PendingRequest) -> FeederError:
        tried = self._dispatcher.describe()
        for daemon in self._dispatcher.serving_daemons():
            if daemon.is_ready and daemon.storage_error:
                return DataError(
                    f"No batch came within {self._timeout:g} s, because {daemon.address} cannot "
                    f"reach its storage. {daemon.storage_error} To wait longer, raise `timeout`."
                )
        if self._dispatcher.has_ready_daemon:
            return DaemonError(
                f"No batch came within {self._timeout:g} s from {tried}. A worker may be stuck on "
                "its disk. Look for warnings in the daemon's log, or raise `timeout`. A private "
                f"daemon logs to the trainer's stderr.{known_causes(pending)}"
            )
        check_descriptors(1)
        remedy = "Start one with `feeder serve CONFIG`, or check the address."
        if self._dispatcher.has_starting_daemon:
            remedy = (
                "The daemon is still starting. See its log, or raise `timeout` to allow it more "
                "time."
            )
        return DaemonError(
            f"No daemon answered within {self._timeout:g} s. Tried {tried}. {remedy}"
        )

    # The receiving thread

    def _run(self) -> None:
        yield_to_running_threads()
        with self._wake_reader, self._wake_writer, contextlib.closing(self._dispatcher):
            try:
                on_wake_due = math.inf
                while self._read_inbox():
                    poll_items, dispatcher_due = self._dispatcher.send()
                    readable = self._poll(poll_items, min(dispatcher_due, on_wake_due))
                    self._dispatcher.receive(readable)
                    on_wake_due = self.on_wake()
                self._failure = DaemonError("The Loader is closed. Create a new Loader.")
            except FeederError as error:
                self._failure = error
            except Exception as error:
                failure = explain_exhaustion(error) or DaemonError(
                    f"The Loader's receiving thread failed: {error!r}"
                )
                failure.__cause__ = error
                self._failure = failure

    def _read_inbox(self) -> bool:
        """Pass new requests and cancellations to the dispatcher. Return False to stop."""
        while not self._inbox.empty():
            message = self._inbox.get()
            if message is None:
                return False
            if isinstance(message, PendingRequest):
                self._dispatcher.add(message)
            else:
                self._dispatcher.cancel(message)
        return True

    def _poll(self, poll_items: list[PollItem], until: float) -> Container[object]:
        """Sleep until something is readable or `until` comes. Return what is readable."""
        timeout_ms = -1 if until == math.inf else math.ceil(max(until - time.monotonic(), 0) * 1000)
        wake_descriptor = self._wake_reader.fileno()
        readable = dict(zmq.zmq_poll([(wake_descriptor, READABLE), *poll_items], timeout_ms))
        if wake_descriptor in readable:
            self._wake_reader.recv(4096)
        return readable

"""The background thread that receives, and the trainer's way to wait for it."""

import contextlib
import itertools
import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Container, Sequence

import zmq
from msgspec.structs import replace

from feeder._client.daemon_socket import READABLE
from feeder._client.dispatcher import Dispatcher, PendingRequest, Response, Unpack
from feeder._core.errors import DaemonError, FeederError
from feeder._core.keys import KeyFile
from feeder._wire import messages as wire
from feeder._wire.frames import Frame, check_request_size, encode


class Connection:
    """`check` is called during a long wait, and raises if waiting on is pointless."""

    def __init__(
        self,
        addresses: Sequence[str],
        keys: KeyFile | None,
        timeout: float,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.chore: Callable[[], float] = lambda: math.inf
        """Done by the background thread whenever it wakes. It gives a time to be done again."""
        self._timeout = timeout
        self._check = check
        self._dispatcher = Dispatcher(addresses, keys)
        self._ids = itertools.count(1)
        self._inbox: queue.SimpleQueue[PendingRequest | int | None] = queue.SimpleQueue()
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._failure: FeederError | None = None
        self._thread = threading.Thread(target=self._run, name="feeder-receiver", daemon=True)
        self._thread.start()

    def call(
        self,
        request: wire.Request,
        reply_type: type[wire.Message],
        files: Sequence[Frame] = (),
        unpack: Unpack = lambda reply, _: reply,
    ) -> PendingRequest:
        request = replace(request, id=next(self._ids))
        frames = [encode(request), *files]
        check_request_size(frames)
        about = (
            request.epoch
            if isinstance(request, wire.BatchRequest | wire.EpochSizeRequest)
            else request
        )
        call = PendingRequest(
            request.id, frames, getattr(about, "edition", None), reply_type, unpack
        )
        if isinstance(request, wire.BatchRequest):
            call.batch = f"{request.epoch.number} {request.step} {request.rank}".encode()
        self._post(call)
        return call

    def wait(self, call: PendingRequest, patient: bool = False) -> Response:
        """With `patient`, the timeout runs only while no daemon is there: indexing takes long."""
        try:
            outcome = call.outcome.get() if call.is_answered else self._outcome_of(call, patient)
        except BaseException:
            self.cancel(call)
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def daemons(self) -> list[str]:
        return self._dispatcher.daemons

    def cancel(self, call: PendingRequest) -> None:
        if not call.is_answered:
            self._post(call.id)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # it is ringing already, or the thread has ended
            self._clapper.send(b"\0")

    def close(self) -> None:
        self._post(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _outcome_of(self, call: PendingRequest, patient: bool) -> Response | Exception:
        deadline = time.monotonic() + self._timeout
        while not call.is_answered:
            if self._failure:
                raise self._failure
            self._check()
            if patient and self._dispatcher.is_answered:
                deadline = time.monotonic() + self._timeout
            if (left := deadline - time.monotonic()) <= 0:
                raise self._timed_out()
            # In slices, because Windows delivers Ctrl-C only between waits.
            with contextlib.suppress(queue.Empty):
                return call.outcome.get(timeout=min(left, 0.5))
        return call.outcome.get()

    def _timed_out(self) -> DaemonError:
        tried = self._dispatcher.describe()
        if self._dispatcher.is_answered:
            return DaemonError(
                f"No batch came within {self._timeout:g} s from {tried}. A worker may be stuck on "
                "its disk: see `feeder status`, or raise `timeout`."
            )
        remedy = "Start one with `feeder serve CONFIG`, or check the address."
        if self._dispatcher.is_starting:
            remedy = "See its log, and allow it more time."
        return DaemonError(
            f"No daemon answered within {self._timeout:g} s. Tried {tried}. {remedy}"
        )

    def _post(self, item: PendingRequest | int | None) -> None:
        """A call to make, the id of one to cancel, or None to stop."""
        self._inbox.put(item)
        if item is None or threading.get_ident() != self._thread.ident:
            self.wake()

    def _run(self) -> None:
        with self._bell, self._clapper, contextlib.closing(self._dispatcher):
            try:
                again = math.inf
                while self._read_inbox():
                    self._dispatcher.receive(self._wait(again))
                    again = self.chore()
                self._failure = DaemonError("The Loader is closed. Make a new one.")
            except Exception as error:
                failure = DaemonError(f"The Loader's receiving thread failed: {error!r}")
                failure.__cause__ = error
                self._failure = failure

    def _wait(self, until: float) -> Container[object]:
        """Send what can be sent. Returns the sockets and descriptors that then ended the wait."""
        watches, due = self._dispatcher.send()
        due = min(due, until)
        wait = -1 if due == math.inf else math.ceil(max(due - time.monotonic(), 0) * 1000)
        bell = self._bell.fileno()
        stirred = dict(zmq.zmq_poll([(bell, READABLE), *watches], wait))
        if bell in stirred:
            self._bell.recv(4096)
        return stirred

    def _read_inbox(self) -> bool:
        while not self._inbox.empty():
            item = self._inbox.get()
            if item is None:
                return False
            if isinstance(item, PendingRequest):
                self._dispatcher.add(item)
            else:
                self._dispatcher.cancel(item)
        return True

"""Calls a user's function in a function process, or on the calling thread where it must."""

import copy
import errno
import itertools
import logging
import pickle
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from feeder._core.errors import FeederError, StorageUnavailableError
from feeder._core.user_code import UserCode
from feeder._functions.messages import ClipRequest, Failure, LoadRequest, Query, Reply, RunRequest
from feeder._functions.process import FunctionProcess, ProcessLostError, ProcessPool, TimeLimit
from feeder._functions.sources import Sources, read_sources

log = logging.getLogger("feeder")

T = TypeVar("T")

# A request takes no more calls once its arrays have this size, so that they stay in the cache.
_REQUEST_BYTES = 2**21

# Before any call has returned. It is shorter than a Loader's default timeout.
_FIRST_LIMIT = TimeLimit(quiet=240)
# Later, a call may be quiet for this many times the longest call so far, and at least this long.
_QUIET_FACTOR, _MIN_QUIET_SECONDS = 10, 30.0
_TOTAL_PER_QUIET = 8
_OUT_OF_RESOURCES = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN

_numbers = itertools.count()
_pools: WeakValueDictionary[Path, ProcessPool] = WeakValueDictionary()  # by the config's folder


class Call(NamedTuple):
    """The arguments of one call. The function's process reads from `clip` only what it needs."""

    arguments: tuple[object, ...]
    clip: object = None


class _CannotSendError(Exception):
    """A function cannot be run in another process, for the reason in the message."""


class UserFunction(UserCode):
    """A user's function that runs for every clip or batch, in a process of its own if it can."""

    def __init__(
        self, reference: str, arguments: Mapping[str, Any] | None, folder: Path, setting: str
    ) -> None:
        super().__init__(reference, arguments, folder, setting)
        self._number = next(_numbers)
        self._pool = _pools.setdefault(folder, ProcessPool())
        # The recipes' functions are short NumPy code, and import what only the daemon has loaded.
        self._runs_on_threads = reference.startswith("feeder.")
        self._sources: Sources = {}
        self._first_call_lock = threading.Lock()
        self._was_tried = threading.Event()
        self._has_lost_process = self._owns_device = False
        # The seconds of the longest call, by whether it was the first in its process.
        self._longest: dict[bool, float] = {}
        self._usual_queries: dict[Hashable, Sequence[Query]] = {}

    @cached_property
    def target(self) -> Any:
        target = super().target
        if not self._runs_on_threads:
            # Both at once, so that the store's keys describe the code that the processes get.
            self.source_version  # noqa: B018
            modules = self.reference.partition(":")[0], str(getattr(target, "__module__", ""))
            self._sources = read_sources({module.partition(".")[0] for module in modules})
        return target

    def on_device(self, device: str, processes: ProcessPool) -> "UserFunction":
        """A copy that gets this `device` argument, and that stays in its process even with a GPU.

        One thread at a time may use it. It runs the same source, whatever was edited since.
        """
        self.target  # noqa: B018
        other = copy.copy(self)
        other._arguments = {**self._arguments, "device": device}
        other._pool, other._owns_device, other._longest = processes, True, {}
        # If it has to run on threads, they share one instance.
        other._of_thread = cast(threading.local, SimpleNamespace())
        return other

    def run(
        self,
        caller: Callable[..., T],
        calls: Sequence[Call],
        blame: Callable[[int], AbstractContextManager[object]] = lambda _: nullcontext(),
        use: Hashable = None,
    ) -> list[T]:
        """Returns `caller(self, [clip,] *arguments)` for each call. `calls.py` has the callers.

        The first error is raised inside `blame(n)`, where n is the position of its call. Calls
        with the same `use` are expected to read the same things from their clips.
        """
        self.target  # noqa: B018
        results: list[Any] = []
        while (done := len(results)) < len(calls):
            if self._runs_on_threads:
                arguments, clip = calls[done]
                with blame(done):
                    results.append(caller(self, *([] if clip is None else [clip]), *arguments))
                continue
            usual = self._usual_queries.get(use, ())
            with closing(_Exchange(calls[done:], usual, self._pool)) as exchange:
                try:
                    reply = self._send(RunRequest(self._number, caller, exchange.calls), exchange)
                except ProcessLostError as error:
                    with blame(done + exchange.failed_call(error)):
                        raise exchange.nested_error or self._explain(error) from None
                results += reply.results
                if reply.failure:
                    with blame(len(results)):
                        raise exchange.to_error(reply.failure)
            self._usual_queries[use] = reply.usual_queries
        return results

    def _send(self, request: RunRequest, exchange: "_Exchange") -> Reply:
        """The reply is empty if the function has turned out to need the daemon's threads."""
        # Other threads wait for the very first call, so that a model is downloaded only once, and
        # only one process takes a GPU. A thread that holds a process must not: it could deadlock.
        if not self._was_tried.is_set() and not self._pool.held:
            with self._first_call_lock:
                if not self._was_tried.is_set():
                    try:
                        return self._send_or_retry(request, exchange)
                    finally:
                        self._was_tried.set()
        return self._send_or_retry(request, exchange)

    def _send_or_retry(self, request: RunRequest, exchange: "_Exchange") -> Reply:
        """A crash gets a second try, because the system or another function may be its cause."""
        try:
            return self._send_once(request, exchange)
        except ProcessLostError as error:
            self._has_lost_process = True
            if error.has_hung or exchange.nested_error:
                raise
            log.warning("%s %s. The call is tried again in a new process.", self.reference, error)
        return self._send_once(request, exchange)

    def _send_once(self, request: RunRequest, exchange: "_Exchange") -> Reply:
        if self._runs_on_threads:
            return Reply()
        try:
            with self._pool.lend() as process:
                is_first = self._number not in process.loaded
                reply = self._load(process) if is_first else Reply()
                if self._owns_device or not reply.uses_gpu:
                    reply = self._run_in(process, request, exchange, is_first)
                if reply.uses_gpu and not self._owns_device:
                    log.info(
                        "%s uses a GPU, so it runs on threads, which share the GPU", self.reference
                    )
                    self._runs_on_threads, process.is_reusable = True, False
                return reply
        except (_CannotSendError, OSError) as error:
            problem = f"{self.reference} cannot run in a process of its own: {error}"
            # It has run in a process before, so it can again. The daemon tries such a batch later.
            if self._longest and getattr(error, "errno", None) in _OUT_OF_RESOURCES:
                raise StorageUnavailableError(
                    f"{problem}. Lower `workers`, or raise the limits that `ulimit -a` shows."
                ) from None
            if self._has_lost_process:  # so it could crash the daemon
                raise FeederError(problem) from None
            log.warning("%s\nIt runs on the daemon's threads, which may be slower.", problem)
            self._runs_on_threads = True
            return Reply()

    def _load(self, process: FunctionProcess) -> Reply:
        if getattr(sys.modules.get(self.reference.partition(":")[0]), "__spec__", True) is None:
            raise _CannotSendError("Its module was created at run time.")
        try:
            arguments = pickle.dumps(self._arguments)
        except Exception as error:
            raise _CannotSendError(f"Its arguments cannot be pickled ({error}).") from None
        request = LoadRequest(
            *(self._number, self.reference, arguments, self._folder, self._setting),
            module_path=list(map(str, sys.path)),
            sources=self._sources,
        )
        try:
            reply = process.request(request, self.reference, self._time_limit(is_first=True))
        except ProcessLostError as error:
            if True in self._longest:  # it has worked in another process
                raise
            raise _CannotSendError(f"Importing it {error}.") from None
        if reply.failure:
            raise _CannotSendError(repr(reply.failure.cause or reply.failure.error))
        process.loaded.add(self._number)
        return reply

    def _run_in(
        self, process: FunctionProcess, request: RunRequest, exchange: "_Exchange", is_first: bool
    ) -> Reply:
        try:
            limit = self._time_limit(is_first)
            reply = process.request(request, self.reference, limit, exchange.answer)
        except ProcessLostError as error:
            if error.has_hung:
                self._longest.setdefault(is_first, 0)  # the next hang is found sooner
            raise
        if reply.results:
            self._longest[is_first] = max(self._longest.get(is_first, 0), reply.longest_seconds)
        if reply.sources:  # they include the modules that the function imports only when it runs
            self._sources = reply.sources | self._sources
        return reply

    def _time_limit(self, is_first: bool) -> TimeLimit:
        longest = self._longest.get(is_first, self._longest.get(True))
        if longest is None:
            return _FIRST_LIMIT
        quiet = max(_QUIET_FACTOR * longest, _MIN_QUIET_SECONDS)
        return TimeLimit(quiet, _TOTAL_PER_QUIET * quiet)

    def _explain(self, error: ProcessLostError) -> FeederError:
        stopped = ", so its process was stopped" if error.has_hung else ""
        message = f"{self.reference} {error}{stopped}."
        log.warning("%s A new process takes its place.", message)
        return FeederError(
            f"{message} The daemon's log may show where this happened. Correct the function, or "
            "make it raise `feeder.DataError` for such a clip."
        )


class _Exchange:
    """The calls that go into one request, and the daemon's answers about their clips."""

    def __init__(self, calls: Sequence[Call], usual: Sequence[Query], pool: ProcessPool) -> None:
        """Takes the first of `calls`, and answers the `usual` queries ahead for each."""
        self._clips = [call.clip for call in calls]
        self._pool = pool
        self._errors: list[Exception] = []
        # Set if a function whose result was asked for has lost the process that both were using.
        self.nested_error: Exception | None = None
        self._asking_call = 0
        self.calls: list[tuple[tuple[object, ...], dict[Query, object] | None]] = []
        nbytes = 0
        for arguments, clip in calls:
            answers = {query: self._read(clip, query) for query in usual}
            self.calls.append((arguments, None if clip is None else answers))
            values = (*arguments, *answers.values())
            nbytes += sum([each.nbytes for each in values if isinstance(each, np.ndarray)])
            if nbytes >= _REQUEST_BYTES or Failure in map(type, values):
                break

    def answer(self, request: ClipRequest) -> object:
        answer = self._read(self._clips[request.call_number], request.query)
        if (process := self._pool.held) and not process.is_alive:
            self._asking_call = request.call_number
            self.nested_error = self._errors[-1] if isinstance(answer, Failure) else None
        return answer

    def failed_call(self, error: ProcessLostError) -> int:
        return (
            self._asking_call if self.nested_error else min(error.call_number, len(self.calls) - 1)
        )

    def to_error(self, failure: Failure) -> BaseException:
        return failure.to_error() if failure.original is None else self._errors[failure.original]

    def close(self) -> None:
        """Drops the errors. Their tracebacks would keep the batch's memory until a collection."""
        self._errors.clear()
        self.nested_error = None

    def _read(self, clip: object, query: Query) -> object:
        """An error is the function's to handle, and matters only if it really asks."""
        try:
            value = getattr(clip, query[0])
            return value(*query[1:]) if callable(value) else value
        except Exception as error:
            self._errors.append(error)
            return Failure.of(error, original=len(self._errors) - 1)

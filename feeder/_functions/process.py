"""Starts, watches and stops the processes that run users' functions."""

import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing import connection
from pathlib import Path
from typing import NamedTuple

from feeder._core.child_process import ChildProcess
from feeder._functions.channel import DaemonChannel, SharedMemory
from feeder._functions.messages import ClipRequest, LoadRequest, Reply, RunRequest

log = logging.getLogger("feeder")

_CHECK_SECONDS = 1.0
_WARNING_SECONDS = 60
_EXIT_SECONDS = 2

_START_SCRIPT = "from feeder._functions.worker import main; main({pipe}, {memory})"


class TimeLimit(NamedTuple):
    """The seconds after which a call counts as hung."""

    quiet: float  # in which its process has not read, written or taken new memory
    total: float = math.inf


class ProcessLostError(Exception):
    """A function process has ended during a call, or was stopped because the call hung."""

    def __init__(self, what: str, call_number: int, has_hung: bool) -> None:
        super().__init__(what)
        self.call_number = call_number
        self.has_hung = has_hung


class FunctionProcess:
    """The daemon's handle on one function process. One thread at a time may use it."""

    def __init__(self) -> None:
        self.loaded: set[int] = set()  # the numbers of the functions that it has imported
        self.is_reusable = True
        memory = SharedMemory()
        pipe, their_pipe = connection.Pipe()
        handles = [their_pipe.fileno()] + [memory.handle] * (sys.platform != "win32")
        with closing(their_pipe):
            script = _START_SCRIPT.format(pipe=their_pipe.fileno(), memory=memory.handle)
            self._child = ChildProcess(script, handles)
        self._popen = self._child.popen
        self.channel = DaemonChannel(pipe, memory)

    @property
    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def request(
        self,
        request: LoadRequest | RunRequest,
        name: str,
        limit: TimeLimit,
        answer: Callable[[ClipRequest], object] = lambda _: None,
    ) -> Reply:
        """Sends a request, and answers the process's own requests until it replies."""
        channel, memory = self.channel, self.channel.memory
        watchdog = _Watchdog(self._popen.pid, name, limit)
        memory.call_number = 0
        try:
            channel.send(request)
            while True:
                has_message = channel.pipe.poll(_CHECK_SECONDS)
                if not has_message and not self.is_alive:
                    raise EOFError  # a child of the process holds the pipe open
                if has_message:
                    if isinstance(message := channel.receive(), Reply):
                        return message
                    channel.send(answer(message))
                if watchdog.has_expired(memory.call_number, is_asking=has_message):
                    self._kill(print_stack=True)
                    what = f"has not returned after {watchdog.seconds:.0f} s"
                    raise ProcessLostError(what, memory.call_number, has_hung=True)
        except (EOFError, OSError):
            self.close()
            what = self._child.describe_exit()
            raise ProcessLostError(what, memory.call_number, has_hung=False) from None
        except BaseException:
            self._kill()
            raise

    def close(self) -> None:
        """Lets the process exit by itself, so that it flushes its files, and kills the rest."""
        self.channel.pipe.close()
        self._child.stop(_EXIT_SECONDS)

    def _kill(self, print_stack: bool = False) -> None:
        if print_stack:
            self._child.kill_with_stack()
        else:
            self._popen.kill()
        self.close()


class ProcessPool:
    """Lends function processes to threads, and starts one whenever all are in use.

    So there are no more of them than worker threads. Each can run all functions of a config.
    """

    def __init__(self) -> None:
        self._idle: list[FunctionProcess] = []
        self._of_thread = threading.local()
        weakref.finalize(self, _close_all, self._idle, os.getpid())  # also when Python exits

    @property
    def held(self) -> FunctionProcess | None:
        """The process that this thread is using."""
        return getattr(self._of_thread, "process", None)

    @contextmanager
    def lend(self) -> Iterator[FunctionProcess]:
        """A function that reads another's result waits for it, so both share one process."""
        if (outer := self.held) and outer.is_alive:
            yield outer
            return
        process = self._of_thread.process = self._take()
        try:
            yield process
        finally:
            self._of_thread.process = outer
            process.channel.forget_sent_arrays()
            if process.is_reusable and process.is_alive:
                self._idle.append(process)
            else:
                process.close()

    def _take(self) -> FunctionProcess:
        with suppress(IndexError):
            while not (process := self._idle.pop()).is_alive:
                process.close()
            return process
        return FunctionProcess()


class _Watchdog:
    """Decides whether the call that a process is making has hung."""

    def __init__(self, pid: int, name: str, limit: TimeLimit) -> None:
        self._pid = pid
        self._name = name
        self._limit = limit
        self._checked_at = time.monotonic()
        self._call_number = 0
        self._activity: int | None = None
        self._quiet_seconds = self.seconds = 0.0

    def has_expired(self, call_number: int, is_asking: bool) -> bool:
        """A call that `is_asking` the daemon is not loading anything, whatever it reads."""
        if (elapsed := time.monotonic() - self._checked_at) < _CHECK_SECONDS:
            return False
        self._checked_at += elapsed
        if call_number != self._call_number:
            self._call_number, self._quiet_seconds, self.seconds = call_number, 0, 0
        # A longer gap is the daemon's: it was suspended, or was busy with an answer.
        elapsed = min(elapsed, 2 * _CHECK_SECONDS)
        if self.seconds < _WARNING_SECONDS <= self.seconds + elapsed:
            log.warning("%s has been busy with one call for %d s", self._name, _WARNING_SECONDS)
        before, self._activity = self._activity, _activity(self._pid)
        is_active = not is_asking and (self._activity is None or self._activity != before)
        self._quiet_seconds = 0 if is_active else self._quiet_seconds + elapsed
        self.seconds += elapsed
        return self._quiet_seconds >= self._limit.quiet or self.seconds >= self._limit.total


def _activity(pid: int) -> int | None:
    """A number that changes while a process or its children read, write or take new memory.

    Loading a model does those, and a deadlock or a simple endless loop does not. The result is
    None if the system does not tell.
    """
    folder = Path(f"/proc/{pid}")
    try:
        page_faults = (folder / "stat").read_bytes().rpartition(b")")[2].split()[7:11]
        transferred = (folder / "io").read_bytes().split()[1::2]
    except OSError:
        return None
    children: list[str] = []
    with suppress(OSError):
        children = [c for file in folder.glob("task/*/children") for c in file.read_text().split()]
    return sum(map(int, page_faults + transferred)) + sum(_activity(int(c)) or 0 for c in children)


def _close_all(processes: list[FunctionProcess], owner: int) -> None:
    if os.getpid() != owner:  # a function on a thread has forked the daemon
        return
    for process in processes:
        process.channel.pipe.close()  # so that all exit at the same time
    for process in processes:
        process.close()

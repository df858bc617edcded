"""Starts Python processes that end as soon as their parent has ended, in whatever way.

Not `multiprocessing`: a fork of the threaded daemon is unsafe, and its other ways to start a
process import the daemon's main module, with Numba.
"""

import faulthandler
import io
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from multiprocessing import connection
from typing import Any

log = logging.getLogger("feeder")

# Schedulers send these to every process of a job, to tell the trainer that its time is nearly up.
_WARNING_SIGNALS = () if sys.platform == "win32" else (signal.SIGUSR1, signal.SIGUSR2)

_PROLOGUE = """\
import sys
sys.path[:], sys.argv[1:] = sys.argv[1:], []
from feeder._core.child_process import set_up_child
set_up_child({lifeline}, {log_level})
"""


class ChildProcess:
    """A process that runs the Python source `script`, and inherits the open `handles`.

    In a group of its own, it does not get Ctrl-C, and can be killed with its children.
    """

    def __init__(self, script: str, handles: Sequence[int]) -> None:
        # Nothing is ever written to this pipe. The child ends when it closes.
        their_lifeline, self._lifeline = connection.Pipe(duplex=False)
        lifeline = their_lifeline.fileno()
        handles = [*handles, lifeline]
        options: dict[str, Any]
        if sys.platform == "win32":
            for handle in handles:
                os.set_handle_inheritable(handle, True)
            startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
            options = {"startupinfo": startup, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        else:
            options = {"pass_fds": handles, "start_new_session": True}
        # A command redirects `sys.stdout` when its report must be all that is printed there.
        stdout = None if sys.stdout is sys.__stdout__ else sys.__stderr__
        prologue = _PROLOGUE.format(lifeline=lifeline, log_level=log.getEffectiveLevel())
        command = [sys.executable, "-c", prologue + script, *map(str, sys.path)]
        with closing(their_lifeline), warning_signals_blocked():
            self.popen = subprocess.Popen(command, stdout=stdout, **options)

    def stop(self, grace_seconds: float = 0) -> None:
        """Gives the process time to exit by itself, and then kills it and its children."""
        if self._lifeline.closed:
            return
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(grace_seconds)
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.kill()
        self.popen.wait()
        self._lifeline.close()

    def kill_with_stack(self) -> None:
        """Kills the process. Where the system allows it, it first prints its Python stack."""
        if sys.platform == "win32":
            self.popen.kill()
        else:
            self.popen.send_signal(signal.SIGVTALRM)

    def describe_exit(self) -> str:
        """Returns words such as "crashed its process with SIGSEGV"."""
        if (status := self.popen.returncode) < 0:
            with suppress(ValueError):
                name = signal.Signals(-status).name
                hint = ", which the system sends when memory runs out" if name == "SIGKILL" else ""
                return f"crashed its process with {name}{hint}"
        return f"ended its process with status {status}"


@contextmanager
def warning_signals_blocked() -> Iterator[None]:
    """A process that starts in this block is safe until it calls `ignore_warning_signals`.

    It inherits the mask of this thread. The handlers of this process stay as they are.
    """
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _WARNING_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_warning_signals() -> None:
    """Makes this process, and all that it starts, ignore them unless it has its own handler."""
    if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
        for number in _WARNING_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _WARNING_SIGNALS)


def kill_group_when_closed(pipe: int) -> None:
    """On Linux, has the kernel kill this process's group when the pipe is closed or written to.

    So this works while a C function holds the GIL. PR_SET_PDEATHSIG would not do: it fires when
    the thread that started us ends. The caller must still notice a pipe that has closed already.
    """
    if sys.platform == "linux" and os.getpgrp() == os.getpid():
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def set_up_child(lifeline: int, log_level: int) -> None:
    ignore_warning_signals()
    _end_when_closed(open_pipe(lifeline))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # or a crash would lose the last prints
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(log_level)
    if sys.stderr:
        # These print the stack when the process crashes, and when it is stopped for hanging.
        faulthandler.enable()
        if sys.platform != "win32":
            # Hardly anything else uses this signal, and it ends a process without a core dump.
            faulthandler.register(signal.SIGVTALRM, chain=True)


def open_pipe(handle: int) -> Any:
    """Opens an inherited end of a `multiprocessing.Pipe`, whose class differs between platforms."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        return connection.PipeConnection(handle)
    os.set_inheritable(handle, False)
    return connection.Connection(handle)


def _end_when_closed(lifeline: Any) -> None:
    """Ends this process, and those that it starts, as soon as the pipe has closed."""

    def wait_and_exit() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    kill_group_when_closed(lifeline.fileno())
    threading.Thread(target=wait_and_exit, daemon=True).start()

"""Stops a process on SIGTERM or Ctrl-C, on any platform, even if its threads hang in the kernel."""

import asyncio
import contextlib
import ctypes
import logging
import os
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from feeder._core.once import once
from feeder._core.waits import logging_waits, long_waits

log = logging.getLogger("feeder")

_SIGNALS = signal.SIGINT, signal.SIGTERM
# After a signal, a process has the first time to end by itself if it hangs on a file, and
# otherwise the second.
_GRACE_SECONDS, _MAX_GRACE_SECONDS = 3, 20
_SIGSET_BYTES = 128


class _Watchdog:
    """A thread that ends the process when the main thread has not done so after a signal.

    Python runs its handlers only on the main thread, and waits for pool threads as it exits.
    Any of those may hang on a dead disk.
    """

    def __init__(self) -> None:
        self.exit_status = 0
        self.on_signal: Callable[[], object] = lambda: None
        self.wait_log = contextlib.ExitStack()
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno())
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._reader, selectors.EVENT_READ)
        if (pending := _open_pending_signals()) >= 0:
            self._selector.register(pending, selectors.EVENT_READ)
        threading.Thread(target=self._run, name="feeder-signals", daemon=True).start()

    def _run(self) -> None:
        while not any(self._is_stop(key.fileobj) for key, _ in self._selector.select()):
            pass
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.on_signal()
        time.sleep(_GRACE_SECONDS)
        if not long_waits():
            time.sleep(_MAX_GRACE_SECONDS - _GRACE_SECONDS)
        os._exit(self.exit_status)  # without a message, as the log may be on that disk too

    def _is_stop(self, ready: object) -> bool:
        return ready is not self._reader or not set(_SIGNALS).isdisjoint(self._reader.recv(64))


_watchdog = once(_Watchdog)


def _open_pending_signals() -> int:
    """Returns a descriptor that is readable while a stop signal is undelivered, or else -1.

    Linux gives a signal to the main thread even while that waits for NFS, and then no handler runs.
    """
    if sys.platform != "linux":
        return -1
    libc, signals = ctypes.CDLL(None), ctypes.create_string_buffer(_SIGSET_BYTES)
    for number in _SIGNALS:
        libc.sigaddset(signals, int(number))
    return int(libc.signalfd(-1, signals, os.O_CLOEXEC))


def watch_process(exit_status: int) -> None:
    """From now on, a file that hangs is logged, and cannot keep a signal from ending the process.

    Call it on the main thread.
    """
    watchdog = _watchdog()
    watchdog.exit_status = exit_status
    watchdog.wait_log.close()
    watchdog.wait_log.enter_context(logging_waits())


@contextlib.contextmanager
def stopped_by_signals() -> Iterator[None]:
    """Leaves the `with` block quietly on SIGTERM or Ctrl-C. The process must then exit."""
    if threading.current_thread() is threading.main_thread():
        watch_process(exit_status=0)
        for number in _SIGNALS:
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        # Python waits for pool threads as it exits, and one may be stuck on a dead disk.
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()
        log.info("Stopped")


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    """Runs `main` until it ends or a signal comes, on a loop that can watch sockets on Windows."""
    with contextlib.closing(asyncio.SelectorEventLoop()) as loop:
        if threading.current_thread() is threading.main_thread():
            _cancel_tasks_on_signal(loop)
        try:
            loop.run_until_complete(main)
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            tasks = _cancel_tasks(loop)
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks))


def _cancel_tasks_on_signal(loop: asyncio.AbstractEventLoop) -> None:
    """Cancels the loop's tasks on a signal, between callbacks, whichever thread receives it."""
    watchdog = _watchdog()
    # From now on the request handler logs the waits, so that an idle daemon never wakes.
    watchdog.wait_log.close()
    watchdog.on_signal = lambda: loop.call_soon_threadsafe(_cancel_tasks, loop)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)


def _cancel_tasks(loop: asyncio.AbstractEventLoop) -> set[asyncio.Task[Any]]:
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    return tasks

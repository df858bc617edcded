"""Runs an event loop until SIGTERM or Ctrl-C stops it, on any platform."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Coroutine, Iterator
from typing import Any

log = logging.getLogger("feeder")

_GRACE_SECONDS = 3


@contextlib.contextmanager
def stopped_by_signals() -> Iterator[None]:
    """Leaves the `with` block quietly on SIGTERM or Ctrl-C. The process must then exit."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        log.info("Stopped")
        # Python waits for pool threads as it exits, and one may be stuck on a dead disk.
        watchdog = threading.Timer(_GRACE_SECONDS, os._exit, [0])
        watchdog.daemon = True
        watchdog.start()


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    """Runs `main` until it ends or a signal comes, on a loop that can watch sockets on Windows."""
    with contextlib.closing(asyncio.SelectorEventLoop()) as loop, _cancel_tasks_on_signal(loop):
        try:
            loop.run_until_complete(main)
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            tasks = _cancel_tasks(loop)
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks))


@contextlib.contextmanager
def _cancel_tasks_on_signal(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Cancels the loop's tasks on a signal, between callbacks, whichever thread receives it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()

    def stop() -> None:
        if {signal.SIGINT, signal.SIGTERM}.intersection(reader.recv(64)):
            loop.remove_reader(reader)
            _cancel_tasks(loop)

    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        loop.add_reader(reader, stop)
        try:
            yield
        finally:
            signal.set_wakeup_fd(-1)


def _cancel_tasks(loop: asyncio.AbstractEventLoop) -> set[asyncio.Task[Any]]:
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    return tasks

"""Keeps a trainer's long waits visible, and open to Ctrl-C."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from feeder._core.errors import DaemonError

log = logging.getLogger("feeder")

T = TypeVar("T")

STEP_SECONDS = 0.5  # Each wait is short, because Windows delivers Ctrl-C only between waits.
_FIRST_WARNING_SECONDS, _MAX_WARNING_SECONDS = 30.0, 600.0


class WaitLog:
    """Logs what one wait is for, after half a minute and then less and less often."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._warn_after = _FIRST_WARNING_SECONDS

    def update(self, describe: Callable[[], str]) -> None:
        if (seconds := time.monotonic() - self._began) >= self._warn_after:
            self._warn_after = seconds + min(seconds, _MAX_WARNING_SECONDS)
            log.warning("The Loader has waited %.0f s for %s", seconds, describe())


def call_with_deadline(function: Callable[[], T], timeout: float, waits_for: str) -> T:
    """Call a function that may block in C code. It runs on a thread, which is left if it hangs."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    deadline, wait_log = time.monotonic() + timeout, WaitLog()
    threading.Thread(target=run, name="feeder-call", daemon=True).start()
    while not wait([future], min(timeout, STEP_SECONDS)).done:
        if time.monotonic() >= deadline:
            raise DaemonError(f"No answer came within {timeout:g} s from {waits_for}")
        wait_log.update(lambda: waits_for)
    return future.result()

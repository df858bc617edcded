"""Records which file each thread is waiting for, so that a call that hangs can be reported.

A thread cannot be taken out of a system call, so such a call has no deadline.
"""

import logging
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from threading import get_ident
from time import monotonic
from typing import NamedTuple

log = logging.getLogger("feeder")

LONG_SECONDS = 2.0  # a healthy disk answers one call in much less
CHECK_SECONDS = 0.5
FIRST_WARNING_SECONDS, _WARNING_SECONDS = 5, 60
_MAX_WARNINGS = 3  # at a time

_waits: dict["FileWait", tuple[int, float]] = {}  # the thread and the start of each
_warned_at: dict[str, float] = {}


class FileWait:
    """A `with` block that may hang on a file. It can be used again, by one thread at a time.

    `path` may be a function, which another thread calls once the block has taken long. That
    returns None if no file is the cause.
    """

    __slots__ = ("path",)

    def __init__(self, path: str | Callable[[], str | None]) -> None:
        self.path = path

    def __enter__(self) -> None:
        _waits[self] = get_ident(), monotonic()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        del _waits[self]


class LongWait(NamedTuple):
    """A call that has not returned for `LONG_SECONDS` or more."""

    path: str
    seconds: float
    thread: int

    def __str__(self) -> str:
        return f"The file {self.path} has not answered for {self.seconds:,.0f} s."


def long_waits(threads: Container[int | None] | None = None) -> list[LongWait]:
    """Returns the long waits of all threads or of the given ones, the longest first."""
    found, now = [], monotonic()
    for wait, (thread, since) in _waits.copy().items():
        is_wanted = now - since >= LONG_SECONDS and (threads is None or thread in threads)
        if is_wanted and (path := wait.path() if callable(wait.path) else wait.path):
            found.append(LongWait(path, now - since, thread))
    return sorted(found, key=lambda wait: -wait.seconds)


def one_for_each_file(waits: Iterable[LongWait]) -> list[LongWait]:
    """Returns the longest wait for each file, the longest first."""
    longest: dict[str, LongWait] = {}
    for wait in sorted(waits, key=lambda wait: -wait.seconds):
        longest.setdefault(wait.path, wait)
    return list(longest.values())


def log_waits(waits: Iterable[LongWait]) -> None:
    """Warns about the files that have hung longest, at most once a minute for each."""
    now = monotonic()
    for path, at in _warned_at.copy().items():
        if now > at + _WARNING_SECONDS:
            _warned_at.pop(path, None)
    for wait in one_for_each_file(waits)[:_MAX_WARNINGS]:
        if wait.seconds >= FIRST_WARNING_SECONDS and wait.path not in _warned_at:
            _warned_at[wait.path] = now
            log.warning("Waiting for storage. %s Check its disk, mount or object store.", wait)


@contextmanager
def logging_waits() -> Iterator[None]:
    """Has another thread log this process's long waits, until the block ends."""
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(CHECK_SECONDS):
            log_waits(long_waits())

    threading.Thread(target=watch, name="feeder-waits", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()

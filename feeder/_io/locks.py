"""File locks that say what they wait for, and who holds them.

The holder writes its host and process id into a file beside the lock. The lock file itself cannot
hold them, because older versions of filelock empty it at every try.
"""

import errno
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from feeder._core.errors import StorageUnavailableError

log = logging.getLogger("feeder")

QUIET_SECONDS = 3.0
_REMINDER_SECONDS = 60.0

_is_stopping = threading.Event()


def acquire(path: Path, purpose: str) -> FileLock:
    """Wait for the lock at `path`, and return it for `release`. Raises `OSError`.

    `purpose` completes "waiting to". The lock is released if the process dies.
    """
    lock, began = FileLock(path), time.monotonic()
    next_message = 0.0
    path.parent.mkdir(parents=True, exist_ok=True)
    while not _try_to_acquire(lock):
        waited = time.monotonic() - began
        state = f"{waited:.0f} s to {purpose}: {_holder(path)} holds the lock {path}"
        if _is_stopping.is_set():
            raise StorageUnavailableError(f"Stopped after waiting {state}.")
        if waited >= next_message:
            next_message = waited + _REMINDER_SECONDS
            log.warning("Waiting for %s. If that process is stuck, stop it.", state)
    with suppress(OSError):
        _holder_file(path).write_text(f"process {os.getpid()} on {socket.gethostname()}", "utf-8")
    return lock


def release(lock: FileLock) -> None:
    with suppress(OSError):
        _holder_file(Path(lock.lock_file)).unlink()
    lock.release()


@contextmanager
def giving_up() -> Iterator[None]:
    """Inside the block, a long wait in any thread raises. Ctrl-C reaches only the main thread."""
    _is_stopping.set()
    try:
        yield
    finally:
        _is_stopping.clear()


def _try_to_acquire(lock: FileLock) -> bool:
    try:
        lock.acquire(QUIET_SECONDS)
    except Timeout:
        return False
    except NotImplementedError:
        raise OSError(errno.ENOSYS, "its file system has no locks") from None
    return True


def _holder(path: Path) -> str:
    with suppress(OSError):
        if holder := _holder_file(path).read_text("utf-8", "replace"):
            return holder
    return "an unknown process"


def _holder_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.holder")

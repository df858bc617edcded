"""Starts a daemon for one trial, from the user's config.

It listens on a free loopback port and caches no sent batches, so that every batch is really built.
"""

import contextlib
import logging
import multiprocessing
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feeder._config.config import load_config
from feeder._core.errors import DaemonError, FeederError
from feeder._core.keys import DEFAULT_CLIENT, KeyFile, client_keys, make_keys
from feeder._server.daemon import run_daemon
from feeder._server.signals import stopped_by_signals
from feeder._wire.frames import error_from_reply, error_reply
from feeder._wire.messages import ErrorReply

_GRACE_SECONDS = 5


@dataclass(frozen=True)
class BenchmarkDaemon:
    """A daemon subprocess that `feeder bench` has started in order to measure it."""

    address: str
    keys: KeyFile | None
    process: multiprocessing.process.BaseProcess

    def check_alive(self) -> None:
        if not self.process.is_alive():
            raise _ended_error(self.process)

    def disk_bytes(self) -> int | None:
        """Returns how much it and its children have read from outside the page cache, on Linux."""
        with contextlib.suppress(OSError):
            tasks = Path(f"/proc/{self.process.pid}/task").glob("*/children")
            children = [pid for task in tasks for pid in task.read_text().split()]
            texts = (Path(f"/proc/{pid}/io").read_text() for pid in (self.process.pid, *children))
            counts = re.findall(r"^read_bytes: (\d+)", "".join(texts), re.MULTILINE)
            return sum(map(int, counts)) if counts else None
        return None


@contextlib.contextmanager
def start_trial_daemon(
    config: Path, *, workers: int, shared_memory: bool, encrypted: bool
) -> Iterator[BenchmarkDaemon]:
    with contextlib.ExitStack() as stack:
        folder = keys = None
        if encrypted:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="feeder-"))
            make_keys(Path(folder), [DEFAULT_CLIENT])
            keys = client_keys(Path(folder))
        overrides = {
            "bind": "tcp://127.0.0.1:*",
            "workers": workers,
            "shared_memory": shared_memory,
            "keys": folder,
            "metrics": None,
        }
        context = multiprocessing.get_context("spawn")
        parent_end, child_end = context.Pipe()
        process = context.Process(target=_serve, args=(config, overrides, child_end))
        with child_end:
            process.start()
        try:
            try:
                address_or_error = parent_end.recv()
            except EOFError:
                process.join()
                raise _ended_error(process) from None
            if isinstance(address_or_error, ErrorReply):
                raise error_from_reply(address_or_error)
            yield BenchmarkDaemon(address_or_error, keys, process)
        finally:
            parent_end.close()
            process.join(_GRACE_SECONDS)
            process.kill()
            process.join()


def _ended_error(process: multiprocessing.process.BaseProcess) -> DaemonError:
    return DaemonError(
        f"The daemon under test ended with status {process.exitcode}. Its messages are above. "
        "Status -9 usually means that memory ran out; in that case, lower `queue_mb` under "
        "[server]."
    )


def _serve(config: Path, overrides: dict[str, Any], pipe: Any) -> None:
    """Runs in the subprocess, and sends the daemon's address or an error through the pipe."""
    os.dup2(2, 1)  # what a user's function prints must not end up in the report
    logging.getLogger("feeder").setLevel(logging.ERROR)  # or every trial would repeat each warning
    threading.Thread(target=_exit_with_parent, args=[pipe], daemon=True).start()
    try:
        with stopped_by_signals():
            settings = load_config(config).with_server(**overrides)
            run_daemon(settings, cache_sent=False, on_ready=pipe.send)
    except FeederError as error:
        pipe.send(error_reply(0, error))


def _exit_with_parent(pipe: Any) -> None:
    """Waits for the pipe to close, which the system does even if the parent is killed."""
    with contextlib.suppress(OSError):
        pipe.poll(None)
    os._exit(0)

"""Starts and stops the daemon that a Loader runs for itself when it is given settings."""

import json
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import zmq

from feeder._client.distributed import find_host_ranks
from feeder._core.child_process import warning_signals_blocked
from feeder._core.cores import cores_per_rank
from feeder._core.endpoints import Endpoint
from feeder._core.errors import DaemonError
from feeder._wire.frames import error_from_reply
from feeder._wire.messages import ErrorReply

_START_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[1:]; from feeder._server.private import main; main()"
)
_HAS_SOCKETS_WITHOUT_FILES = sys.platform == "linux"
_QUIET_SECONDS = 30
_STARTING = (
    "Waiting for the Loader's private daemon (process %d) to load its settings, your modules and "
    "the corpora. It logs any file or lock that it is waiting for."
)

log = logging.getLogger("feeder")

_running: "weakref.WeakSet[subprocess.Popen[bytes]]" = weakref.WeakSet()


class PrivateDaemon:
    """A daemon subprocess that serves one Loader, and ends when the trainer's process does.

    It reads its settings from a pipe and exits when that pipe closes, so it also ends if the
    trainer is killed.
    """

    def __init__(self, settings: str | Mapping[str, Any], folder: Path) -> None:
        """`settings` is a config file, or its values, whose paths are relative to `folder`."""
        self._host_ranks = find_host_ranks()
        self._has_exited = False  # set once `check` has reported it
        address = _choose_address()
        self._socket_file = Endpoint.parse(address).file
        setup = {
            "address": address,
            "settings": settings,
            "folder": str(folder),
            "ranks_on_host": self._host_ranks.total,
            "cores": cores_per_rank(*self._host_ranks),
        }
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        with warning_signals_blocked():
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", _START_SCRIPT, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=environment,
                # Ctrl-C must reach only the trainer, which may want one more batch or a checkpoint.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        _running.add(process)
        assert process.stdin
        assert process.stdout
        reminder = threading.Timer(_QUIET_SECONDS, log.warning, [_STARTING, process.pid])
        reminder.start()
        try:
            with process.stdout:
                process.stdin.write(json.dumps(setup).encode() + b"\n")
                line = process.stdout.readline()
            if not line:
                raise self._exit_error(process.wait())
            reply = msgspec.json.decode(line, type=str | ErrorReply)
            if isinstance(reply, ErrorReply):
                raise error_from_reply(reply)
        except BaseException:
            self.close()
            raise
        finally:
            reminder.cancel()
        self.address: str = reply

    @property
    def has_failed(self) -> bool:
        """Whether it must be replaced: it has exited, or a new connection could not reach it."""
        return self._has_exited or bool(self._socket_file and not self._socket_file.exists())

    @property
    def has_wrong_host_share(self) -> bool:
        """Whether the number of ranks on this host has changed since the daemon started.

        Each rank's daemon takes an equal share of the host's cores and memory.
        """
        return self._host_ranks != find_host_ranks()

    def check(self) -> None:
        """Raise `DaemonError` if the daemon has exited."""
        if (status := self._process.poll()) is not None:
            self._has_exited = True
            raise self._exit_error(status)

    def close(self) -> None:
        _close_pipe(self._process)
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        # A daemon that was killed has left its socket's folder behind.
        if self._socket_file:
            shutil.rmtree(self._socket_file.parent, ignore_errors=True)

    def _exit_error(self, status: int) -> DaemonError:
        return DaemonError(
            f"The Loader's private daemon ended with status {status}. Its messages are above. "
            "Status -9 usually means that memory ran out; in that case, lower `queue_mb` under "
            "[server]."
        )


def _choose_address() -> str:
    """Return an address for the daemon. Where possible, only this user can connect to it."""
    if zmq.has("ipc") and sys.platform != "win32":
        if _HAS_SOCKETS_WITHOUT_FILES:  # so a full or cleaned temporary folder does not matter
            return f"ipc://@feeder-private-{secrets.token_hex(16)}"
        with suppress(OSError):
            path = Path(tempfile.mkdtemp(prefix="feeder-"), "socket")  # only its owner can enter
            if len(bytes(path)) < zmq.IPC_PATH_MAX_LEN:
                return f"ipc://{path}"
            path.parent.rmdir()
    return "tcp://127.0.0.1:*"


def _close_pipe(process: "subprocess.Popen[bytes]") -> None:
    if process.stdin:
        process.stdin.close()


def _close_pipes_after_fork() -> None:
    """A forked child's copy of the pipe would keep the daemon alive after the trainer ends."""
    for process in list(_running):
        _close_pipe(process)
        process.returncode = 0  # it is the parent's child, so this process must not wait for it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_pipes_after_fork)

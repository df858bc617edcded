"""A daemon of the trainer's own, in a subprocess."""

import json
import os
import shutil
import subprocess
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from feeder._client.distributed import ranks_on_host
from feeder._core.endpoints import Endpoint
from feeder._core.errors import DaemonError
from feeder._wire.frames import error_of
from feeder._wire.messages import ErrorReply

_START = "import sys; sys.path[:] = sys.argv[1:]; from feeder._server.private import main; main()"

_running: "weakref.WeakSet[subprocess.Popen[bytes]]" = weakref.WeakSet()


class PrivateDaemon:
    def __init__(self, settings: str | Mapping[str, Any], folder: Path) -> None:
        """`settings` is a config file, or its values with paths that start from `folder`."""
        self.address = ""
        self._ranks_on_host = ranks_on_host()
        self.has_failed = False  # and has been reported
        order = {"settings": settings, "folder": str(folder), "ranks_on_host": self._ranks_on_host}
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        self._process = process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=environment,
            # Ctrl-C is for the trainer, which may want one more batch or a checkpoint.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        _running.add(process)
        assert process.stdin
        assert process.stdout
        try:
            with process.stdout:
                process.stdin.write(json.dumps(order).encode() + b"\n")
                line = process.stdout.readline()
            if not line:
                raise self._ended(process.wait())
            answer = msgspec.json.decode(line, type=str | ErrorReply)
            if isinstance(answer, ErrorReply):
                raise error_of(answer)
        except BaseException:
            self.close()
            raise
        self.address = answer

    @property
    def has_wrong_share(self) -> bool:
        """Whether a launcher has changed the number of ranks that it shares the host with."""
        return self._ranks_on_host != ranks_on_host()

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            self.has_failed = True
            raise self._ended(status)

    def close(self) -> None:
        _hang_up(self._process)
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        # A daemon that was killed has left its socket's folder behind.
        if self.address and (path := Endpoint.parse(self.address).path):
            shutil.rmtree(Path(path).parent, ignore_errors=True)

    def _ended(self, status: int) -> DaemonError:
        return DaemonError(
            f"The Loader's private daemon ended with status {status}. Its messages are above; "
            "if the system killed it (-9), lower `queue_mb` under [server]."
        )


def _hang_up(process: "subprocess.Popen[bytes]") -> None:
    if process.stdin:
        process.stdin.close()


def _disown_all() -> None:
    """A forked child's copy of the pipe would keep the daemon alive after the trainer."""
    for process in list(_running):
        _hang_up(process)
        process.returncode = 0  # not this process's child to wait for


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)

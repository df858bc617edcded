"""A daemon for one trial: the config's own, on a free loopback port, keeping no batch."""

import contextlib
import logging
import multiprocessing
import os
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
from feeder._wire.frames import error_of, error_reply
from feeder._wire.messages import ErrorReply

_GRACE_SECONDS = 5


@dataclass(frozen=True)
class TrialDaemon:
    address: str
    keys: KeyFile | None
    process: multiprocessing.process.BaseProcess

    def check(self) -> None:
        if not self.process.is_alive():
            raise _ended(self.process)

    def disk_bytes(self) -> int | None:
        """What it has read that the page cache did not hold. Only Linux tells."""
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{self.process.pid}/io").read_text().splitlines():
                if line.startswith("read_bytes:"):
                    return int(line.split()[1])
        return None


@contextlib.contextmanager
def trial_daemon(
    config: Path, *, workers: int, shared_memory: bool, encrypted: bool
) -> Iterator[TrialDaemon]:
    with contextlib.ExitStack() as stack:
        folder = keys = None
        if encrypted:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="feeder-"))
            make_keys(Path(folder), [DEFAULT_CLIENT])
            keys = client_keys(Path(folder))
        changes = {
            "bind": "tcp://127.0.0.1:*",
            "workers": workers,
            "shared_memory": shared_memory,
            "keys": folder,
            "metrics": None,
        }
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(config, changes, theirs))
        with theirs:
            process.start()
        try:
            try:
                answer = ours.recv()
            except EOFError:
                process.join()
                raise _ended(process) from None
            if isinstance(answer, ErrorReply):
                raise error_of(answer)
            yield TrialDaemon(answer, keys, process)
        finally:
            ours.close()
            process.join(_GRACE_SECONDS)
            process.kill()
            process.join()


def _ended(process: multiprocessing.process.BaseProcess) -> DaemonError:
    return DaemonError(
        f"The daemon under test ended with status {process.exitcode}. Its messages are above; "
        "if the system killed it (-9), lower `queue_mb` under [server]."
    )


def _serve(config: Path, changes: dict[str, Any], pipe: Any) -> None:
    os.dup2(2, 1)  # a user's function may print, and must not spoil the report
    logging.getLogger("feeder").setLevel(logging.ERROR)  # or every trial would repeat each warning
    threading.Thread(target=_end_with_parent, args=[pipe], daemon=True).start()
    try:
        with stopped_by_signals():
            settings = load_config(config).with_server(**changes)
            run_daemon(settings, keep_sent=False, on_ready=pipe.send)
    except FeederError as error:
        pipe.send(error_reply(0, error))


def _end_with_parent(pipe: Any) -> None:
    """The system closes the pipe however the parent ends."""
    with contextlib.suppress(OSError):
        pipe.poll(None)
    os._exit(0)

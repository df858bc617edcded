"""The entry point of the private daemon that a Loader starts for itself.

It reads its options as one line of JSON, and answers with one line: its address, or an error reply.
It exits when its standard input closes, which happens however the trainer ends.
"""

import json
import logging
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import zmq

from feeder._config.config import load_config, parse_config
from feeder._core.errors import FeederError
from feeder._server.daemon import run_daemon
from feeder._server.signals import stopped_by_signals
from feeder._wire.frames import error_reply


def main() -> None:
    options = json.loads(sys.stdin.buffer.readline())
    # On Windows, a thread that waits on descriptor 0 blocks the loading of libraries.
    trainer_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A user's function may print, and that output must not be mistaken for the answer.
    answer = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    folder = Path(tempfile.mkdtemp(prefix="feeder-"))  # only its owner can enter
    threading.Thread(target=_exit_with_trainer, args=[trainer_pipe, folder], daemon=True).start()
    logging.basicConfig(format="feeder: %(message)s", level=logging.WARNING)

    def send_address(address: str) -> None:
        answer.write(json.dumps(address).encode() + b"\n")

    try:
        with stopped_by_signals():
            _serve(options, folder, send_address)
    except FeederError as error:
        answer.write(msgspec.json.encode(error_reply(0, error)) + b"\n")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _serve(options: dict[str, Any], folder: Path, on_ready: Callable[[str], object]) -> None:
    settings = options["settings"]
    if isinstance(settings, str):
        config = load_config(Path(settings))
    else:
        config = parse_config(settings, Path(options["folder"]), "The Loader's settings")
    path = folder / "socket"
    has_ipc = zmq.has("ipc") and sys.platform != "win32" and len(bytes(path)) < zmq.IPC_PATH_MAX_LEN
    workers, ranks = config.server.workers, options["ranks_on_host"]
    config = config.with_server(
        bind=f"ipc://{path}" if has_ipc else "tcp://127.0.0.1:*",
        workers=max(workers // ranks, 1) if workers else options["cores"],
        queue_mb=config.server.queue_mb / ranks,
        keys=None,
        metrics=None,
    )
    # One trainer keeps too few workers busy to be worth the memory of more processes.
    run_daemon(config, cache_sent=False, may_start_processes=False, on_ready=on_ready)


def _exit_with_trainer(trainer_pipe: int, folder: Path) -> None:
    while os.read(trainer_pipe, 4096):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)

"""The entry point of the private daemon that a Loader starts for itself.

It reads its options as one line of JSON, and answers with one line: its address, or an error reply.
It exits when its standard input closes, which happens however the trainer ends.
"""

import json
import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from feeder._config.config import load_config, parse_config
from feeder._core.child_process import ignore_warning_signals, kill_group_when_closed
from feeder._core.endpoints import Endpoint
from feeder._core.errors import FeederError
from feeder._server.daemon import run_daemon
from feeder._server.signals import stopped_by_signals
from feeder._wire.frames import error_reply


def main() -> None:
    ignore_warning_signals()
    options = json.loads(sys.stdin.buffer.readline())
    # On Windows, a thread that waits on descriptor 0 blocks the loading of libraries.
    trainer_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A user's function may print, and that output must not be mistaken for the answer.
    answer = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    kill_group_when_closed(trainer_pipe)
    threading.Thread(target=_exit_with_trainer, args=[trainer_pipe, options], daemon=True).start()
    logging.basicConfig(format="feeder: %(message)s", level=logging.WARNING)

    def send_address(address: str) -> None:
        answer.write(json.dumps(address).encode() + b"\n")

    try:
        with stopped_by_signals():
            _serve(options, send_address)
    except FeederError as error:
        answer.write(msgspec.json.encode(error_reply(0, error)) + b"\n")
    finally:
        _remove_socket_folder(options)


def _serve(options: dict[str, Any], on_ready: Callable[[str], object]) -> None:
    settings = options["settings"]
    if isinstance(settings, str):
        config = load_config(Path(settings))
    else:
        config = parse_config(settings, Path(options["folder"]), "The Loader's settings")
    workers, ranks = config.server.workers, options["ranks_on_host"]
    config = config.with_server(
        bind=options["address"],
        workers=max(workers // ranks, 1) if workers else options["cores"],
        queue_mb=config.server.queue_mb / ranks,
        keys=None,
        metrics=None,
    )
    # One trainer keeps too few workers busy to be worth the memory of more processes.
    run_daemon(
        config, cache_sent=False, may_start_processes=False, own_user_only=True, on_ready=on_ready
    )


def _exit_with_trainer(trainer_pipe: int, options: dict[str, Any]) -> None:
    while os.read(trainer_pipe, 4096):
        pass
    _remove_socket_folder(options)
    os._exit(0)


def _remove_socket_folder(options: dict[str, Any]) -> None:
    if file := Endpoint.parse(options["address"]).file:
        shutil.rmtree(file.parent, ignore_errors=True)

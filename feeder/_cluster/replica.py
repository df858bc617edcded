"""One daemon, as a Ray actor."""

import logging
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from feeder._config.config import parse_config
from feeder._server.daemon import run_daemon


class Replica:
    def __init__(self, values: dict[str, Any], folder: Path, is_public: bool, insecure: bool):
        self._address: Future[str] = Future()
        self._thread = threading.Thread(
            target=self._run, args=[values, folder, is_public, insecure], daemon=True
        )
        self._thread.start()

    def address(self) -> str:
        """Returns once the daemon serves, or raises what kept it from that."""
        return self._address.result()

    def wait(self) -> None:
        """Returns if the daemon ends."""
        self._thread.join()

    def _run(self, values: dict[str, Any], folder: Path, is_public: bool, insecure: bool) -> None:
        import ray

        logging.basicConfig(format="%(message)s", level=logging.WARNING)
        host = ray.util.get_node_ip_address() if is_public else "127.0.0.1"
        try:
            config = parse_config(values, folder, "The config").with_server(bind=f"tcp://{host}:*")
            run_daemon(config, insecure=insecure, on_ready=self._address.set_result)
        except Exception as error:
            if self._address.done():
                raise
            self._address.set_exception(error)

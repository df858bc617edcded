"""Parses and checks ZeroMQ addresses before they are given to a socket."""

import re
from dataclasses import dataclass
from pathlib import Path

import zmq

from feeder._core.errors import SettingsError


@dataclass(frozen=True)
class Endpoint:
    """A parsed ZeroMQ address: the host and port of tcp://, or the path of ipc://."""

    host: str = ""
    port: int = 0  # 0 lets the system choose
    path: str = ""

    @classmethod
    def parse(cls, address: str) -> "Endpoint":
        tcp = re.fullmatch(r"tcp://([^/\s]+):([0-9]{1,5}|\*)", address)
        if tcp and (port := int(tcp[2].replace("*", "0"))) < 2**16:
            return cls(tcp[1], port)
        ipc = re.fullmatch(r"ipc://(.+)", address)
        if ipc and zmq.has("ipc"):
            return cls(path=ipc[1])
        raise SettingsError(
            f"{address!r} is not a valid address on this system. Write it like tcp://127.0.0.1:5555"
            + (" or ipc:///tmp/feeder.sock." if zmq.has("ipc") else ".")
        )

    @property
    def file(self) -> Path | None:
        """The socket's file. On Linux, a path that starts with @ is only a name, and has none."""
        return Path(self.path) if self.path and not self.path.startswith("@") else None

    @property
    def is_ipv6(self) -> bool:
        return self.host.startswith("[")

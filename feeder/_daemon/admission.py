"""Encrypts a socket with CURVE, and admits only the clients whose keys are in a folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from feeder._errors import SettingsError
from feeder._keys import daemon_keys, public_key

log = logging.getLogger("feeder")


@contextmanager
def admit_listed_clients(socket: zmq.Socket[bytes], folder: Path) -> Iterator[None]:
    keys = daemon_keys(folder)
    # Without an authenticator, CURVE admits anyone who knows the daemon's public key.
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.start()
    try:
        authenticator.configure_curve_callback(credentials_provider=_ClientList(folder))
        socket.curve_server = True
        socket.curve_secretkey = str(keys.secret).encode()
        yield
    finally:
        socket.close(linger=0)
        authenticator.stop()


class _ClientList:
    """Reads the folder at each connection, so adding or removing a client needs no restart."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def callback(self, domain: str, key: bytes) -> bool:
        for path in self._folder.glob("*.public"):
            try:
                if public_key(path).encode() == key:
                    return True
            except SettingsError as error:
                log.warning("%s", error)
        log.warning("Refused a client whose key is not in %s: %s", self._folder, key.decode())
        return False

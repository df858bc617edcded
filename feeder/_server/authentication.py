"""Encrypts the daemon's socket, and admits only the clients whose keys are in the key folder."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

import zmq
from zmq.utils import z85

from feeder._core.errors import SettingsError
from feeder._core.keys import daemon_keys, public_key

log = logging.getLogger("feeder")

# ZeroMQ asks this address about each handshake. Its RFC 27 defines the frames and the status codes.
_HANDLER_ADDRESS = "inproc://zeromq.zap.01"
_ADMITTED, _NOT_LISTED, _CANNOT_TELL = b"200", b"400", b"500"


def require_keys(socket: zmq.Socket[bytes], folder: Path) -> None:
    """Turns on CURVE, and checks clients' keys on a thread that ends with the socket's context.

    This does not use pyzmq's `ThreadAuthenticator`. One exception ends its thread, and it needs a
    kind of event loop that is not the default on Windows.
    """
    keys = daemon_keys(folder)
    # Without a handler, CURVE admits anyone who knows the daemon's public key.
    handler = socket.context.socket(zmq.REP)
    handler.linger = 0
    handler.bind(_HANDLER_ADDRESS)
    threading.Thread(
        target=_answer_handshakes, args=[handler, folder], name="feeder-keys", daemon=True
    ).start()
    socket.curve_server = True
    socket.curve_secretkey = str(keys.secret).encode()


def _answer_handshakes(handler: zmq.Socket[bytes], folder: Path) -> None:
    with handler, suppress(zmq.ContextTerminated):
        while True:
            version, request_id, *_, key = handler.recv_multipart()
            try:
                status = _ADMITTED if _is_listed(z85.encode(key).decode(), folder) else _NOT_LISTED
            except Exception as error:
                log.warning("Cannot check a client's key, so it must connect again: %s", error)
                status = _CANNOT_TELL
            handler.send_multipart([version, request_id, status, b"", b"", b""])


def _is_listed(key: str, folder: Path) -> bool:
    """Reads the folder each time, so adding or removing a client needs no restart.

    Raises `OSError` if the key may be in something that cannot be read.
    """
    unreadable: OSError | None = None
    # `Path.glob` would take a folder that cannot be read for an empty one.
    for path in sorted(folder.iterdir()):
        try:
            if path.suffix == ".public" and public_key(path) == key:
                return True
        except (FileNotFoundError, IsADirectoryError, SettingsError) as error:
            log.warning("%s", error)
        except OSError as error:
            unreadable = error
    if unreadable:
        raise unreadable
    log.warning("Refused a client whose key is not in %s: %s", folder, key)
    return False

"""Creates and reads the key files for CURVE, which is ZeroMQ's encryption.

A key folder holds `daemon.secret`, and for each client `NAME.secret` and `NAME.public`. The daemon
admits the clients whose public file is there. A client needs only its own secret file.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import zmq

from feeder._core.errors import SettingsError

DAEMON = "daemon"
DEFAULT_CLIENT = "trainer"

_Key = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$")]


class KeyFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """The contents of a JSON file that holds the encryption keys of a daemon or a client."""

    version: Literal[1]
    public: _Key
    secret: _Key | None = None  # only in a .secret file
    daemon: _Key | None = None  # the daemon's public key, in a client's .secret file


def make_keys(folder: Path, clients: list[str]) -> list[Path]:
    """Writes new keys for the clients, and for the daemon if it has none. Overwrites nothing."""
    for name in clients:
        if name == DAEMON or not re.fullmatch(r"\w[\w.-]*", name):
            raise SettingsError(
                f"{name!r} is not a valid client name. Use letters, digits and `._-`."
            )
        if (folder / f"{name}.secret").exists() or (folder / f"{name}.public").exists():
            raise SettingsError(f"{folder} has keys for `{name}` already. Choose another name.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    written = []
    if not (folder / f"{DAEMON}.secret").exists():
        written.append(_write(folder / f"{DAEMON}.secret", _new_pair(None)))
    daemon = daemon_keys(folder).public
    for name in dict.fromkeys(clients):
        keys = _new_pair(daemon)
        written.append(_write(folder / f"{name}.secret", keys))
        written.append(_write(folder / f"{name}.public", KeyFile(1, keys.public)))
    return written


def daemon_keys(folder: Path) -> KeyFile:
    return _read(folder / f"{DAEMON}.secret", "secret")


def client_keys(path: Path) -> KeyFile:
    """Reads a client's secret file. If `path` is a folder, reads the default client's file."""
    return _read(path / f"{DEFAULT_CLIENT}.secret" if path.is_dir() else path, "daemon")


def public_key(path: Path) -> str:
    """Raises `OSError` if the file cannot be read, and `SettingsError` if it is no key file."""
    return _decode(path, path.read_bytes()).public


def _new_pair(daemon: str | None) -> KeyFile:
    public, secret = zmq.curve_keypair()
    return KeyFile(1, public.decode(), secret.decode(), daemon)


def _write(path: Path, keys: KeyFile) -> Path:
    descriptor = os.open(
        path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if keys.secret else 0o644
    )
    with os.fdopen(descriptor, "wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(keys)) + b"\n")
    return path


def _read(path: Path, required_key: str) -> KeyFile:
    try:
        keys = _decode(path, path.read_bytes())
    except OSError as error:
        raise _read_error(path, error.strerror) from None
    if getattr(keys, required_key) is None:
        raise SettingsError(
            f"{path} is the wrong kind of key file. A trainer needs its own NAME.secret, and a "
            f"daemon the folder that holds {DAEMON}.secret."
        )
    return keys


def _decode(path: Path, content: bytes) -> KeyFile:
    try:
        return msgspec.json.decode(content, type=KeyFile)
    except (ValueError, msgspec.MsgspecError) as error:
        raise _read_error(path, error) from None


def _read_error(path: Path, cause: object) -> SettingsError:
    return SettingsError(
        f"Cannot read the key file {path}: {cause}. To create keys, run `feeder keygen FOLDER`."
    )

"""What a Loader's `source` means: daemons' addresses, or settings for a private one."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from feeder._endpoints import Endpoint
from feeder._errors import SettingsError

SourceArgument = str | os.PathLike[str] | Sequence[str] | Mapping[str, Any]


class Source(NamedTuple):
    addresses: Sequence[str] = ()
    settings: str | Mapping[str, Any] | None = None  # a config file, or its values
    folder: Path = Path()  # where relative paths among the values start


def parse_source(source: SourceArgument) -> Source:
    if isinstance(source, Mapping):
        try:
            return Source(
                settings=json.loads(json.dumps(source, default=_plain)), folder=Path.cwd()
            )
        except (TypeError, ValueError) as error:
            raise SettingsError(
                f"The Loader's settings must be what TOML can hold: {error}. "
                'Name a function as "module:name".'
            ) from None
    if isinstance(source, str) and "://" in source:
        source = [source]
    if isinstance(source, str | os.PathLike):
        if not Path(source).is_file():
            raise SettingsError(
                f"{os.fspath(source)!r} is neither a config file nor an address like "
                "tcp://127.0.0.1:5555. `feeder init CORPUS` writes a config file."
            )
        return Source(settings=str(Path(source).absolute()))
    if not isinstance(source, Sequence) or not source:
        raise SettingsError(
            f"source={source!r} is not valid. Give an address, a list of them, a config file or "
            "a dict of settings."
        )
    for address in source:
        endpoint = Endpoint.parse(str(address))
        if not endpoint.path and (not endpoint.port or endpoint.host == "*"):
            raise SettingsError(f"{address} is for listening on. Give the daemon's host and port.")
    return Source(addresses=list(dict.fromkeys(source)))


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"{value!r} is not")

"""Opens the config file that is named on the command line."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feeder._core.errors import SettingsError

if TYPE_CHECKING:
    from feeder._config.config import Config

_TABLE = re.compile(rb"(?m)^\s*\[(corpora|streams)[.\]]")


def is_config(path: Path) -> bool:
    """Tells a config from a corpus, by the name of the file or its first lines."""
    if not path.is_file():
        return path.suffix.lower() == ".toml"
    with path.open("rb") as file:
        return ".toml" in path.name.lower() or bool(_TABLE.search(file.read(1 << 16)))


def read_config(path: Path) -> dict[str, Any]:
    """Reads the TOML. If the file is missing or is a corpus, the error suggests `feeder init`."""
    from feeder._config.recipes import read_toml

    remedy = "`feeder init CORPUS` writes a config for your data."
    if not path.exists():
        raise SettingsError(f"There is no file {path}. {remedy}")
    try:
        return read_toml(path)
    except SettingsError:
        if is_config(path):
            raise
        raise SettingsError(f"{path} is not a config. {remedy}") from None


def open_config(path: Path, values: dict[str, Any] | None = None) -> "Config":
    """Pass the file's `values` if it has been read already."""
    from feeder._config.config import parse_config

    return parse_config(values or read_config(path), path.parent.resolve(), str(path))

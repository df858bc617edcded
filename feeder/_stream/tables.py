"""Symbol and speaker tables: a user's own, or lists that the cache keeps and only appends to."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from feeder._corpus import read_text, write_atomically
from feeder._errors import DataError, SettingsError
from feeder._stream.user_code import is_reference, load_reference

FORMAT_VERSION = 1
PAD_SYMBOL = "<pad>"


def load_table(source: str, folder: Path, setting: str) -> list[str]:
    """An entry's id is its position. Where an entry stands twice, the last one counts."""
    entries = load_reference(source, folder, setting) if is_reference(source) else _read(source)
    if isinstance(entries, Mapping) and all(type(id) is int for id in entries.values()):
        if sorted(entries.values()) != list(range(len(entries))):
            raise SettingsError(f"The ids in {source} must run from 0 with no gap or repeat.")
        entries = sorted(entries, key=entries.__getitem__)
    if not isinstance(entries, Sequence) or not all(isinstance(e, str) for e in entries):
        raise SettingsError(
            f"`{setting}` names {source}, which must hold a list of strings, a map of strings to "
            "ids, or one entry on each line."
        )
    return list(entries)


def table_text(entries: Sequence[str]) -> str:
    return json.dumps(list(entries), ensure_ascii=False, indent=0) + "\n"


def remember(path: Path, entries: Iterable[str] = (), first: Sequence[str] = ()) -> list[str]:
    """The list kept at `path`, which starts as `first`, with the new `entries` appended."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        known = _recall(path) if path.exists() else list(first)
        if new := sorted(set(entries).difference(known), key=natural_order):
            known += new
            write_atomically(path, json.dumps({"version": FORMAT_VERSION, "list": known}).encode())
    return known


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Sorts "p2" before "p10", so that speakers numbered 0..n keep their numbers."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def _read(source: str) -> object:
    path = Path(source)
    if not path.is_file():
        raise SettingsError(f"There is no table file {path}. Correct the path, or remove it.")
    text = read_text(path)
    if path.suffix.lower() != ".json":
        # Lines are not stripped: a space is a symbol.
        return re.split(r"\r\n|\r|\n", text.rstrip("\r\n"))
    try:
        return json.loads(text)
    except ValueError as error:
        raise SettingsError(f"{path} is not valid JSON: {error}. Mend it there.") from None


def _recall(path: Path) -> list[str]:
    try:
        kept = json.loads(path.read_bytes())
        if kept["version"] == FORMAT_VERSION:
            return list(kept["list"])
    except (ValueError, KeyError, TypeError):
        pass
    raise DataError(
        f"{path} is damaged, or from a newer Feeder. It keeps ids stable as a corpus grows: "
        "restore it, or delete it to number the entries afresh."
    )

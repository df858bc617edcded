"""Symbol and speaker tables: in a user's own files or modules."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

from feeder._core.errors import DataError, SettingsError
from feeder._core.user_code import is_reference, load_reference
from feeder._corpus.formats.trainers.pattern_files import read_token_yaml
from feeder._io.text import read_text

PAD_SYMBOL = "<pad>"


def load_table(source: str, folder: Path, setting: str) -> list[str]:
    """An entry's id is its position. Where an entry stands twice, the last one counts."""
    entries = load_reference(source, folder, setting) if is_reference(source) else _read(source)
    if isinstance(entries, Mapping) and all(type(id) is int for id in entries.values()):
        if sorted(entries.values()) != list(range(len(entries))):
            raise SettingsError(f"The ids in {source} must run from 0 with no gap or repeat.")
        entries = sorted(entries, key=entries.__getitem__)
    if not isinstance(entries, Sequence) or not is_text(entries):
        raise SettingsError(
            f"`{setting}` names {source}, which must hold a list of strings, a map of strings to "
            "ids, or one entry on each line."
        )
    return list(entries)


def agreed_table(
    named: list[str] | None, brought: Mapping[str, list[str]], place: str
) -> list[str] | None:
    """The user's table, or else the one that corpora bring, by which their ids were written."""
    table = named or next(iter(brought.values()), None)
    for corpus, own in brought.items():
        assert table is not None
        for id, (theirs, ours) in enumerate(zip_longest(own, table[: len(own)])):
            if theirs != ours:
                raise SettingsError(
                    f"{place}: the corpus `{corpus}` was prepared with {theirs!r} as symbol {id}, "
                    f"and the stream's table has {ours!r} there. Use the corpus's own table."
                )
    return table if brought else named


def is_text(entries: Sequence[object]) -> bool:
    """Whether all are strings, with no half of a surrogate pair, which nothing can store."""
    try:
        "".join(entries).encode()  # type: ignore[arg-type]
    except (TypeError, UnicodeEncodeError):
        return False
    return True


def table_text(entries: Sequence[str]) -> str:
    return json.dumps(list(entries), ensure_ascii=False, indent=0) + "\n"


def _read(source: str) -> object:
    path = Path(source)
    if not path.is_file():
        raise SettingsError(f"There is no table file {path}. Correct the path, or remove it.")
    if path.suffix.lower() in (".yaml", ".yml"):
        try:
            return read_token_yaml(path)
        except DataError as error:
            # Any other file is a list of lines, whatever its name.
            if re.search(r"^.+: +\d+\s*$", read_text(path), re.MULTILINE):
                raise SettingsError(str(error)) from None
    text = read_text(path)
    if path.suffix.lower() != ".json":
        # Lines are not stripped: a space is a symbol.
        return re.split(r"\r\n|\r|\n", text.rstrip("\r\n"))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid JSON: {error}. Mend it there.") from None

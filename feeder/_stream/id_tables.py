"""Loads symbol and speaker tables from a user's files or modules."""

import json
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

from feeder._core.errors import DataError, SettingsError
from feeder._core.user_code import is_reference, load_reference
from feeder._corpus.parsing.symbol_tables import read_token_yaml
from feeder._io.text import read_document, read_text

PAD_SYMBOL = "<pad>"
_MAX_TABLE_CHARACTERS = 1 << 30  # enough for millions of speakers


def load_table(source: str, folder: Path, setting: str) -> list[str]:
    """Loads a table in which an entry's id is its position. Of repeats, the last counts."""
    entries = (
        load_reference(source, folder, setting)
        if is_reference(source)
        else _read_table_file(source)
    )
    if isinstance(entries, Mapping) and all(type(id) is int for id in entries.values()):
        if sorted(entries.values()) != list(range(len(entries))):
            raise SettingsError(f"The ids in {source} must run from 0 with no gap or repeat.")
        entries = sorted(entries, key=entries.__getitem__)
    if not isinstance(entries, Sequence) or not are_valid_strings(entries):
        raise SettingsError(
            f"`{setting}` names {source}, which must hold a list of strings, a map of strings to "
            "ids, or one entry on each line."
        )
    return list(entries)


def choose_symbol_table(
    user_table: list[str] | None, corpus_tables: Mapping[str, list[str]], place: str
) -> list[str] | None:
    """Returns the user's symbol table, or else the one that the corpora were prepared with.

    Raises if a corpus's stored token ids would mean other symbols in that table.
    """
    table = user_table or next(iter(corpus_tables.values()), None)
    for corpus, corpus_table in corpus_tables.items():
        assert table is not None
        for id, (expected, actual) in enumerate(
            zip_longest(corpus_table, table[: len(corpus_table)])
        ):
            if expected != actual:
                raise SettingsError(
                    f"{place}: the corpus `{corpus}` was prepared with {expected!r} as symbol "
                    f"{id}, and the stream's symbol table has {actual!r} there. Use the corpus's "
                    "own symbol table."
                )
    return table if corpus_tables else user_table


def are_valid_strings(entries: Sequence[object]) -> bool:
    """Tells whether all entries are strings that UTF-8 can encode, without lone surrogates."""
    try:
        "".join(entries).encode()  # type: ignore[arg-type]
    except (TypeError, UnicodeEncodeError):
        return False
    return True


def table_to_json(entries: Sequence[str]) -> str:
    """Formats a table as the JSON file that `load_table` reads."""
    return json.dumps(list(entries), ensure_ascii=False, indent=0) + "\n"


def _read_table_file(source: str) -> object:
    path = Path(source)
    if not path.is_file():
        raise SettingsError(
            f"There is no table file {path}. Correct the path, or remove the setting."
        )
    if path.suffix.lower() in (".yaml", ".yml"):
        try:
            return read_token_yaml(path)
        except DataError as error:
            # A file without any ids is a list of lines, whatever its name.
            if any(map(_ends_with_id, read_text(path).split("\n"))):
                raise SettingsError(str(error)) from None
    text = read_document(path, None, _MAX_TABLE_CHARACTERS, remedy="Save it as UTF-8.")
    if path.suffix.lower() != ".json":
        # Lines are not stripped: a space is a symbol.
        return text.rstrip("\n").split("\n")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid JSON: {error}. Correct the file.") from None


def _ends_with_id(line: str) -> bool:
    symbol, _, id = line.rpartition(": ")
    return bool(symbol) and id.strip().isdecimal()

"""Reads tables that map symbols to token ids, such as a trainer's `Token.yaml`."""

import re
from pathlib import Path

import yaml

from feeder._core.errors import DataError
from feeder._io.text import read_text

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_MAX_ID_DIGITS = 9


def read_token_yaml(file: Path) -> list[str]:
    """Reads a flat YAML map of symbols to ids, and returns the symbols in id order."""
    root = _parse_yaml(file)
    if root is not None and not isinstance(root, yaml.MappingNode) and root.value:
        raise _line_error(file, root.start_mark.line)
    table = {}
    for symbol, id in root.value if root else ():
        is_flat = isinstance(symbol, yaml.ScalarNode) and isinstance(id, yaml.ScalarNode)
        # YAML reads an unquoted `!` or `&a` as markup, which leaves the symbol empty.
        has_symbol = is_flat and (symbol.value or symbol.style)
        if not (has_symbol and id.value.isdecimal() and len(id.value) <= _MAX_ID_DIGITS):
            raise _line_error(file, symbol.start_mark.line)
        table[symbol.value] = int(id.value)
    if not table:
        raise DataError(f"{file} holds no tokens. Copy it again.")
    return in_id_order(table, file)


def in_id_order(table: dict[str, int], file: Path) -> list[str]:
    """Checks a table that was read from `file`, and returns its symbols in id order."""
    if sorted(table.values()) != list(range(len(table))):
        raise DataError(
            f"The token table in {file} must use each id from 0 to {len(table) - 1} once."
        )
    if broken := next(filter(_SURROGATE.search, table), None):
        raise DataError(
            f"The token table in {file} holds {broken!a}, which is not valid Unicode. Fix it."
        )
    return sorted(table, key=table.__getitem__)


def _parse_yaml(file: Path) -> yaml.Node | None:
    """Returns nodes, which know their lines and keep symbols such as `no` or `~` as text."""
    text = read_text(file)
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        raise _line_error(file, text.count("\n", 0, error.position)) from None
    except yaml.MarkedYAMLError as error:
        # The scanner notices a missing colon or quote only on a later line.
        is_late = isinstance(error, yaml.scanner.ScannerError) and error.context_mark
        mark = error.context_mark if is_late else error.problem_mark
        raise _line_error(file, mark.line if mark else 0) from None
    except (RecursionError, ValueError, OverflowError) as error:  # deep nesting, or a bad escape
        raise DataError(f"{file} is not a flat YAML map ({error}). Correct it.") from None
    return root


def _line_error(file: Path, lines_before: int) -> DataError:
    return DataError(
        f"{file}, line {lines_before + 1} is not like `'A': 4`. "
        "Correct it, and put symbols such as `!` or `[PAD]` in quotes."
    )

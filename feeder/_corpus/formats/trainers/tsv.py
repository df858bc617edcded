"""Reads tab-separated files whose columns have a fixed order, whatever their header says."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from feeder._core.errors import DataError
from feeder._corpus.entry import SkippedClip
from feeder._corpus.parsing import cells
from feeder._corpus.parsing.files import CorpusFiles
from feeder._io.os_errors import raising_if_passing

ColumnParsers = Mapping[str, Callable[[str], Any]]
"""Maps each column to a function that parses a cell. Its `ValueError` reads like "is not X"."""

_WHOLE = re.compile(r"(\d{1,9})(?:\.0+)?")


def read_rows(
    corpus: CorpusFiles, file: Path, columns: ColumnParsers
) -> Iterator[tuple[int, dict[str, Any]] | SkippedClip]:
    """Yields each row's line and values. A first line with a number in a cell is not a header."""
    quotes = cells.uses_quotes(corpus.lines(file), "\t")
    for at, row in enumerate(cells.split_rows(corpus.lines(file), "\t", quotes=quotes)):
        texts = [cell.strip() for cell in row.cells]
        if at == 0 and not any(map(_WHOLE.fullmatch, texts)):
            _check_order(texts, list(columns), f"{file}, line {row.line}")
            continue
        while len(texts) > len(columns) and not texts[-1]:
            texts.pop()
        try:
            yield row.line, _values(texts, columns)
        except ValueError as error:
            yield SkippedClip(str(file), row.line, str(error))


def whole_number(cell: str) -> int:
    if not (match := _WHOLE.fullmatch(cell)):
        raise ValueError("is not a whole number from 0, of up to 9 digits")
    return int(match[1])


def positive_number(cell: str) -> float:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("is not a number above 0")
    return number


def listed_file(corpus: CorpusFiles, cell: str) -> str:
    """Checks that `cell` names a file, relative to the list's folder, and returns that path."""
    listed = cell.replace("\\", "/")
    path = corpus.path.parent / listed
    corpus.watcher.add(path.parent)
    try:
        with raising_if_passing(path):
            is_file = path.is_file()
    except OSError as error:
        raise ValueError(f"cannot be opened ({error.strerror})") from None
    if not is_file:
        raise ValueError(f"is not a file; relative paths start from {corpus.path.parent}")
    return listed


def _check_order(header: list[str], names: list[str], place: str) -> None:
    """Raises if the header shows swapped columns, which no other check would notice in numbers."""
    for at, word in enumerate(map(str.lower, header)):
        if word in names and names.index(word) != at:
            raise DataError(
                f'{place} has "{header[at]}" as column {at + 1}. '
                f"Put the columns in this order: {', '.join(names)}."
            )


def _values(texts: list[str], columns: ColumnParsers) -> dict[str, Any]:
    if len(texts) != len(columns):
        how = "few" if len(texts) < len(columns) else "many"
        raise ValueError(f"too {how} tab-separated fields: {len(texts)} for {', '.join(columns)}")
    values = {}
    for (name, convert), text in zip(columns.items(), texts, strict=True):
        try:
            values[name] = convert(text)
        except ValueError as error:
            raise ValueError(f'the {name} "{text[:200]}" {error}') from None
    return values

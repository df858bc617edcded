"""The JSON reader that the formats share: JSON Lines, or one array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feeder._corpus.entry import Skipped
from feeder._corpus.formats.source import Source
from feeder._corpus.text import read_document, read_opening
from feeder._errors import DataError

MAX_DOCUMENT_CHARACTERS = 1 << 30

Record = dict[str, Any]

_DECODER = json.JSONDecoder(strict=False)
_DOCUMENT = re.compile(r"\s*(\[|\{\s*\n)")
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


def looks_like_json(opening: str) -> bool:
    return re.search(r'\A[\[\s]*\{|\A\[\s*\]|^\s*\{\s*"', opening, re.MULTILINE) is not None


def read_records(source: Source, file: Path) -> Iterator[tuple[int, Record] | Skipped]:
    """Each object, with the line on which it begins."""
    source.watch.add(file)
    if _DOCUMENT.match(read_opening(file, source.settings.encoding)):
        text = read_document(file, source.settings.encoding, MAX_DOCUMENT_CHARACTERS)
        try:
            yield from _objects(text, file, 1)
        except json.JSONDecodeError as error:
            raise DataError(
                f"{file}, line {error.lineno} is not valid JSON ({error.msg}). Correct it."
            ) from None
        return
    for number, line in source.lines(file):
        try:
            if not line.lstrip().startswith(("#", "//")):
                yield from list(_objects(line, file, number))
        except json.JSONDecodeError as error:
            yield Skipped(str(file), number, f"not valid JSON ({error.msg}, column {error.colno})")


def as_text(value: object) -> str:
    """A JSON value as a table's cell would hold it."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return json.dumps(value, ensure_ascii=False)


def _objects(text: str, file: Path, line: int) -> Iterator[tuple[int, Record] | Skipped]:
    begin = end = 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", begin, gap.end())
        begin = gap.end()
        try:
            value, end = _DECODER.raw_decode(text, begin)
        except json.JSONDecodeError:
            raise
        except (RecursionError, ValueError):
            raise json.JSONDecodeError("too deep or too long", text, begin) from None
        is_object = isinstance(value, dict)
        yield (line, value) if is_object else Skipped(str(file), line, "not a JSON object")

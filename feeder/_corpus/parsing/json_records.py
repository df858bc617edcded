"""The JSON reader that the formats share: JSON Lines, or one array."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.schema import Schema
from feeder._io.text import read_document, read_opening

MAX_DOCUMENT_CHARACTERS = 1 << 30

Record = dict[str, Any]

_DECODER = json.JSONDecoder(strict=False)
_DOCUMENT = re.compile(r"\s*(\[|\{\s*\n)")
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


def looks_like_json(opening: str) -> bool:
    return re.search(r'\A[\[\s]*\{|\A\[\s*\]|^\s*\{\s*"', opening, re.MULTILINE) is not None


def read_records(source: CorpusFiles, file: Path) -> Iterator[tuple[int, Record] | SkippedClip]:
    """Each object, with the line on which it begins."""
    source.watcher.add(file)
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
            yield SkippedClip(
                str(file), number, f"not valid JSON ({error.msg}, column {error.colno})"
            )


def as_text(value: object) -> str:
    """A JSON value as a table's cell would hold it."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return json.dumps(value, ensure_ascii=False)


def text_fault(value: object) -> str | None:
    """Why `value` is no transcript. A list may hold words, letters or rival transcripts."""
    kind = {list: "list", dict: "object", bool: "boolean"}.get(type(value))
    return kind and f"the text is a JSON {kind}; write it as one string"


def entry_of(
    schema: Schema, values: Sequence[object], file: str, line: int
) -> ClipEntry | SkippedClip:
    cells = list(map(as_text, values))
    places = (schema.roles[role] for role in ("normalized_text", "text") if role in schema.roles)
    if fault := text_fault(next((values[at] for at in places if cells[at].strip()), "")):
        return SkippedClip(file, line, fault)
    return schema.entry(cells, file, line)


def _objects(text: str, file: Path, line: int) -> Iterator[tuple[int, Record] | SkippedClip]:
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
        yield (line, value) if is_object else SkippedClip(str(file), line, "not a JSON object")

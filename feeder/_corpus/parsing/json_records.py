"""Reads manifests in JSON: one object on each line, or one array of objects."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.schema import ColumnSchema
from feeder._io.text import read_document, read_opening

MAX_DOCUMENT_CHARACTERS = 1 << 30

JsonObject = dict[str, Any]

_DECODER = json.JSONDecoder(strict=False)
_DOCUMENT = re.compile(r"\s*(\[|\{\s*\n)")
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


def looks_like_json(opening: str) -> bool:
    return re.search(r'\A[\[\s]*\{|\A\[\s*\]|^\s*\{\s*"', opening, re.MULTILINE) is not None


def read_records(corpus: CorpusFiles, file: Path) -> Iterator[tuple[int, JsonObject] | SkippedClip]:
    """Yields each object with the number of the line on which it begins."""
    corpus.watcher.add(file)
    if _DOCUMENT.match(read_opening(file, corpus.settings.encoding)):
        text = read_document(file, corpus.settings.encoding, MAX_DOCUMENT_CHARACTERS)
        try:
            yield from _parse_objects(text, file, 1)
        except json.JSONDecodeError as error:
            raise DataError(
                f"{file}, line {error.lineno} is not valid JSON ({error.msg}). Correct it."
            ) from None
        return
    for number, line in corpus.lines(file):
        try:
            if not line.lstrip().startswith(("#", "//")):
                yield from list(_parse_objects(line, file, number))
        except json.JSONDecodeError as error:
            yield SkippedClip(
                str(file), number, f"not valid JSON ({error.msg}, column {error.colno})"
            )


def json_to_text(value: object) -> str:
    """Converts a JSON value to the text that a table's cell would hold."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return json.dumps(value, ensure_ascii=False)


def transcript_error(value: object) -> str | None:
    """Says why `value` is not a transcript, or returns None if it is one.

    A list is not joined, because it may hold words, letters or alternative transcripts.
    """
    kind = {list: "list", dict: "object", bool: "boolean"}.get(type(value))
    return kind and f"the text is a JSON {kind}; write it as one string"


def entry_from_json(
    schema: ColumnSchema, values: Sequence[object], file: str, line: int
) -> ClipEntry | SkippedClip:
    cells = list(map(json_to_text, values))
    positions = (schema.roles[role] for role in ("normalized_text", "text") if role in schema.roles)
    if error := transcript_error(next((values[at] for at in positions if cells[at].strip()), "")):
        return SkippedClip(file, line, error)
    return schema.entry(cells, file, line)


def _parse_objects(
    text: str, file: Path, line: int
) -> Iterator[tuple[int, JsonObject] | SkippedClip]:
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

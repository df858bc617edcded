"""Reads manifests in JSON: one object on each line, or one array of objects."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from feeder._core.errors import DataError, SettingsError
from feeder._corpus.entry import ClipEntry, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.schema import ColumnSchema, parse_columns_setting
from feeder._io.text import read_chunks, read_document, read_opening

MAX_DOCUMENT_CHARACTERS = 1 << 30
_MAX_ITEM_CHARACTERS = 1 << 26

JsonObject = dict[str, Any]
Records = Iterator[tuple[int, JsonObject] | SkippedClip]
"""Objects, each with the number of its line."""

_DECODER = json.JSONDecoder(strict=False)
_DOCUMENT = re.compile(r"\s*(\[|\{\s*\n)")
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def looks_like_json(opening: str) -> bool:
    return re.search(r'\A[\[\s]*\{|\A\[\s*\]|^\s*\{\s*"', opening, re.MULTILINE) is not None


def read_records(corpus: CorpusFiles, file: Path | str) -> Records:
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


def read_long_list(
    corpus: CorpusFiles, file: Path, opening: re.Pattern[str]
) -> Iterator[tuple[int, Any]]:
    """Yields the line and value of each object in the list that begins after `opening`.

    Only a part of the file is in memory at a time, so it may have any size.
    """
    corpus.watcher.add(file)
    chunks = read_chunks(file, corpus.settings.encoding)
    text = next(chunks, "")
    if not (found := opening.search(text)):
        raise DataError(f"{file} does not begin as its `format` should. Check that setting.")
    line, begin, end = 1, 0, found.end()
    while gap := _BETWEEN_ITEMS.match(text, end):
        line += text.count("\n", begin, gap.end())
        begin = gap.end()
        if text.startswith("]", begin):
            return
        try:
            value, end = _decode(text, begin)
        except json.JSONDecodeError as error:
            # The object may continue in the next chunk.
            more = next(chunks, "") if len(text) - begin < _MAX_ITEM_CHARACTERS else ""
            if not more:
                line += text.count("\n", begin, error.pos)
                raise DataError(
                    f"{file}, line {line} is not valid JSON ({error.msg}). "
                    "Correct it, or copy the file again if it is incomplete."
                ) from None
            text, begin, end = text[begin:] + more, 0, 0
        else:
            yield line, value


def parse_renames(corpus: CorpusFiles, file: Path | str) -> dict[str, str]:
    """Returns the new name of each key that the `columns` setting renames."""
    names, renames = parse_columns_setting(corpus.settings.columns)
    if names:
        raise SettingsError(
            f'The keys in {file} have no order, so `columns` takes pairs: ["text=caption"].'
        )
    return renames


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


def _parse_objects(text: str, file: Path | str, line: int) -> Records:
    begin = end = 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", begin, gap.end())
        begin = gap.end()
        value, end = _decode(text, begin)
        is_object = isinstance(value, dict)
        yield (line, value) if is_object else SkippedClip(str(file), line, "not a JSON object")


def _decode(text: str, begin: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, begin)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError):
        raise json.JSONDecodeError("too deep or too long", text, begin) from None

"""Reads manifests in JSON: an object on each line, an array of objects, or objects by their ids."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from feeder._codecs.audio import is_audio_name
from feeder._core.errors import DataError, SettingsError
from feeder._corpus.entry import ClipEntry, SkippedClip
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.manifests import SEVERAL_AUDIO_FILES
from feeder._corpus.parsing.schema import ColumnSchema, parse_columns_setting, role_of
from feeder._io.text import read_chunks, read_document, read_opening

MAX_DOCUMENT_CHARACTERS = 1 << 30
_MAX_ITEM_CHARACTERS = 1 << 26

JsonObject = dict[str, Any]
Records = Iterator[tuple[int, JsonObject] | SkippedClip]
"""Objects, each with the number of its line."""

_DECODER = json.JSONDecoder(strict=False)
# The last alternative is one long line of objects by id, as `json.dump` writes it.
_DOCUMENT = re.compile(r'\s*(\[|\{\s*\n|\{"[^"]*": ?\{.*\Z)')
_KEY = re.compile(r'[\s,{]*("(?:[^"\\]|\\.)*")\s*:\s*')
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
        raise DataError(
            f"{file} does not begin like a file of its `format`. Check the corpus's `format`."
        )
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


def json_to_sample(value: object) -> str:
    """Converts a JSON value for guessing what its column holds. Nested values do not count."""
    is_channel = isinstance(value, list) and list(map(type, value)) == [int]
    return "[...]" if isinstance(value, list | dict) and not is_channel else json_to_text(value)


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
    if (at := schema.roles.get("audio")) is not None and isinstance(files := values[at], list):
        if len(files) > 1:
            return SkippedClip(file, line, SEVERAL_AUDIO_FILES)
        cells[at] = "".join(map(json_to_text, files))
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
        if not isinstance(value, dict):
            yield SkippedClip(str(file), line, "not a JSON object")
        elif _holds_clips_by_id(value):
            yield from _clips_by_id(text, begin, line)
        else:
            yield line, value


def _holds_clips_by_id(value: JsonObject) -> bool:
    """Recognises SpeechBrain's `{"a": {"wav": "a.wav"}, "b": ...}`."""
    if not value or not all(isinstance(each, dict) for each in value.values()):
        return False
    first, cells = next(iter(value.items()))
    has_audio = any(role_of(key) == "audio" or is_audio_name(str(x)) for key, x in cells.items())
    return has_audio and role_of(first) != "audio"


def _clips_by_id(text: str, at: int, line: int) -> Records:
    """Parses the object at `at` again, to find each clip's line and the ids that repeat."""
    counted = at
    while key := _KEY.match(text, at):
        line, counted = line + text.count("\n", counted, key.start(1)), key.start(1)
        values, at = _decode(text, key.end())
        yield line, {"id": _DECODER.decode(key[1])} | (values if isinstance(values, dict) else {})


def _decode(text: str, begin: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, begin)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError):
        raise json.JSONDecodeError("too deep or too long", text, begin) from None

"""Guesses what a table's columns mean from their content, if the header is absent or unclear."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from pathlib import Path

from feeder._codecs.audio import is_audio_name
from feeder._core.errors import DataError
from feeder._corpus.parsing.schema import IGNORED, ColumnSchema, role_of

_LANGUAGE = re.compile(
    r"(?i)(all_)?(ar|cs|da|de|el|en|es|fi|fr|he|hi|hu|id|it|ja|jp|ko|kr|nl|pl|pt|ro|ru|sv|th|tr|uk"
    r"|vi|yue|zh|auto|english|chinese|japanese|korean|cantonese)"
    r"([-_]([a-z]{2}|han[st]|latn|cyrl|cmn|yue))?"
)
# Codes such as "JP" or "en_jo" could name speakers. "EN" and "ZH" are nearly always languages.
_LIKE_INITIALS = re.compile(r"[A-Z][A-Za-z]|..[-_](?!us|gb|uk|au|in|cn|tw|hk|br|pt|mx|es)[a-z]{2}")
_ABBREVIATED_NAME = re.compile(r"(\w\.)+\w\.|.+ (\w|Jr|Sr)\.")
_FLAG = re.compile(r"(?i)true|false|yes|no|[tfyn01]")
_DECIMAL = re.compile(r"\d*[.,]\d+|\d+")
_SENTENCE_MARK = re.compile(r"[.!?,;\u2026\u3001\u3002\uff01\uff0c\uff1f][\"'\u201d]?$")
_UNSPACED_SENTENCE = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{6}")

Column = Sequence[str]


def guess_width(rows: Sequence[Sequence[str]], delimiter: str) -> int | None:
    """Returns the most common number of cells in a row, or None if there is a tie."""
    counts = Counter(_width(cells, delimiter) for cells in rows if len(cells) > 1).most_common(2)
    if len(counts) == 2 and counts[0][1] == counts[1][1]:
        return None
    return counts[0][0] if counts else 1


def guess_names(rows: Sequence[Sequence[str]], delimiter: str, width: int) -> list[str] | None:
    """Returns a name for each column, or None if the content is ambiguous."""
    full = [cells for cells in rows if _width(cells, delimiter) == width] or rows
    columns = [[cells[position].strip() for cells in full] for position in range(width)]
    names = [IGNORED] * width
    audio = find_audio_column(columns) or 0
    names[audio] = "audio"
    others = [position for position in range(width) if position != audio and any(columns[position])]

    def assign(name: str, positions: Sequence[int], fits: Callable[[Column], bool]) -> None:
        if fitting := [position for position in positions if fits(columns[position])]:
            names[fitting[-1]] = name
            others.remove(fitting[-1])

    assign("id", [position for position in others if position < audio], _is_id)
    assign("duration", others, _is_seconds)
    if len(others) > 1:
        assign("language", others, _is_language)
    if len(others) == 3:  # a GPT-SoVITS list in a language that `_LANGUAGE` lacks
        assign("language", others[1:2], _is_code)
    if len(others) == 1 and not any(columns[-1]) and _repeats_names(columns[others[0]]):
        names[others.pop()], names[-1] = "speaker", "text"  # the texts are not written yet
    rest = _name_speaker_and_texts([columns[position] for position in others], columns[audio])
    if rest is None:
        return None
    for position, name in zip(others, rest, strict=True):
        names[position] = name
    if "language" in names and "speaker" not in names:
        return None if _could_be_speakers(columns[names.index("language")]) else names
    return names


def find_flag_columns(columns: Mapping[str, Column]) -> set[str]:
    """Finds columns named like `normalized` that hold yes or no instead of a normalised text."""
    texts = [column for name, column in columns.items() if role_of(name) == "text"]
    return {
        name
        for name, column in columns.items()
        if role_of(name) == "normalized_text"
        and (texts or not name.lower().endswith(("text", "transcription")))
        and any(column)
        and _all(column, _FLAG.fullmatch)
        and not any(_are_similar(text, column) for text in texts)
    }


def check_text_is_named(columns: Mapping[str, Column], file: Path | str) -> None:
    """Raises if no column is named as the text, but one of unknown meaning holds sentences.

    Those may be the transcripts or only notes, so the user has to say which.
    """
    schema = ColumnSchema(list(columns), flags=find_flag_columns(columns))
    if {"text", "normalized_text"} & schema.roles.keys():
        return
    for name in schema.extras:
        if is_prose(columns[name]) and _most(
            columns[name], lambda cell: any(map(str.isalpha, cell))
        ):
            raise DataError(
                f'{file} has no column named "text". If "{name}" is the transcript, '
                f'set columns = ["text={name}"]; if not, columns = ["-={name}"].'
            )


def find_audio_column(columns: Sequence[Column]) -> int | None:
    return next(
        (position for position, each in enumerate(columns) if _most(each, is_audio_name)), None
    )


def is_prose(column: Column) -> bool:
    """Tells whether a column holds sentences, as opposed to names or labels."""
    if _most(column, ends_sentence):
        return True
    wordy = _most(column, lambda cell: " " in cell or _UNSPACED_SENTENCE.search(cell))
    return wordy and not _repeats_names(column) and not _all(column, _is_full_name)


def ends_sentence(cell: str) -> bool:
    is_name = _is_full_name(cell) and _ABBREVIATED_NAME.fullmatch(cell)
    return not is_name and _SENTENCE_MARK.search(cell) is not None


def _name_speaker_and_texts(columns: Sequence[Column], audio: Column) -> list[str] | None:
    if any(map(_is_seconds, columns)):
        return None
    match columns:
        case []:
            return []
        case [_]:
            return ["text"]
        case [first, second] if _are_similar(first, second):
            return ["text", "normalized_text"]
        case [first, second] if is_prose(first) and is_prose(second):
            is_ljspeech = not _most(audio, is_audio_name) and _vary_together(first, second)
            return ["text", "normalized_text"] if is_ljspeech else None
        case [first, second] if is_prose(first):
            return ["text", "speaker"]
        case [first, second] if is_prose(second) or _all(first, str.isdigit):
            return ["speaker", "text"]
        case [first, second]:  # both hold single words, so assume the usual order
            looks_swapped = _all(second, str.isdigit) or (
                _repeats_names(second) and _distinct(first)
            )
            return None if looks_swapped else ["speaker", "text"]
        case [first, second, third] if not is_prose(first) and _are_similar(second, third):
            return ["speaker", "text", "normalized_text"]
    return None


def _width(cells: Sequence[str], delimiter: str) -> int:
    """Counts a row's cells, ignoring delimiters that are spaced like punctuation.

    If the row's first delimiter is followed by a space too, all of them count.
    """
    if len(cells) < 3 or cells[1].startswith(" "):
        return len(cells)
    return len(cells) - sum(
        after.startswith(" ")
        and not after.isspace()
        and (delimiter in ",;" or before.endswith(" "))
        for before, after in pairwise(cells[1:])
    )


def _are_similar(first: Column, second: Column) -> bool:
    pairs = [(a.lower(), b.lower()) for a, b in zip(first, second, strict=True) if a and b][:50]
    similar = sum(a == b or SequenceMatcher(None, a[:150], b[:150]).ratio() > 0.7 for a, b in pairs)
    return 2 * similar >= len(pairs) > 0


def _vary_together(first: Column, second: Column) -> bool:
    """Tells two spellings of a text, which both vary, from a text and its label."""
    pairs = {pair for pair in zip(first, second, strict=True) if all(pair)}
    return all(2 * len(set(side)) > len(pairs) for side in zip(*pairs, strict=True))


def _is_id(column: Column) -> bool:
    return _distinct(column) and not is_prose(column) and _all(column, re.compile(r"\d").search)


def _is_language(column: Column) -> bool:
    return _all(column, _LANGUAGE.fullmatch)


def _could_be_speakers(languages: Column) -> bool:
    return _all(languages, _LIKE_INITIALS.fullmatch) and not {"EN", "ZH"} & set(languages)


def _is_code(column: Column) -> bool:
    return _all(column, re.compile(r"[A-Za-z]{2,3}").fullmatch)


def _is_seconds(column: Column) -> bool:
    return _all(column, _DECIMAL.fullmatch) and not _all(column, str.isdigit)


def _is_full_name(cell: str) -> bool:
    return cell.istitle() and cell.count(" ") < 3


def _repeats_names(column: Column) -> bool:
    return 2 * len(set(column)) <= len(column) and _all(
        column, lambda cell: cell.count(" ") < 3 and not ends_sentence(cell)
    )


def _distinct(column: Column) -> bool:
    return len(set(column)) == len(column)


def _all(column: Column, test: Callable[[str], object]) -> bool:
    return all(map(test, filter(None, column)))


def _most(column: Column, test: Callable[[str], object]) -> bool:
    cells = list(filter(None, column))
    return 2 * sum(bool(test(cell)) for cell in cells) >= len(cells) > 0

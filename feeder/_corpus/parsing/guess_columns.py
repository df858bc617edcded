"""Tells from their content what a table's columns are, where no header does or one misleads."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from pathlib import Path

from feeder._codecs.audio import is_audio_name
from feeder._core.errors import DataError
from feeder._corpus.parsing.schema import IGNORED, Schema, role_of

_LANGUAGE = re.compile(
    r"(?i)(all_)?(ar|cs|da|de|el|en|es|fi|fr|he|hi|hu|id|it|ja|jp|ko|kr|nl|pl|pt|ro|ru|sv|th|tr|uk"
    r"|vi|yue|zh|auto|english|chinese|japanese|korean|cantonese)"
    r"([-_]([a-z]{2}|han[st]|latn|cyrl|cmn|yue))?"
)
# Such as "JP" or "en_jo". "EN" and "ZH" are far more often languages.
_LIKE_INITIALS = re.compile(r"[A-Z][A-Za-z]|..[-_](?!us|gb|uk|au|in|cn|tw|hk|br|pt|mx|es)[a-z]{2}")
_ABBREVIATED_NAME = re.compile(r"(\w\.)+\w\.|.+ (\w|Jr|Sr)\.")
_FLAG = re.compile(r"(?i)true|false|yes|no|[tfyn01]")
_DECIMAL = re.compile(r"\d*[.,]\d+|\d+")
_SENTENCE_MARK = re.compile(r"[.!?,;\u2026\u3001\u3002\uff01\uff0c\uff1f][\"'\u201d]?$")
_UNSPACED_SENTENCE = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{6}")

Column = Sequence[str]


def guess_width(rows: Sequence[Sequence[str]], delimiter: str) -> int | None:
    """The usual number of cells in a row; None if two numbers are as usual."""
    counts = Counter(_width(cells, delimiter) for cells in rows if len(cells) > 1).most_common(2)
    if len(counts) == 2 and counts[0][1] == counts[1][1]:
        return None
    return counts[0][0] if counts else 1


def guess_names(rows: Sequence[Sequence[str]], delimiter: str, width: int) -> list[str] | None:
    """A name for each column; None where the content allows two readings."""
    full = [cells for cells in rows if _width(cells, delimiter) == width] or rows
    columns = [[cells[place].strip() for cells in full] for place in range(width)]
    names = [IGNORED] * width
    audio = find_audio(columns) or 0
    names[audio] = "audio"
    others = [place for place in range(width) if place != audio and any(columns[place])]

    def take(name: str, places: Sequence[int], fits: Callable[[Column], bool]) -> None:
        if fitting := [place for place in places if fits(columns[place])]:
            names[fitting[-1]] = name
            others.remove(fitting[-1])

    take("id", [place for place in others if place < audio], _is_id)
    take("duration", others, _is_seconds)
    if len(others) > 1:
        take("language", others, _is_language)
    if len(others) == 3:  # GPT-SoVITS, in a language that is not known here
        take("language", others[1:2], _is_code)
    if len(others) == 1 and not any(columns[-1]) and _repeats_names(columns[others[0]]):
        names[others.pop()], names[-1] = "speaker", "text"  # which is still to be written
    rest = _name_speaker_and_texts([columns[place] for place in others], columns[audio])
    if rest is None:
        return None
    for place, name in zip(others, rest, strict=True):
        names[place] = name
    if "language" in names and "speaker" not in names:
        return None if _could_be_speakers(columns[names.index("language")]) else names
    return names


def find_flags(columns: Mapping[str, Column]) -> set[str]:
    """Columns named like `normalized` that tell whether the text is, and do not hold it."""
    texts = [column for name, column in columns.items() if role_of(name) == "text"]
    return {
        name
        for name, column in columns.items()
        if role_of(name) == "normalized_text"
        and (texts or not name.lower().endswith(("text", "transcription")))
        and any(column)
        and _all(column, _FLAG.fullmatch)
        and not any(_alike(text, column) for text in texts)
    }


def refuse_unnamed_text(columns: Mapping[str, Column], file: Path) -> None:
    """Sentences under a name that is not known may be the transcripts, or mere notes."""
    schema = Schema(list(columns), flags=find_flags(columns))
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


def find_audio(columns: Sequence[Column]) -> int | None:
    return next((place for place, each in enumerate(columns) if _most(each, is_audio_name)), None)


def is_prose(column: Column) -> bool:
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
        case [first, second] if _alike(first, second):
            return ["text", "normalized_text"]
        case [first, second] if is_prose(first) and is_prose(second):
            is_ljspeech = not _most(audio, is_audio_name) and _vary_together(first, second)
            return ["text", "normalized_text"] if is_ljspeech else None
        case [first, second] if is_prose(first):
            return ["text", "speaker"]
        case [first, second] if is_prose(second) or _all(first, str.isdigit):
            return ["speaker", "text"]
        case [first, second]:  # single words on both sides: the usual order, unless it looks off
            looks_off = _all(second, str.isdigit) or (_repeats_names(second) and _distinct(first))
            return None if looks_off else ["speaker", "text"]
        case [first, second, third] if not is_prose(first) and _alike(second, third):
            return ["speaker", "text", "normalized_text"]
    return None


def _width(cells: Sequence[str], delimiter: str) -> int:
    """Not counting delimiters that are spaced like punctuation, if the row's first one is not."""
    if len(cells) < 3 or cells[1].startswith(" "):
        return len(cells)
    return len(cells) - sum(
        after.startswith(" ")
        and not after.isspace()
        and (delimiter in ",;" or before.endswith(" "))
        for before, after in pairwise(cells[1:])
    )


def _alike(first: Column, second: Column) -> bool:
    pairs = [(a.lower(), b.lower()) for a, b in zip(first, second, strict=True) if a and b][:50]
    alike = sum(a == b or SequenceMatcher(None, a[:150], b[:150]).ratio() > 0.7 for a, b in pairs)
    return 2 * alike >= len(pairs) > 0


def _vary_together(first: Column, second: Column) -> bool:
    """As two spellings of a text do, and a text and its label do not."""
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

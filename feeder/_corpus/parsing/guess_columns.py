"""Guesses what a table's columns mean from their content, if the header is absent or unclear."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import combinations, pairwise

from feeder._codecs.audio import is_audio_name
from feeder._corpus.numbers import parse_time
from feeder._corpus.parsing.infer_roles import NOT_A_SENTENCE, Column, holds_text_files
from feeder._corpus.parsing.schema import IGNORED, role_of

_LANGUAGE = re.compile(
    r"(?i)(all_)?(ar|cs|da|de|el|en|es|fi|fr|he|hi|hu|id|it|ja|jp|ko|kr|nl|pl|pt|ro|ru|sv|th|tr|uk"
    r"|vi|yue|zh|auto|english|chinese|japanese|korean|cantonese)"
    r"([-_]([a-z]{2}|han[st]|latn|cyrl|cmn|yue))?"
)
# Codes such as "JP" or "en_jo" could name speakers. "EN" and "ZH" are nearly always languages.
_LIKE_INITIALS = re.compile(r"[A-Z][A-Za-z]|..[-_](?!us|gb|uk|au|in|cn|tw|hk|br|pt|mx|es)[a-z]{2}")
# The other codes of ISO 639-1, and common ones with three letters. Some are names too, as "Jo" is.
_RARE_LANGUAGE = re.compile(
    r"(?i)a[abefkmnsvyz]|b[aeghimnors]|c[aehoruvy]|d[vz]|e[eotu]|f[afjoy]|g[adlnuv]|h[aortyz]"
    r"|i[aegikosu]|jv|k[agijklmnsuvwy]|l[abginotuv]|m[ghiklnrsty]|n[abdegnorvy]|o[cjmrs]|p[ais]"
    r"|qu|r[mnw]|s[acdegiklmnoqrstuw]|t[aegiklnostwy]|u[grz]|v[eo]|w[ao]|xh|y[io]|z[au]"
    r"|ara|cmn|deu|eng|fil|fra|hak|hin|ita|jpn|kor|nan|nld|pol|por|rus|spa|swa|tur|vie|wuu|zho"
    r"|cat|ces|ell|fas|fin|heb|hun|ind|msa|nor|swe|tel|tha|ukr|urd"
)
# A path to a known kind of file, or any name with a folder and a suffix.
_FILE_PATH = re.compile(
    r"(?i).*\w\.(txt|lab|trn|wrd|phn|srt|vtt|[sc]tm|rttm|json|xml|textgrid)"
    r"|.*\w\.(np[yz]|pth?|pkl|bin|ark(:\d+)?|safetensors|h5)"
    r"|\S*[/\\]\S*\w\.[a-z]\w{0,7}"
)
_ABBREVIATED_NAME = re.compile(r"(\w\.)+\w\.|.+ (\w|Jr|Sr)\.")
_FLAG = re.compile(r"(?i)true|false|yes|no|[tfyn01]")
_DECIMAL = re.compile(r"\d*[.,]\d+|\d+")
_SENTENCE_MARK = re.compile(r"[.!?,;\u2026\u3001\u3002\uff01\uff0c\uff1f][\"'\u201d]?$")
_UNSPACED_SENTENCE = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{6}")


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

    if find_span_pair(columns, columns[audio], others):
        return None
    assign("id", [position for position in others if position < audio], _is_id)
    assign("duration", others, _is_seconds)
    if len(others) > 1:
        assign("language", others, _is_language)
    if len(others) == 3:  # perhaps a GPT-SoVITS list in a language that `_LANGUAGE` lacks
        assign("language", others[1:2], partial(_is_language_of, columns[others[0]]))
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


def suggest_names(columns: Sequence[Column]) -> list[str]:
    """Returns a likely name for each column of an ambiguous table, for the user to correct."""
    width = len(columns)
    names = [f"column_{position + 1}" for position in range(width)]
    others = list(range(width))

    def assign(name: str, fits: Callable[[Column], object]) -> None:
        if fitting := [at for at in others if any(columns[at]) and fits(columns[at])]:
            names[fitting[0]] = name
            others.remove(fitting[0])

    names[others.pop(audio := find_audio_column(columns) or 0)] = "audio"
    decimals = [position for position in others if _is_seconds(columns[position])]
    for name, at in zip(
        ("start", "end"),
        find_span_pair(columns, columns[audio], others) or decimals[:2] * (len(decimals) > 1),
        strict=False,
    ):
        names[others.pop(others.index(at))] = name
    assign("text", lambda column: is_prose(column) or holds_text_files(column))
    others = [at for at in others if not (holds_paths(columns[at]) or _is_seconds(columns[at]))]
    assign("id", lambda column: columns.index(column) < audio and _is_id(column))
    if "text" not in names and audio < width - 1:
        assign("text", lambda column: not _all(column, str.isdigit))
    assign("speaker", lambda column: not is_prose(column) and not _is_count(column))
    if "speaker" in names:
        assign("language", lambda column: _all(column, _is_language_code))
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


def is_file_path(cell: str) -> bool:
    is_path = is_audio_name(cell) or _FILE_PATH.fullmatch(cell)
    return bool(is_path and re.match(NOT_A_SENTENCE, cell))


def find_audio_column(columns: Sequence[Column]) -> int | None:
    return next(
        (position for position, each in enumerate(columns) if most_cells(each, is_audio_name)), None
    )


def is_prose(column: Column) -> bool:
    """Tells whether a column holds sentences, as opposed to names or labels."""
    if most_cells(column, ends_sentence):
        return True
    wordy = most_cells(column, lambda cell: " " in cell or _UNSPACED_SENTENCE.search(cell))
    return wordy and not _repeats_names(column) and not _all(column, _is_full_name)


def ends_sentence(cell: str) -> bool:
    is_name = _is_full_name(cell) and _ABBREVIATED_NAME.fullmatch(cell)
    return not is_name and _SENTENCE_MARK.search(cell) is not None


def _name_speaker_and_texts(columns: Sequence[Column], audio: Column) -> list[str] | None:
    if any(map(_is_seconds, columns)):
        return None
    if any(map(holds_paths, columns)):
        return _name_with_text_files(columns)
    match columns:
        case []:
            return []
        case [_]:
            return ["text"]
        case [first, second] if _are_similar(first, second):
            return ["text", "normalized_text"]
        case [first, second] if is_prose(first) and is_prose(second):
            is_ljspeech = not most_cells(audio, is_audio_name) and _vary_together(first, second)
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


def _name_with_text_files(columns: Sequence[Column]) -> list[str] | None:
    """Files of transcripts can stand for the text. No other path is a text or a speaker."""
    names = ["text" if holds_text_files(column) else "speaker" for column in columns]
    others = [column for column in columns if not holds_text_files(column)]
    is_clear = len(set(names)) == len(names) and "text" in names
    return names if is_clear and not any(holds_paths(x) or is_prose(x) for x in others) else None


def find_span_pair(
    columns: Sequence[Column], audio: Column, positions: Sequence[int]
) -> tuple[int, int] | None:
    """Finds two columns that behave like a start and an end, in rows that share audio files."""
    if not any(audio) or 4 * len(set(filter(None, audio))) > 3 * sum(map(bool, audio)):
        return None
    numbers = {
        at: list(map(parse_time, columns[at]))
        for at in positions
        if all(_DECIMAL.fullmatch(cell) or ":" in cell for cell in columns[at])
    }
    for start, end in combinations(numbers, 2):
        is_distinct = 4 * len(set(zip(audio, numbers[start], strict=True))) > 3 * len(audio)
        if is_distinct and all(map(float.__lt__, numbers[start], numbers[end])):
            return start, end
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


def _is_language_of(speakers: Column, codes: Column) -> bool:
    """Short names look like codes too, so most speakers must keep to one language."""
    pairs = set(zip(speakers, codes, strict=True))
    are_codes = _all(codes, _is_language_code)
    return are_codes and not is_prose(speakers) and 2 * len(pairs) < 3 * len(set(speakers))


def _is_language_code(cell: str) -> bool:
    return bool(_LANGUAGE.fullmatch(cell) or _RARE_LANGUAGE.fullmatch(cell))


def _is_count(column: Column) -> bool:
    return _distinct(column) and _all(column, re.compile(r"\d{4,}").fullmatch)


def holds_paths(column: Column) -> bool:
    return most_cells(column, is_file_path)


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


def most_cells(column: Column, test: Callable[[str], object]) -> bool:
    cells = list(filter(None, column))
    return 2 * sum(bool(test(cell)) for cell in cells) >= len(cells) > 0

"""Finds the spans, channels and transcripts that manifests keep under less usual names.

Such a name may also mean something else: `channel` may be a YouTube channel, and `length` a number
of words. So a column gets its role only if its cells fit, and it stays an extra column as well.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence, Set
from functools import lru_cache
from typing import NamedTuple

from feeder._corpus.numbers import parse_time

SECONDS, MILLISECONDS, SAMPLES, FRAMES = "seconds", "milliseconds", "samples", "frames"
UNSURE = "unsure"
"""In place of a unit, for times that may not be those of a span at all."""
FROM_0, FROM_1, LETTERS = "counted from 0", "counted from 1", "letters"
CHANNEL_LETTERS = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
NOT_A_SENTENCE = r"(?!(?:[^ /\\]+ ){3})"
"""A pattern for the start of a path. A sentence may end with a file's name too."""
EMPTY_CELLS = frozenset({"", "nan", "null", "none"})
"""How programs write a missing number, in lower case."""

_UNITS = {
    MILLISECONDS: "ms|msecs?|millis|milliseconds?",
    SAMPLES: "(?:n|num)?samples?",
    FRAMES: "frames?",
    SECONDS: "s|secs?|seconds?|h?h?mm?ss?(?:ms|f+)?",
}
_ANY_UNIT = "|".join(_UNITS.values())
_TIME_WORDS = {
    "start": "start|begin|beg|onset|offset|from|[tx]min",
    "end": "end|stop|finish|to|[tx]max",
    "duration": "duration|dur|length|len",
}
_TIME_NAME = re.compile(
    rf"(?:segment|seg|utterance|utt|clip|audio|chunk|cut|span|time|t)?(?P<before>{_ANY_UNIT})?"
    rf"(?P<word>{'|'.join(_TIME_WORDS.values())})"
    rf"(?:time|timestamp|ts|offset|pos|position|point)?(?:in)?(?P<after>{_ANY_UNIT})?(?:idx|index)?"
)
# Names such as `speech_start` may give a span, or only describe the clip.
_OTHER_TIME_NAME = re.compile(r"(?i).+[_ ](start|begin|end|stop)(?:[_ ](?:time|s|sec|ms))?")
# With whole numbers, these may count words or characters just as well as seconds.
_VAGUE_TIME_NAME = re.compile(r"from|to|.*(idx|index)")
_SAMPLE_COUNT = re.compile(r"(?:n|num)?(samples|frames)")
_CHANNEL_NUMBER = re.compile(r"\[?\d\d?(\.0)?\]?")
_CHANNEL_BASES = {
    **dict.fromkeys(("channelselector", "channelindex", "channelidx"), FROM_0),
    "channelfrom1": FROM_1,
    **dict.fromkeys(("channel", "channelid", "channelnumber", "channelnum", "channelno"), ""),
    **dict.fromkeys(("audiochannel", "chan", "ch"), ""),
}
_TEXT_NAMES = ("words", "wrd")
_TEXT_FILE_NAME = re.compile(r"(text|txt|transcript|transcription|lab)(file|path|file(path|name))")
_TEXT_FILE = re.compile(rf"(?i){NOT_A_SENTENCE}.*\w\.(txt|lab|trn)")

Column = Sequence[str]


class Inferred(NamedTuple):
    """The column that has a role, and its unit. The unit is empty if only the audio can tell."""

    position: int
    unit: str = ""


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@lru_cache(maxsize=1024)
def is_time_name(name: str) -> bool:
    return _time_meaning(name) is not None


def is_channel_name(name: str) -> bool:
    return plain_name(name) in _CHANNEL_BASES


def holds_text_files(column: Column) -> bool:
    cells = list(filter(None, column))
    return 2 * sum(bool(_TEXT_FILE.fullmatch(cell)) for cell in cells) > len(cells)


def infer_roles(known: Set[str], others: Mapping[int, tuple[str, Column]]) -> dict[str, Inferred]:
    """Finds the roles that are not `known`, in the name and first cells of each other column."""
    columns = {at: (plain_name(name), cells) for at, (name, cells) in others.items()}
    found = _span_columns(known, others)
    lacks_text = not known & {"text", "normalized_text"}
    for at, (name, cells) in columns.items():
        if name in _CHANNEL_BASES and (unit := _channel_unit(name, cells)) is not None:
            found.setdefault("channel", Inferred(at, unit))
        elif lacks_text and _TEXT_FILE_NAME.fullmatch(name) and _are_own_text_files(cells):
            found.setdefault("text_file", Inferred(at))
        elif lacks_text and name in _TEXT_NAMES and any(map(str.isalpha, "".join(cells))):
            found.setdefault("text", Inferred(at))
    return found


def _span_columns(
    known: Set[str], columns: Mapping[int, tuple[str, Column]]
) -> dict[str, Inferred]:
    found: dict[str, Inferred] = {}
    # An offset is a start in NeMo, but the end of whatever has an onset.
    has_onset = any("onset" in name.lower() for name, _ in columns.values())
    meanings = {at: meaning for at, (x, _) in columns.items() if (meaning := _time_meaning(x))}
    for at, (word, role, unit) in sorted(meanings.items(), key=lambda x: x[1][2] == UNSURE):
        name, cells = columns[at]
        if _mostly(cells, _is_time):
            role = "end" if word == "offset" and has_onset else role
            if not unit and all(cell.isdigit() for cell in cells if cell):
                if word in ("length", "len"):
                    continue
                unit = UNSURE if _VAGUE_TIME_NAME.fullmatch(plain_name(name)) else ""
            is_needed = unit != UNSURE or not known >= {"start", "duration"}
            if role not in known and is_needed:
                found.setdefault(role, Inferred(at, unit))
    roles = known | found.keys()
    if "end" in roles or "start" not in roles:
        found.pop("duration", None)
    # One time alone could be anything, unless it counts samples.
    is_pair = "start" in roles and bool(roles & {"end", "duration"})
    return {role: each for role, each in found.items() if is_pair or each.unit == SAMPLES}


def _time_meaning(name: str) -> tuple[str, str, str] | None:
    """Returns the main word of a time's name, its role and its unit."""
    if count := _SAMPLE_COUNT.fullmatch(plain_name(name)):
        return name, "duration", count[1]
    if not (match := _TIME_NAME.fullmatch(plain_name(name))):
        other = _OTHER_TIME_NAME.fullmatch(name)
        return other and (other[1], _key_matching(_TIME_WORDS, other[1].lower()), UNSURE)
    word, unit = match["word"], match["before"] or match["after"] or ""
    return word, _key_matching(_TIME_WORDS, word), _key_matching(_UNITS, unit)


def _are_own_text_files(column: Column) -> bool:
    """A file that many rows share, such as a book, is not the transcript of any one of them."""
    cells = list(filter(None, column))
    return not cells or (holds_text_files(cells) and 2 * len(set(cells)) > len(cells))


def _is_time(cell: str) -> bool:
    return not math.isnan(parse_time(cell))


def _key_matching(patterns: Mapping[str, str], text: str) -> str:
    return next((key for key, pattern in patterns.items() if re.fullmatch(pattern, text)), "")


def _channel_unit(name: str, column: Column) -> str | None:
    """Returns how a column names channels, or None if it holds something else."""
    if _CHANNEL_BASES[name]:
        return _CHANNEL_BASES[name]
    if _mostly(column, _CHANNEL_NUMBER.fullmatch):
        return ""
    return LETTERS if _mostly(column, CHANNEL_LETTERS.__contains__) else None


def _mostly(column: Column, test: Callable[[str], object]) -> bool:
    """A few bad cells do not change what a column means. Their rows are left out later."""
    cells = [cell for each in column if (cell := each.strip().lower()) not in EMPTY_CELLS]
    return 2 * sum(bool(test(cell)) for cell in cells) >= len(cells)

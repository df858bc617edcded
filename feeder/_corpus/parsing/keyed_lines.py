"""Reads lists in which each line is a clip's name and its text, without a table's delimiter.

a0001 Go on.        a0001:Go on.        ( a0001 "Go on." )        Go on. (a0001)
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from feeder._codecs.audio import is_audio_name
from feeder._corpus.parsing.guess_columns import is_file_path

_KEY = r"(?P<key>(?:\w+://|[A-Za-z]:[\\/])?[^\s,;:=\uff1a\"()]+)"
_DECIMAL = re.compile(r"\d*\.\d+")
_MAX_LEADING_CELLS = 4


class LineForm(NamedTuple):
    """One way of writing a name and a text on a line."""

    pattern: re.Pattern[str]
    delimiter: str | None = None
    """What separates any further cells. None stands for spaces."""
    has_escapes: bool = False

    def split(self, line: str, width: int = 2) -> list[str]:
        """The last of the `width` cells takes the rest of the line."""
        if not (match := self.pattern.fullmatch(line.strip())):
            return [line]
        rest = re.sub(r"\\(.)", r"\1", match["rest"]) if self.has_escapes else match["rest"]
        return [match["key"], *rest.split(self.delimiter, max(width - 2, 0))]


SPACED = LineForm(re.compile(rf"{_KEY}\s+(?P<rest>.*)"))
# fairseq's `a.wav:0:16000` is a span, not a text.
_FORMS = (
    LineForm(re.compile(rf'\(\s*{_KEY}\s+"(?P<rest>.*)"\s*\)'), has_escapes=True),  # Festvox
    LineForm(re.compile(rf"(?:<s>\s*)?(?P<rest>.*?)(?:\s*</s>)?\s+\({_KEY}\)")),  # Sphinx, sclite
    *(
        LineForm(re.compile(rf"{_KEY}\s*{mark}(?P<rest>(?!\d+:\d+$).*)"), mark)
        for mark in ":=\uff1a"
    ),
    SPACED,
)


def find_form(lines: Sequence[str], are_audio: Callable[[Sequence[str]], bool]) -> LineForm | None:
    """Returns the form that most lines have, if their keys look like the names of clips."""
    for form in _FORMS:
        keys = [cells[0] for cells in map(form.split, lines) if len(cells) > 1]
        is_usual = 2 * len(keys) > len(lines) and 2 * len(set(keys)) > len(keys)
        if is_usual and (all(map(_is_clip_name, keys)) or are_audio(keys)):
            return form
    return None


def count_cells(form: LineForm, lines: Sequence[str]) -> int:
    """Counts the cells of lines such as `a.wav 0.5 1.5 Go on.`: paths and times are not text."""
    rows = [row for line in lines if len(row := form.split(line, _MAX_LEADING_CELLS + 2)) > 1]
    width = 2
    while width < _MAX_LEADING_CELLS + 2:
        cells = (row[width - 1].strip() for row in rows if len(row) > width)
        if 2 * sum(bool(_DECIMAL.fullmatch(x) or is_file_path(x)) for x in cells) <= len(rows):
            break
        width += 1
    return width


def _is_clip_name(key: str) -> bool:
    return is_audio_name(key) or any(map(str.isdigit, key))

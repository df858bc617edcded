"""Splits the lines of a table into cells, and works out how they are delimited and quoted."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from feeder._codecs.audio import is_audio_name
from feeder._corpus.parsing.manifests import AUDIO_SUFFIX

Line = tuple[int, str]
"""A line's number and text."""

DELIMITERS = "|\t\uff5c;,"
NO_DELIMITER = "\n"

_MAX_LINES_PER_ROW = 50
_AFTER_AUDIO = re.compile(rf'{AUDIO_SUFFIX}"? *([{DELIMITERS}])|{AUDIO_SUFFIX}( )+\S')
_PIPE_AFTER_AUDIO = re.compile(rf"{AUDIO_SUFFIX} +\S+{AUDIO_SUFFIX}([|\t])")  # after two files
_PIPE_OR_TAB = re.compile("[|\t\uff5c]")
# Commas and semicolons occur in file names too, but there a space tends to follow.
_COMMA_OR_SEMICOLON = re.compile(r'^(?:"[^"]*"|[^/\\,;]*)([,;])(?! .*' + AUDIO_SUFFIX + "$)")


class TableRow(NamedTuple):
    """One row of a delimited file, split into cells."""

    line: int
    cells: list[str]
    quoted: tuple[int, ...] = ()
    """The positions of the cells that were in quotes."""
    unclosed: bool = False
    """Whether a cell opens a quote that never closes."""


def guess_delimiter(lines: Iterable[str]) -> str:
    """Returns the character that most often follows an audio file's name, or the first cell."""
    after_audio: Counter[str] = Counter()
    votes: Counter[str] = Counter()
    for line in map(str.strip, lines):
        if match := _PIPE_AFTER_AUDIO.search(line) or _AFTER_AUDIO.search(line):
            after_audio[match[1] or match[2]] += 1
        elif match := _PIPE_OR_TAB.search(line):
            votes[match[0]] += 1
        else:
            votes[match[1] if (match := _COMMA_OR_SEMICOLON.match(line)) else NO_DELIMITER] += 1
    votes.update(after_audio)
    if after_audio.keys() - {" "}:
        del votes[NO_DELIMITER]
    return votes.most_common(1)[0][0] if votes else NO_DELIMITER


def uses_quotes(lines: Iterable[Line], delimiter: str) -> bool:
    """Tells whether quotes wrap cells, as in CSV, or are ordinary text, as in most lists.

    With pipes or tabs they wrap cells only if some cell needed that, and none has a stray quote.
    """
    if delimiter in ",;":
        return True
    needed = stray = False
    commas = Counter[tuple[bool, bool]]()
    for row in split_rows(lines, delimiter, quotes=True):
        if delimiter != "\t" and not row.quoted and not any('"' in cell for cell in row.cells):
            continue
        for position, cell in enumerate(row.cells):
            is_quoted = position in row.quoted
            if is_quoted and (position == 0 or is_audio_name(cell)):
                return True
            needed |= is_quoted and any(mark in cell for mark in ('"', "\n", delimiter))
            stray |= not is_quoted and '"' in cell
            commas[is_quoted, "," in cell] += 1
        if stray:
            return False
    # Between tabs, Excel also quotes each cell that has a comma.
    is_excel = commas[True, True] > 0 and not commas[True, False] and not commas[False, True]
    return needed or (delimiter == "\t" and is_excel)


def split_rows(lines: Iterable[Line], delimiter: str, *, quotes: bool) -> Iterator[TableRow]:
    splitter = _QuoteSplitter(delimiter)
    rest = iter(lines)
    lookahead: deque[Line] = deque()
    while line := lookahead.popleft() if lookahead else next(rest, None):
        number, text = line
        if not quotes or '"' not in text:
            yield TableRow(number, text.split(delimiter))
            continue
        row = splitter.split(number, text)
        if row.unclosed:
            lookahead.extend(islice(rest, _MAX_LINES_PER_ROW - len(lookahead)))
            row = splitter.extend(row, text, lookahead)
        yield row


class _QuoteSplitter:
    """Splits lines with quoted cells, which may contain delimiters and line breaks."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        escaped = re.escape(delimiter)
        self._closed = re.compile(rf' *"((?:""|\\"|[^"])*)" *(?={escaped}|\Z)')
        self._open = re.compile(r' *"(?:""|[^"])*\Z')
        self._new_row = re.compile(
            rf'{AUDIO_SUFFIX}"? *({escaped}|$)|^[^\s"{escaped}]*\d[\w-]*{escaped}'
        )

    def split(self, number: int, text: str) -> TableRow:
        cells: list[str] = []
        quoted = []
        unclosed = False
        at = 0
        while at <= len(text):
            if match := self._closed.match(text, at):
                quoted.append(len(cells))
                cells.append(re.sub(r'["\\]"', '"', match[1]))
                at = match.end() + 1
            else:
                unclosed |= self._open.match(text, at) is not None
                end = text.find(self._delimiter, at)
                cells.append(text[at:] if end < 0 else text[at:end])
                at += len(cells[-1]) + 1
        return TableRow(number, cells, tuple(quoted), unclosed)

    def extend(self, row: TableRow, text: str, lookahead: deque[Line]) -> TableRow:
        """Joins lines from `lookahead` until the quote closes, but never the next clip's line."""
        for count, (_, more) in enumerate(lookahead, 1):
            if self._new_row.search(more.partition('"')[0]):
                break
            text += "\n" + more
            longer = self.split(row.line, text)
            if (
                any("\n" in longer.cells[position] for position in longer.quoted)
                and not longer.unclosed
            ):
                for _ in range(count):
                    lookahead.popleft()
                return longer
        return row

"""The table reader that the formats share: lists, CSV and TSV, with or without a header."""

import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path

from feeder._corpus.entry import Entries, Skipped
from feeder._corpus.formats import cells, guessing
from feeder._corpus.formats.cells import Line, Row
from feeder._corpus.formats.manifests import AUDIO_SUFFIX
from feeder._corpus.formats.schema import Schema, role_of, split_setting
from feeder._corpus.formats.source import Source
from feeder._errors import DataError, SettingsError

_SAMPLE_LINES = 1000
_MAX_TITLE_LINES = 30
_NAMES_AUDIO = re.compile(AUDIO_SUFFIX)
_EXAMPLE = 'such as columns = ["audio", "speaker", "text"]'


class Table:
    """A delimited file. How it is laid out is settled once, never line by line."""

    def __init__(self, source: Source, file: Path) -> None:
        self._source = source
        self._file = file
        self._names, self._renames = split_setting(source.settings.columns)
        self._header_line = 0
        opening = list(islice(self._lines(), _SAMPLE_LINES))
        self.header: list[str] = []
        self.delimiter = cells.guess_delimiter(text for _, text in opening)
        self._find_header(opening)
        self._quotes = cells.uses_quotes(self._lines(), self.delimiter)
        self.sample = [row.cells for row in islice(self._rows(), _SAMPLE_LINES)]
        self.width = (
            2 if self.delimiter == " " else guessing.guess_width(self.sample, self.delimiter)
        )

    def guess_names(self) -> list[str] | None:
        if self.delimiter == " " or not self.sample:
            return ["audio", "text"]
        return guessing.guess_names(self.sample, self.delimiter, self.width) if self.width else None

    def entries(self, usual_names: Sequence[str] = ()) -> Entries:
        """Columns are named by the settings, the header, `usual_names` or their content."""
        names = self._choose_names(usual_names)
        schema = Schema(names, self._renames)
        roles = schema.roles
        width = len(names)
        needed = 1 + max(place for role, place in roles.items() if not _is_optional(role, roles))
        ends_with_text = roles.get("text") == width - 1
        file = str(self._file)
        for line, row, _, unclosed in self._rows():
            while len(row) > width and not row[-1].strip():
                row.pop()
            if len(row) > width and ends_with_text and self._is_more_text(row, width):
                row[width - 1 :] = [self.delimiter.join(row[width - 1 :])]
            if unclosed:
                yield Skipped(file, line, "a quoted cell opens here and never closes")
            elif not needed <= len(row) <= width:
                how = "few" if len(row) < needed else "many"
                yield Skipped(file, line, f"too {how} fields: {len(row)} for {', '.join(names)}")
            else:
                yield schema.entry(row + [""] * (width - len(row)), file, line)

    def _is_more_text(self, row: Sequence[str], width: int) -> bool:
        """One comma too many could also be a decimal comma, or begin a column without a name."""
        if self.delimiter in "| ":
            return True
        return width == 2 and all(cell.startswith(" ") for cell in row[width:])

    def _choose_names(self, usual_names: Sequence[str]) -> Sequence[str]:
        if self._names:
            return self._names
        if missing := self._renames.keys() - {name.lower() for name in self.header}:
            raise SettingsError(
                f'`columns` refers to "{min(missing)}", which is not in the header of {self._file}.'
            )
        if self.header:
            return self._check_header()
        if names := usual_names or self.guess_names():
            return names
        raise DataError(
            f"Cannot tell what the columns of {self._file} are, in lines such as "
            f'"{self.delimiter.join(self.sample[0])[:200]}". Name them, {_EXAMPLE}.'
        )

    def _check_header(self) -> list[str]:
        names = list(self.header)
        schema = Schema(names, self._renames)
        rows = [row for row in self.sample if len(row) >= len(names)]
        columns = [[row[place].strip() for row in rows] for place in range(len(names))]
        if "audio" not in schema.roles and (place := guessing.find_audio(columns)) is not None:
            names[place] = "audio"
        elif not {"audio", "id"} & schema.roles.keys():
            raise DataError(f"No column of {self._file} names audio. Name them, {_EXAMPLE}.")
        if not self._renames and not {"text", "normalized_text"} & schema.roles.keys():
            for name, place in Schema(names).extras.items():
                if guessing.is_prose(columns[place]):
                    raise DataError(
                        f'{self._file} has no column named "text". If "{name}" is the transcript, '
                        f'set columns = ["text={name}"]; if not, columns = ["-={name}"].'
                    )
        return names

    def _find_header(self, opening: Sequence[Line]) -> None:
        """The line with most known names, above the first clip. What precedes it is a title."""
        below = list(dropwhile(lambda line: not _NAMES_AUDIO.search(line[1]), opening))
        lists_files = 2 * sum(bool(_NAMES_AUDIO.search(text)) for _, text in below) > len(below)
        most = 0
        for number, text in opening[: min(_MAX_TITLE_LINES, len(opening) - len(below))]:
            for delimiter in (self.delimiter, *cells.DELIMITERS):
                (row,) = cells.split_rows([(number, text)], delimiter, quotes=True)
                names = [cell.strip().lstrip("# ") for cell in row.cells]
                roles = {role_of(self._renames.get(name.lower(), name)) for name in names} - {None}
                fits = len(names) > 1 or self.delimiter == cells.NO_DELIMITER
                if not lists_files:  # then a clip's line, whose text is "file", looks much alike
                    fits &= bool(roles & {"audio", "id"}) and len(roles) >= min(2, len(names))
                if fits and len(roles) > most:
                    most = len(roles)
                    header = number, names, delimiter
        if most:
            self._header_line, self.header, self.delimiter = header

    def _lines(self) -> Iterator[Line]:
        for number, text in self._source.lines(self._file):
            if number > self._header_line and not (number == 1 and text.lstrip('"')[:4] == "sep="):
                yield number, text

    def _rows(self) -> Iterator[Row]:
        """Without comments, empty rows, and the repeated headers of files that were joined."""
        lines = (line for line in self._lines() if not _is_comment(line[1], self.delimiter))
        for row in cells.split_rows(lines, self.delimiter, quotes=self._quotes):
            is_header = self.header and list(map(str.strip, row.cells)) == self.header
            if not is_header and "".join(row.cells).strip():
                yield row


def _is_optional(role: str, roles: dict[str, int]) -> bool:
    return role == "normalized_text" and "text" in roles


def _is_comment(text: str, delimiter: str) -> bool:
    """A file's name can begin with # too."""
    if not text.startswith("#"):
        return False
    return text[1:2] in " #" or (delimiter not in text and not _NAMES_AUDIO.search(text))

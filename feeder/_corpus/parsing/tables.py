"""Reads delimited files: lists, CSV and TSV, with or without a header."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from statistics import mode

from feeder._core.errors import DataError, SettingsError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.parsing import ambiguous_columns, cells, guess_columns, keyed_lines
from feeder._corpus.parsing.cells import Line, TableRow
from feeder._corpus.parsing.clip_arrays import with_arrays
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.infer_roles import holds_text_files
from feeder._corpus.parsing.listed_audio import finds_audio, names_audio, row_id
from feeder._corpus.parsing.manifests import AUDIO_SUFFIX
from feeder._corpus.parsing.schema import (
    IGNORED,
    TEXT_ROLES,
    ColumnSchema,
    parse_columns_setting,
    role_of,
)
from feeder._io.urls import is_dir, join

_SAMPLE_LINES = 1000
_MAX_TITLE_LINES = 30
_NAMES_AUDIO = re.compile(AUDIO_SUFFIX)
_PATH_AND_SAMPLES = re.compile(rf"{AUDIO_SUFFIX}\t\d{{3,}}$")


class DelimitedFile:
    """A CSV, TSV or pipe-separated manifest, whose delimiter, quoting and header are detected.

    The layout is decided once for the whole file, never line by line.
    """

    def __init__(self, corpus: CorpusFiles, file: Path) -> None:
        self._corpus = corpus
        self._file = file
        self._names, self._renames = parse_columns_setting(corpus.settings.columns)
        self._header_line = 0
        opening = list(islice(self._lines(), _SAMPLE_LINES))
        self.header: list[str] = []
        self.delimiter = cells.guess_delimiter(text for _, text in opening)
        self._find_header(opening)
        if not (self.header or self._names):
            self._find_text_header(opening)
        self._root = self._find_root(opening)
        self._unknown_header = self._find_unknown_header(opening)
        self.form, self._form_width = self._find_form(opening)
        if self.form:
            self.delimiter = self.form.delimiter or " "
        self._quotes = not self.form and cells.uses_quotes(self._lines(), self.delimiter)
        self.sample = [row.cells for row in islice(self._rows(), _SAMPLE_LINES)]
        self._usual_cells = mode(map(len, self.sample)) if self.sample else 0
        self.width: int | None = self._form_width
        if not self.form and self.delimiter != " ":
            self.width = guess_columns.guess_width(self.sample, self.delimiter)

    def guess_names(self) -> list[str] | None:
        if self._root:
            return ["audio", IGNORED]
        if self._usual_cells < 2 and (self.delimiter == " " or not self.sample):
            return ["audio", "text"]
        if not self.width:
            return None
        names = guess_columns.guess_names(self.sample, self.delimiter, self.width)
        if names and self._unknown_header and "text" in names:
            # Lists without a header have a usual order of columns, but other tables do not.
            texts = self._columns(self.width)[names.index("text")]
            is_clear = guess_columns.is_prose(texts) or holds_text_files(texts) or not any(texts)
            return names if is_clear else None
        # In a line such as "id1 a.wav", a label is far more likely than a text.
        return None if self.form and names == ["text", "audio"] else names

    def entries(self, usual_names: Sequence[str] = ()) -> Entries:
        """Yields the clips. Settings, header, `usual_names` or else content name the columns."""
        names = self._choose_names(usual_names)
        width = len(names)
        named = dict(zip(self.header, self._columns(len(self.header)), strict=True))
        flags = () if self._names else guess_columns.find_flag_columns(named)
        schema = ColumnSchema(names, self._renames, flags, self._columns(width))
        if self.header and not self._names and not self._has_audio(schema):
            schema = schema.without_audio()
        if len(named) == width and not self._names:
            ambiguous_columns.check_roles(schema, named, self._corpus.settings.columns, self._file)
        labels = self._names or self.header or self._unknown_header
        numbered = [f"column {position + 1}" for position in range(width)]
        self._corpus.metadata.columns |= schema.uses(labels if len(labels) == width else numbered)
        roles = schema.roles
        needed = 1 + max(
            position for role, position in roles.items() if not _is_optional(role, roles)
        )
        ends_with_text = roles.get("text") == width - 1
        file = str(self._file)
        root = self._usable_root()
        for number, (line, row, quoted, unclosed) in enumerate(self._rows()):
            overflows = roles.get("text") not in quoted and self._text_overflows(row, width, roles)
            while len(row) > width and not row[-1].strip():
                row.pop()
            if len(row) > width and ends_with_text and self._extra_cells_are_text(row, width):
                row[width - 1 :] = [self.delimiter.join(row[width - 1 :])]
            if unclosed:
                yield SkippedClip(file, line, "a quoted cell opens here and never closes")
            elif not needed <= len(row) <= width:
                how = "few" if len(row) < needed else "many"
                yield SkippedClip(
                    file, line, f"too {how} fields: {len(row)} for {', '.join(names)}"
                )
            elif overflows:
                yield SkippedClip(file, line, "the text seems to run into the next field; quote it")
            else:
                entry = schema.entry(row + [""] * (width - len(row)), file, line)
                if root and isinstance(entry, ClipEntry):
                    entry.id, entry.audio = entry.audio, str(root / entry.audio)
                if not schema.has_audio and isinstance(entry, ClipEntry):
                    entry.id = entry.id or row_id(file, number)
                    entry = with_arrays(entry, {})
                yield entry

    def _has_audio(self, schema: ColumnSchema) -> bool:
        """A table with texts has none, unless it lists audio or its ids are those of files."""
        roles = schema.roles
        if "audio" in roles or not roles.keys() & TEXT_ROLES:
            return True
        columns = self._columns(len(self.header))
        return "id" in roles and names_audio(self._corpus, self._file, columns[roles["id"]])

    def _text_overflows(self, row: Sequence[str], width: int, roles: dict[str, int]) -> bool:
        """Tells whether an unquoted delimiter split the text, so the next cell continues it."""
        after = roles.get("text", width) + 1
        if after >= min(width, len(row)) or after == roles.get("normalized_text"):
            return False
        cell = row[after].rstrip()
        is_spaced = cell.startswith(" ") and not row[1].startswith(" ")
        if len(row) > max(width, self._usual_cells):
            return is_spaced or guess_columns.ends_sentence(cell)
        # Notes end like sentences too, so a row of the usual length needs more evidence.
        is_label = after in (roles.get("speaker"), roles.get("language"))
        return sum((is_spaced, is_label, len(row) > width)) > 1 and guess_columns.ends_sentence(
            cell
        )

    def _extra_cells_are_text(self, row: Sequence[str], width: int) -> bool:
        """Tells whether surplus cells continue the text.

        One comma too many could also be a decimal comma, or begin a column without a name.
        """
        if self.delimiter in "| ":
            return True
        return width == 2 and all(cell.startswith(" ") for cell in row[width:])

    def _choose_names(self, usual_names: Sequence[str]) -> Sequence[str]:
        if self._names:
            self._check_names_cover_rows()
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
            f"Cannot tell what the columns of {self._file} are. {self._naming_remedy()}"
        )

    def _check_names_cover_rows(self) -> None:
        """Otherwise the surplus cells would become a part of the text."""
        if self.delimiter == " " or (self.width or 0) <= len(self._names):
            return
        is_longer = [any(map(str.strip, row[len(self._names) :])) for row in self.sample]
        is_usual = 2 * sum(len(row) == self.width for row in self.sample) > len(self.sample)
        if all(is_longer) and is_usual:
            raise DataError(
                f"Every row of {self._file} has more fields than the {len(self._names)} that "
                f"`columns` names. {self._naming_remedy()}"
            )

    def _naming_remedy(self) -> str:
        width = len(self.header) or self.width or min(len(x) for x in self.sample if len(x) > 1)
        row = next((row for row in self.sample if len(row) >= width), self.header)
        names = guess_columns.suggest_names(self._columns(width))
        return (
            f'It has lines such as "{self.delimiter.join(row)[:200]}". Give each of the {width} '
            f"columns a name, for example columns = {json.dumps(names)}. Check that this fits "
            'your file: a name such as "column_3" makes an extra column, and "-" ignores one.'
        )

    def _check_header(self) -> list[str]:
        names = list(self.header)
        columns = self._columns(len(names))
        roles = ColumnSchema(names, self._renames, (), columns).roles
        if (
            "audio" not in roles
            and (position := guess_columns.find_audio_column(columns)) is not None
        ):
            names[position] = "audio"
        elif not {"audio", "id", *TEXT_ROLES} & roles.keys():
            raise DataError(f"No column of {self._file} names audio. {self._naming_remedy()}")
        if not self._renames:
            ambiguous_columns.check_text_is_named(
                dict(zip(names, columns, strict=True)), self._file
            )
        return names

    def _columns(self, width: int) -> list[list[str]]:
        rows = [row for row in self.sample if len(row) >= width]
        return [[row[position].strip() for row in rows] for position in range(width)]

    def _find_header(self, opening: Sequence[Line]) -> None:
        """Picks the line with the most known names above the first clip, and skips any title."""
        below = list(dropwhile(lambda line: not _NAMES_AUDIO.search(line[1]), opening))
        lists_files = 2 * sum(bool(_NAMES_AUDIO.search(text)) for _, text in below) > len(below)
        most = 0
        for number, text in opening[: min(_MAX_TITLE_LINES, len(opening) - len(below))]:
            for delimiter in (self.delimiter, *cells.DELIMITERS):
                (row,) = cells.split_rows([(number, text)], delimiter, quotes=True)
                names = [cell.strip().lstrip("# ") for cell in row.cells]
                roles = {role_of(self._renames.get(name.lower(), name)) for name in names} - {None}
                fits = len(names) > 1 or self.delimiter == cells.NO_DELIMITER
                if not lists_files:  # a clip whose text is "file" could then pass for a header
                    fits &= bool(roles & {"audio", "id"}) and len(roles) >= min(2, len(names))
                if fits and len(roles) > most:
                    most = len(roles)
                    header = number, names, delimiter
        if most:
            self._header_line, self.header, self.delimiter = header

    def _find_text_header(self, opening: Sequence[Line]) -> None:
        """Finds the header of a table that has texts, but neither audio nor ids."""
        if 2 * sum(bool(_NAMES_AUDIO.search(text)) for _, text in opening) >= len(opening):
            return
        for number, text in opening[:_MAX_TITLE_LINES]:
            delimiter = max(cells.DELIMITERS, key=text.count)
            delimiter = delimiter if delimiter in text else cells.NO_DELIMITER
            (row,) = cells.split_rows([(number, text)], delimiter, quotes=True)
            names = [cell.strip().lstrip("# ") for cell in row.cells]
            if ColumnSchema(names, self._renames).roles.keys() & TEXT_ROLES:
                # In a list without a header, a clip's text may be a word such as "sentence".
                first_cells = [line.partition(delimiter)[0].strip('" ') for _, line in opening]
                is_first = number == opening[0][0] or role_of(names[0])
                if is_first and not names_audio(self._corpus, self._file, first_cells):
                    self._header_line, self.header, self.delimiter = number, names, delimiter
                return

    def _find_unknown_header(self, opening: Sequence[Line]) -> list[str]:
        """Finds a first row of names that mean nothing here, so that it is not taken for a clip."""
        if self.header or self._root or len(opening) < 2 or self.delimiter not in cells.DELIMITERS:
            return []
        first, second = (
            next(cells.split_rows([x], self.delimiter, quotes=True)) for x in opening[:2]
        )
        names = [cell.strip() for cell in first.cells]
        at = guess_columns.find_audio_column([[cell.strip()] for cell in second.cells])
        if at is None or len(names) != len(second.cells) or _NAMES_AUDIO.search(opening[0][1]):
            return []
        is_clip = any(map(str.isdigit, names[at])) or any(map(guess_columns.ends_sentence, names))
        if is_clip or finds_audio(self._corpus, self._file, [names[at]]):
            return []
        self._header_line = first.line
        return names

    def _find_root(self, opening: Sequence[Line]) -> Path | None:
        """Finds the folder on the first line of a fairseq list, above paths and sample counts."""
        if self.header or len(opening) < 2:
            return None
        (number, first), *rest = opening
        is_folder = "\t" not in first and not _NAMES_AUDIO.search(first) and first[0] != "#"
        if not is_folder or not all(_PATH_AND_SAMPLES.search(text) for _, text in rest):
            return None
        self._header_line = number
        return join(self._file.parent, first.strip())

    def _find_form(self, opening: Sequence[Line]) -> tuple[keyed_lines.LineForm | None, int]:
        """Returns the form and the width of lines such as "a0001 Go on.", if the file has those."""
        lines = [text for _, text in opening if not _is_comment(text, " ")]
        if self.header or self._root or len(self._names) == 1 or self.delimiter not in " ,;\n":
            return None, 2
        if self.delimiter == " ":  # it follows the name of an audio file
            width = len(self._names) or keyed_lines.count_cells(keyed_lines.SPACED, lines)
            return (keyed_lines.SPACED if width > 2 else None), width  # else quotes may be needed
        form = keyed_lines.find_form(lines, partial(finds_audio, self._corpus, self._file))
        # A comma in a text looks like a delimiter, but then the first cell is not a clip's name.
        first_cells = [line.split(self.delimiter)[0].strip(' "') for line in lines]
        if not form or finds_audio(self._corpus, self._file, first_cells):
            return None, 2
        return form, len(self._names) or keyed_lines.count_cells(form, lines)

    def _usable_root(self) -> Path | None:
        """Returns the list's own folder, unless it does not exist here or `audio_root` is set."""
        is_here = self._root and is_dir(self._root)
        return self._root if is_here and not self._corpus.settings.audio_root else None

    def _lines(self) -> Iterator[Line]:
        for number, text in self._corpus.lines(self._file):
            if number > self._header_line and not (number == 1 and text.lstrip('"')[:4] == "sep="):
                yield number, text

    def _rows(self) -> Iterator[TableRow]:
        """Yields the rows, without comments, empty rows and repeated headers of joined files."""
        lines = (line for line in self._lines() if not _is_comment(line[1], self.delimiter))
        if form := self.form:
            yield from (TableRow(line, form.split(text, self._form_width)) for line, text in lines)
            return
        for row in cells.split_rows(lines, self.delimiter, quotes=self._quotes):
            if self.delimiter == " " and not (self.header or self._names) and len(row.cells) > 2:
                row.cells[1:] = [" ".join(row.cells[1:])]
            is_header = self.header and list(map(str.strip, row.cells)) == self.header
            if not is_header and "".join(row.cells).strip():
                yield row


def _is_optional(role: str, roles: dict[str, int]) -> bool:
    return role == "channel" or (role in ("normalized_text", "text_file") and "text" in roles)


def _is_comment(text: str, delimiter: str) -> bool:
    """Tells a comment from a row whose file name begins with #."""
    if not text.startswith("#"):
        return False
    return text[1:2] in " #" or (delimiter not in text and not _NAMES_AUDIO.search(text))

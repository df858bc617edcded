"""Refuses named columns that could be read in two ways, and offers a `columns` setting for each."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from feeder._core.errors import DataError
from feeder._corpus.parsing.guess_columns import (
    find_flag_columns,
    find_span_pair,
    holds_paths,
    is_file_path,
    is_prose,
    most_cells,
)
from feeder._corpus.parsing.infer_roles import Column
from feeder._corpus.parsing.schema import (
    TEXT_ROLES,
    ColumnSchema,
    columns_setting,
    parse_columns_setting,
    role_of,
)


def check_text_is_named(columns: Mapping[str, Column], file: Path | str) -> None:
    """Raises if no column is named as the text, but one of unknown meaning holds sentences.

    Those may be the transcripts or only notes, so the user has to say which.
    """
    schema = ColumnSchema(list(columns), None, find_flag_columns(columns), list(columns.values()))
    if TEXT_ROLES & schema.roles.keys():
        return
    for name in schema.extras:
        if is_prose(columns[name]) and most_cells(
            columns[name], lambda cell: any(map(str.isalpha, cell))
        ):
            raise DataError(
                f'{file} has no column named "text". If "{name}" is the transcript, '
                f'set columns = ["text={name}"]; if not, columns = ["-={name}"].'
            )


def check_roles(
    schema: ColumnSchema, columns: Mapping[str, Column], setting: Sequence[str] | None, file: object
) -> None:
    """Raises if the cells of named columns suggest that `schema` would misread them."""
    names, cells = list(columns), list(columns.values())
    chosen = parse_columns_setting(setting)[1]
    for role in ("text", "normalized_text", "speaker"):
        at = schema.roles.get(role)
        if at is not None and holds_paths(cells[at]) and names[at].lower() not in chosen:
            as_extra, as_role = (
                columns_setting(setting, {names[at]: new}) for new in (f"{role}_path", role)
            )
            raise DataError(
                f'The column "{names[at]}" of {file} holds file paths, such as '
                f'"{next(filter(is_file_path, cells[at]))}", so it may not be the {role}. To keep '
                f"it as an extra column, set {as_extra}. To use the paths as they are, set "
                f"{as_role}."
            )
    audio = schema.roles.get("audio")
    extras = [at for at in sorted(schema.extras.values()) if names[at].lower() not in chosen]
    if audio is None or "end" in schema.roles or schema.roles.keys() >= {"start", "duration"}:
        return
    if "start" in schema.roles:
        _check_one_start(names[schema.roles["start"]], [names[at] for at in extras], setting, file)
    elif pair := find_span_pair(cells, cells[audio], extras):
        start, end = (names[at] for at in pair)
        as_span = columns_setting(setting, {start: "start", end: "end"})
        raise DataError(
            f'Several rows of {file} have the same audio file. If "{start}" and "{end}" are the '
            f"times of a part of that file, set {as_span}. If they are not, set "
            f"{columns_setting(setting, {start: start, end: end})}."
        )


def _check_one_start(
    start: str, extras: Sequence[str], setting: Sequence[str] | None, file: object
) -> None:
    """Beside another start, `offset` may be the end."""
    if other := next((name for name in extras if role_of(name) == "start"), None):
        raise DataError(
            f'Both "{start}" and "{other}" of {file} could be the start of a span. If "{start}" is '
            f"its end, set {columns_setting(setting, {other: 'start', start: 'end'})}. If it is "
            f"the start, set {columns_setting(setting, {other: other, start: 'start'})}."
        )

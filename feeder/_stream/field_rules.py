"""The clips that a stream's fields cannot be made for."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from feeder._batch.builder import Builder
from feeder._batch.items import Items
from feeder._batch.kinds import Column, Speaker, Tokens
from feeder._errors import SettingsError
from feeder._settings import suggest
from feeder._stream.clips import BUILT_IN_COLUMNS, UNKNOWN, StreamClips

Mask = NDArray[np.bool_]
# The cause, the clips that it refuses, and what there is to say about one of them.
Rule = tuple[str, Mask, Callable[[int], str]]


def field_rules(table: StreamClips, builder: Builder, place: str) -> Iterator[Rule]:
    seconds = table.seconds()

    def length(clip: int) -> str:
        return f"{seconds[clip]:.3g} s"

    if builder.has(Tokens):
        yield "without text", table.token_counts == 0, table.id
        yield (
            "with symbols that the table lacks",
            table.with_unknown_symbols(),
            lambda clip: ", ".join(map(repr, table.unknown_symbols(clip))),
        )
    if builder.has(Speaker):
        yield (
            "with a speaker that the table lacks",
            table.speakers == UNKNOWN,
            lambda clip: repr(table.cell(clip, "speaker")),
        )
    everything = Items(table, np.arange(len(table)), builder.crop)
    for name, field in builder.fields.items():
        if name in builder.padded:
            empty = builder.padded[name].lengths(everything) == 0
            yield f"too short for one frame of `{name}`", empty, length
        elif isinstance(field, Column):
            yield _column_rule(table, field, place)


def _column_rule(
    table: StreamClips, field: Column, place: str
) -> tuple[str, Mask, Callable[[int], str]]:
    for source in table.sources:
        if field.column not in (known := [*BUILT_IN_COLUMNS, *source.index.extras]):
            raise SettingsError(
                f"{place}: the corpus `{source.name}` has no column `{field.column}`. "
                f"{suggest(field.column, known)}"
            )
    refused = np.zeros(len(table), dtype=bool)
    if field.dtype is not None:
        refused[:] = [
            not field.accepts(table.cell(clip, field.column)) for clip in range(len(table))
        ]
    cause = f"without a plain number in `{field.column}`"
    return cause, refused, lambda clip: repr(table.cell(clip, field.column))

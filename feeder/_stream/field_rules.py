"""The clips that a stream's fields cannot be made for."""

from collections.abc import Callable, Iterator

import numpy as np

from feeder._batch.builder import Builder
from feeder._batch.fields import PaddedField
from feeder._batch.items import Integers, Items, Mask
from feeder._batch.tracks.arrays import CorpusArray
from feeder._batch.tracks.base import LACKING, Track
from feeder._batch.tracks.kept import Kept
from feeder._batch.tracks.samples import Recording
from feeder._batch.tracks.tokens import TextIds
from feeder._batch.values import Column, Speaker
from feeder._errors import SettingsError
from feeder._settings import suggest
from feeder._stream.clips import BUILT_IN_COLUMNS, UNKNOWN, StreamClips

# The cause, the clips that it refuses, and what there is to say about one of them.
Rule = tuple[str, Mask, Callable[[int], str]]


def field_rules(table: StreamClips, builder: Builder, place: str) -> Iterator[Rule]:
    fields = builder.all_fields
    tracks = [track for top in builder.tracks.values() for track in top.walk()]
    if any(isinstance(track, TextIds) for track in tracks):
        yield "without text", table.token_counts == 0, table.id
        yield (
            "with symbols that the table lacks",
            table.with_unknown_symbols(),
            lambda clip: ", ".join(map(repr, table.unknown_symbols(clip))),
        )
    if any(isinstance(field, Speaker) for field in fields.values()):
        yield (
            "with a speaker that the table lacks",
            table.speakers == UNKNOWN,
            lambda clip: repr(table.cell(clip, "speaker")),
        )
    for track in tracks:
        if isinstance(track, Recording) and track.column:
            check_column(table, track.column, place)

    for name, field in fields.items():
        if name in builder.tracks:
            lengths = builder.whole_lengths(name, table)
            yield f"without {_source(builder.tracks[name], name)}", lengths == LACKING, table.id
        if isinstance(field, PaddedField):
            yield from _length_rules(table, field, lengths, _is_known(table, field.track))
        elif isinstance(field, Column):
            yield _column_rule(table, field, place)
    if builder.crop and builder.crop.short_clips == "skip":
        everything = Items(table, np.arange(len(table)))
        wholes = {name: f.cut_from.lengths(everything) for name, f in builder.padded.items()}
        is_known = _is_known(table, *(f.track for f in builder.padded.values() if f.cropped))
        yield "shorter than the crop", builder.crop.too_short(wholes) & is_known, in_seconds(table)


def _is_known(table: StreamClips, *tracks: Track) -> Mask:
    """Until a model's output is prepared, its length is a guess that must leave no clip out."""
    known = np.ones(len(table), dtype=bool)
    for track in (source for top in tracks for source in top.walk()):
        if isinstance(track, Kept) and track.is_model and not track.track.is_sized:
            known &= track.found.present
    return known


def _source(track: Track, name: str) -> str:
    arrays = [f"the array `{t.name}`" for t in track.walk() if isinstance(t, CorpusArray)]
    audio = [f"audio for `{name}`"] if "audio" in track.uses else []
    return " or ".join(dict.fromkeys(arrays + audio))


def in_seconds(table: StreamClips) -> Callable[[int], str]:
    return lambda clip: f"{table.frames[clip] / table.sample_rates[clip]:.3g} s"


def _length_rules(
    table: StreamClips, field: PaddedField, lengths: Integers, is_known: Mask
) -> Iterator[Rule]:
    name, form = field.name, field.form
    empty = lengths < field.padding.length_multiple
    yield f"too short for one frame of `{name}`", empty & is_known, in_seconds(table)

    def length(clip: int) -> str:
        return f"{lengths[clip]:,}"

    if form.min_length:
        yield f"under the min_length of `{name}`", (lengths < form.min_length) & is_known, length
    if form.max_length:
        yield f"over the max_length of `{name}`", (lengths > form.max_length) & is_known, length


def check_column(table: StreamClips, column: str, place: str) -> None:
    """An empty corpus cannot tell which columns it will have."""
    for source in table.sources:
        if len(source.index) and column not in (known := [*BUILT_IN_COLUMNS, *source.index.extras]):
            raise SettingsError(
                f"{place}: the corpus `{source.name}` has no column `{column}`. "
                f"{suggest(column, known)}"
            )


def _column_rule(table: StreamClips, field: Column, place: str) -> Rule:
    check_column(table, field.column, place)
    refused = np.zeros(len(table), dtype=bool)
    if field.dtype is not None:
        refused[:] = [
            not field.accepts(table.cell(clip, field.column)) for clip in range(len(table))
        ]
    cause = f"without a plain number in `{field.column}`"
    if field.ids is not None:
        cause = f"with a `{field.column}` that `ids` lacks"
    return cause, refused, lambda clip: repr(table.cell(clip, field.column))

"""The clips that a stream's fields cannot be made for."""

import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from feeder._collate.builder import BatchBuilder
from feeder._collate.fields import PaddedField
from feeder._config.config import StreamConfig
from feeder._core.arrays import Ints, Mask
from feeder._core.errors import DataError, SettingsError
from feeder._core.settings import suggest
from feeder._features.audio import ClipAudio
from feeder._features.base import MISSING, Feature
from feeder._features.examples import Examples
from feeder._features.kinds.array import CorpusArray
from feeder._features.kinds.column import ColumnField
from feeder._features.kinds.durations import OutlierSettings
from feeder._features.kinds.speaker import SpeakerField
from feeder._features.kinds.tokens import TextTokenIds
from feeder._features.stored import StoredFeature
from feeder._stream.clips import BUILT_IN_COLUMNS, UNKNOWN, StreamClipTable

# The cause, the clips that it refuses, and what there is to say about one of them.
Rule = tuple[str, Mask, Callable[[int], str]]


def field_rules(table: StreamClipTable, builder: BatchBuilder, place: str) -> Iterator[Rule]:
    fields = builder.all_fields
    features = [feature for top in builder.features.values() for feature in top.walk()]
    if any(isinstance(feature, TextTokenIds) for feature in features):
        yield "without text", table.token_counts == 0, table.id
        yield (
            "with symbols that the table lacks",
            table.with_unknown_symbols(),
            lambda clip: ", ".join(map(repr, table.unknown_symbols(clip))),
        )
    if any(isinstance(field, SpeakerField) for field in fields.values()):
        yield (
            "with a speaker that the table lacks",
            table.speakers == UNKNOWN,
            lambda clip: repr(table.cell(clip, "speaker")),
        )
    for feature in features:
        if isinstance(feature, ClipAudio) and feature.column:
            check_column(table, feature.column, place)

    for name, field in fields.items():
        if name in builder.features:
            lengths = builder.full_lengths(name, table)
            yield f"without {_source(builder.features[name], name)}", lengths == MISSING, table.id
        if isinstance(field, PaddedField):
            yield from _length_rules(table, field, lengths, _is_known(table, field.feature))
        elif isinstance(field, ColumnField):
            yield _column_rule(table, field, place)
    if builder.crop and builder.crop.short_clips == "skip":
        everything = Examples(table, np.arange(len(table)))
        wholes = {name: f.crop_source.lengths(everything) for name, f in builder.padded.items()}
        is_known = _is_known(table, *(f.feature for f in builder.padded.values() if f.cropped))
        yield "shorter than the crop", builder.crop.too_short(wholes) & is_known, in_seconds(table)


def _is_known(table: StreamClipTable, *features: Feature) -> Mask:
    """Until a model's output is prepared, its length is a guess that must leave no clip out."""
    known = np.ones(len(table), dtype=bool)
    for feature in (source for top in features for source in top.walk()):
        if (
            isinstance(feature, StoredFeature)
            and feature.is_model
            and not feature.feature.has_known_length
        ):
            known &= feature.lookup.present
    return known


def _source(feature: Feature, name: str) -> str:
    arrays = [f"the array `{t.name}`" for t in feature.walk() if isinstance(t, CorpusArray)]
    audio = [f"audio for `{name}`"] if "audio" in feature.dependencies else []
    return " or ".join(dict.fromkeys(arrays + audio))


def in_seconds(table: StreamClipTable) -> Callable[[int], str]:
    return lambda clip: f"{table.frames[clip] / table.sample_rates[clip]:.3g} s"


def _length_rules(
    table: StreamClipTable, field: PaddedField, lengths: Ints, is_known: Mask
) -> Iterator[Rule]:
    name, form = field.name, field.output
    empty = lengths < field.padding.length_multiple
    yield f"too short for one frame of `{name}`", empty & is_known, in_seconds(table)

    def length(clip: int) -> str:
        return f"{lengths[clip]:,}"

    if form.min_length:
        yield f"under the min_length of `{name}`", (lengths < form.min_length) & is_known, length
    if form.max_length:
        yield f"over the max_length of `{name}`", (lengths > form.max_length) & is_known, length


def check_column(table: StreamClipTable, column: str, place: str) -> None:
    """An empty corpus cannot tell which columns it will have."""
    for source in table.corpora:
        if len(source.index) and column not in (known := [*BUILT_IN_COLUMNS, *source.index.extras]):
            raise SettingsError(
                f"{place}: the corpus `{source.name}` has no column `{column}`. "
                f"{suggest(column, known)}"
            )


def _column_rule(table: StreamClipTable, field: ColumnField, place: str) -> Rule:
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


# MERGED: What prepared model outputs decide: the clips that failed, and those that align badly.


class NotPreparedError(DataError):
    """A stream needs a model's output that the store does not hold."""

    lack = ""  # the cause, without place or remedy


def model_rules(builder: BatchBuilder, config: StreamConfig, wanted: Mask) -> Iterator[Rule]:
    """`wanted` are the clips that all other rules let through."""
    models = [stored for stored in builder.stored if stored.is_read_only]
    # Where one output failed, those made from it were not tried.
    tried = wanted & ~np.any([stored.lookup.failed for stored in models], axis=0)
    for stored in models:
        if missing := np.count_nonzero(stored.missing & tried):
            clips = np.count_nonzero(wanted)
            lack = f"`{stored.name}` is not prepared for {missing:,} of its {clips:,} clips"
            error = NotPreparedError(
                f"{config.place}: {lack}, with these files and settings. {_remedy(config)}"
            )
            error.lack = lack
            raise error
    yield from map(_failed, models)
    for name, losses in builder.losses.items():
        if losses.is_read_only:
            yield _outliers(name, losses, config.batch_spec.specs[name][OutlierSettings], tried)


def outlier_cause(name: str) -> str:
    return f"with an outlying CTC loss in `{name}`"


def _remedy(config: StreamConfig) -> str:
    if Path(config.source).is_file():
        return f"Run `feeder prepare {shlex.quote(config.source)}`."
    return "Write the settings to a config file, and run `feeder prepare` on that."


def _failed(stored: StoredFeature) -> Rule:
    found = stored.lookup
    return f"for which `{stored.name}` failed", found.failed, lambda clip: found.failure(clip) or ""


def _outliers(name: str, stored: StoredFeature, settings: OutlierSettings, among: Mask) -> Rule:
    losses = stored.lookup.scalars()
    threshold = settings.threshold(losses[among])
    return (
        outlier_cause(name),
        ~np.isfinite(losses) | (losses > threshold),
        lambda clip: f"{losses[clip]:.3g}, above {threshold:.3g}; does the transcript match?",
    )

"""The rules that leave clips out of a stream. `filtering.py` applies them in order."""

import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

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
from feeder._features.kinds.tokens import TextTokenIdsFeature
from feeder._features.stored import StoredFeature
from feeder._stream.clips import BUILT_IN_COLUMNS, UNKNOWN_ID, StreamClipTable
from feeder._stream.lengths import FieldLengths, has_known_length
from feeder._stream.related import RelatedClips

_NOMINAL_SECOND = "100 frames, tokens or characters count as a second"


class FilterRule(NamedTuple):
    """One reason to leave clips out of a stream, with a mask of the clips that it rejects."""

    cause: str  # it follows a count in reports, as in "12 shorter than min_seconds"
    rejected: Mask
    detail: Callable[[int], str]  # describes one rejected clip, such as "0.2 s"


class NotPreparedError(DataError):
    """A stream needs a model's output that `feeder prepare` has not stored yet."""

    reason = ""  # what is missing, without the message's place and remedy


def clip_rules(
    table: StreamClipTable, builder: BatchBuilder, config: StreamConfig
) -> Iterator[FilterRule]:
    """Yield the rules that judge each clip on its own: length limits and fields."""
    settings, seconds, duration = config.settings, table.seconds(), _duration_detail(table)
    if settings.min_seconds:
        yield FilterRule("shorter than min_seconds", seconds < settings.min_seconds, duration)
    if settings.max_seconds:
        yield FilterRule("longer than max_seconds", seconds > settings.max_seconds, duration)
    yield from _field_rules(table, builder, config.place)


def timing_warnings(table: StreamClipTable, config: StreamConfig) -> Iterator[str]:
    """Warn of settings in seconds for corpora that do not say how long their clips last."""
    keys = ("min_seconds", "max_seconds", "batch_seconds")
    used = " and ".join(f"`{k}`" for k in keys if 0 < (getattr(config.settings, k) or 0) < np.inf)
    for corpus in table.corpora:
        if used and len(corpus.index) and corpus.index.has_nominal_lengths:
            yield (
                f"The corpus `{corpus.name}` does not state how long its clips last, so for "
                f"{used}, {_NOMINAL_SECOND}. `batch_tokens` and a field's `min_length` and "
                "`max_length` count real lengths"
            )


def text_warnings(table: StreamClipTable, builder: BatchBuilder, clips: Ints) -> Iterator[str]:
    """Warn if the text in a batch is not the transcript of its audio.

    These are not errors, because a stream may serve audio to a model that transcribes it.
    """
    if not _uses_text_tokens(builder) and not any(
        isinstance(field, ColumnField) and field.column == "text"
        for field in builder.fields.values()
    ):
        return
    for corpus in table.corpora:
        if len(corpus.index) and not len(corpus.index.texts.data):
            warning = f"The corpus `{corpus.name}` has no transcripts, but a stream uses its text"
            if extras := ", ".join(f'"{name}"' for name in corpus.index.extras):
                warning += (
                    f'. If one of its columns {extras} is the transcript, add "text=NAME" to the '
                    "corpus's `columns`"
                )
            yield warning
    timed = [field for field in builder.padded.values() if field.feature.sample_rate]
    if builder.crop and all(field.cropped for field in timed):
        limit = builder.crop.samples / builder.crop.sample_rate
        if count := np.count_nonzero(table.seconds()[clips] > limit):
            yield (
                f"The crop shortens the audio of {count:,} of {len(clips):,} clips to {limit:g} s, "
                f"but their text stays whole. To leave them out, set `max_seconds = {limit:g}`"
            )


def bucket_rules(
    table: StreamClipTable, lengths: FieldLengths | None, bounds: tuple[int, ...]
) -> Iterator[FilterRule]:
    if lengths:
        yield _measuring_rule(table, lengths)
    if lengths and bounds:
        frames = lengths.values
        yield FilterRule(
            "outside the buckets",
            ((frames <= bounds[0]) | (frames > bounds[-1])) & lengths.is_known,
            lambda clip: f"{frames[clip]:,} frames, not {bounds[0] + 1:,} to {bounds[-1]:,}",
        )


def budget_rules(
    table: StreamClipTable, builder: BatchBuilder, lengths: FieldLengths | None
) -> Iterator[FilterRule]:
    """Reject the clips that have no length in `budget_field`, and those that cannot be packed."""
    if lengths:
        yield _measuring_rule(table, lengths)
    if lengths and (packer := builder.packer):
        own = lengths.values
        yield FilterRule(
            "longer than pack_length",
            (own > packer.width) & lengths.is_known,
            lambda clip: f"{own[clip]:,} in `{lengths.name}`",
        )
        for field in packer.fields.values():
            if field.name != lengths.name and field.feature.has_known_length:
                yield _equal_length_rule(table, builder, field, lengths)


def utterance_rules(
    table: StreamClipTable, remaining: Mask, utterances: int | None
) -> Iterator[FilterRule]:
    """Reject the speakers that have fewer than `utterances` clips among `remaining`."""
    if utterances:
        hashes, speakers = np.unique(table.hashes("speaker"), return_inverse=True)
        counts = np.bincount(speakers[remaining], minlength=len(hashes))[speakers]
        yield FilterRule(
            "from a speaker with fewer clips than `utterances`",
            counts < utterances,
            lambda clip: f"{table.cell(clip, 'speaker')!r} has {counts[clip]}",
        )


def related_rules(
    table: StreamClipTable,
    relation: RelatedClips,
    builder: BatchBuilder,
    served: Mask,
    place: str,
) -> Iterator[FilterRule]:
    """Choose the clips that `relation` draws from, and reject those that have none to draw.

    `builder` has the fields that come from the related clips.
    """
    name, same, pool_table = relation.name, relation.settings.same, relation.table
    if same:
        check_column(table, same, f"{place}, `related.{name}`")
    allowed = np.ones(len(pool_table), bool) if relation.settings.corpora else served.copy()
    causes = []
    for cause, rejected, _ in _field_rules(pool_table, builder, place):
        if count := np.count_nonzero(rejected & allowed):
            causes.append(f"{count:,} {cause}")
            allowed &= ~rejected
    if served.any() and not allowed.any():
        raise DataError(
            f"{place}: no clip can be sampled for `related.{name}`: "
            f"{'; '.join(causes) or 'its corpora are empty'}. Change the fields that use it, or "
            "add clips."
        )
    yield FilterRule(
        f"with no other clip {f'of the same {same} ' if same else ''}to sample as `{name}`",
        relation.set_pool(allowed, table),
        lambda clip: repr(table.cell(clip, same or "id")),
    )


def model_rules(
    builder: BatchBuilder, config: StreamConfig, remaining: Mask
) -> Iterator[FilterRule]:
    """Reject the clips for which a model failed, and those that align badly.

    `remaining` marks the clips that pass all other rules. If one of them has not been prepared,
    this raises `NotPreparedError`.
    """
    models = [feature for feature in builder.stored if feature.is_read_only]
    # Where one output failed, the outputs that are made from it were not tried.
    not_failed = remaining & ~np.any([feature.lookup.failed for feature in models], axis=0)
    for feature in models:
        if missing := np.count_nonzero(feature.missing & not_failed):
            total = np.count_nonzero(remaining)
            reason = f"`{feature.name}` is not prepared for {missing:,} of its {total:,} clips"
            error = NotPreparedError(
                f"{config.place}: {reason}, with these files and settings. {_prepare_hint(config)}"
            )
            error.reason = reason
            raise error
    yield from map(_failure_rule, models)
    for name, losses in builder.losses.items():
        if losses.is_read_only:
            settings = config.batch_spec.specs[name][OutlierSettings]
            yield _outlier_rule(name, losses, settings, not_failed)


def outlier_cause(name: str) -> str:
    return f"with an unusually high CTC loss in `{name}`"


def check_column(table: StreamClipTable, column: str, place: str) -> None:
    """Raise if a corpus lacks the column. Empty corpora pass, as their columns are not known."""
    for corpus in table.corpora:
        if len(corpus.index) and column not in (known := [*BUILT_IN_COLUMNS, *corpus.index.extras]):
            hint = suggest(column, known)
            if column == "duration":
                hint = "To choose clips by their length, set `min_seconds` and `max_seconds`."
            raise SettingsError(
                f"{place}: the corpus `{corpus.name}` has no column `{column}`. {hint}"
            )


def _field_rules(table: StreamClipTable, builder: BatchBuilder, place: str) -> Iterator[FilterRule]:
    """Reject the clips for which one of the stream's fields cannot be made."""
    fields = builder.all_fields
    features = [feature for top in builder.features.values() for feature in top.walk()]
    if _uses_text_tokens(builder):
        yield FilterRule("without text", table.token_counts == 0, table.id)
        yield FilterRule(
            "with symbols that are not in the symbol table",
            table.with_unknown_symbols(),
            lambda clip: ", ".join(map(repr, table.unknown_symbols(clip))),
        )
    if any(isinstance(field, SpeakerField) for field in fields.values()):
        yield FilterRule(
            "with a speaker that is not in the speaker table",
            table.speakers == UNKNOWN_ID,
            lambda clip: repr(table.cell(clip, "speaker")),
        )
    for feature in features:
        if isinstance(feature, ClipAudio) and feature.column:
            check_column(table, feature.column, place)

    for name, field in fields.items():
        if name in builder.features:
            lengths = builder.full_lengths(name, table)
            inputs = _describe_inputs(builder.features[name], name)
            yield FilterRule(f"without {inputs}", lengths == MISSING, table.id)
        if isinstance(field, PaddedField):
            yield from _length_rules(table, field, lengths, has_known_length(table, field.feature))
        elif isinstance(field, ColumnField):
            yield _column_rule(table, field, place)
    if builder.crop and builder.crop.short_clips == "skip":
        everything, padded = Examples(table, np.arange(len(table))), builder.padded
        full_lengths = {name: f.crop_source.lengths(everything) for name, f in padded.items()}
        is_known = has_known_length(table, *(f.feature for f in padded.values() if f.cropped))
        too_short = builder.crop.too_short(full_lengths) & is_known
        yield FilterRule("shorter than the crop", too_short, _duration_detail(table))


def _uses_text_tokens(builder: BatchBuilder) -> bool:
    features = (feature for top in builder.features.values() for feature in top.walk())
    return any(isinstance(feature, TextTokenIdsFeature) for feature in features)


def _length_rules(
    table: StreamClipTable, field: PaddedField, lengths: Ints, is_known: Mask
) -> Iterator[FilterRule]:
    name, output = field.name, field.output

    def length(clip: int) -> str:
        return f"{lengths[clip]:,}"

    def size(clip: int) -> str:
        if _is_untimed(table, clip):
            return f"a length of {length(clip)}"
        return _duration_detail(table)(clip)

    is_empty = (lengths < field.padding.length_multiple) & is_known
    yield FilterRule(f"too short for one frame of `{name}`", is_empty, size)
    if output.min_length:
        too_short = (lengths < output.min_length) & is_known
        yield FilterRule(f"under the min_length of `{name}`", too_short, length)
    if output.max_length:
        too_long = (lengths > output.max_length) & is_known
        yield FilterRule(f"over the max_length of `{name}`", too_long, length)


def _measuring_rule(table: StreamClipTable, lengths: FieldLengths) -> FilterRule:
    is_empty = (lengths.values <= 0) & lengths.is_known & lengths.is_measured
    return FilterRule(f"for which `{lengths.name}` failed or is empty", is_empty, table.id)


def _equal_length_rule(
    table: StreamClipTable, builder: BatchBuilder, field: PaddedField, wanted: FieldLengths
) -> FilterRule:
    own = builder.full_lengths(field.name, table)
    return FilterRule(
        f"whose `{field.name}` is not as long as `{wanted.name}`",
        (own != wanted.values) & wanted.is_known & has_known_length(table, field.feature),
        lambda clip: (
            f"{own[clip]:,} and {wanted.values[clip]:,}; `ragged = true` leaves a field unpacked"
        ),
    )


def _column_rule(table: StreamClipTable, field: ColumnField, place: str) -> FilterRule:
    check_column(table, field.column, place)
    rejected = np.zeros(len(table), dtype=bool)
    if field.dtype is not None:
        rejected[:] = [
            not field.accepts(table.cell(clip, field.column)) for clip in range(len(table))
        ]
    cause = f"without a plain number in `{field.column}`"
    if field.ids is not None:
        cause = f"with a `{field.column}` that is not in `ids`"
    return FilterRule(cause, rejected, lambda clip: repr(table.cell(clip, field.column)))


def _failure_rule(feature: StoredFeature) -> FilterRule:
    lookup = feature.lookup
    return FilterRule(
        f"for which `{feature.name}` failed", lookup.failed, lambda clip: lookup.failure(clip) or ""
    )


def _outlier_rule(
    name: str, feature: StoredFeature, settings: OutlierSettings, among: Mask
) -> FilterRule:
    losses = feature.lookup.scalars()
    threshold = settings.threshold(losses[among])
    return FilterRule(
        outlier_cause(name),
        ~np.isfinite(losses) | (losses > threshold),
        lambda clip: (
            f"{losses[clip]:.3g}, above {threshold:.3g}; check that the transcript matches the "
            "audio"
        ),
    )


def _describe_inputs(feature: Feature, name: str) -> str:
    arrays = [f"the array `{f.name}`" for f in feature.walk() if isinstance(f, CorpusArray)]
    audio = [f"audio for `{name}`"] if "audio" in feature.dependencies else []
    return " or ".join(dict.fromkeys(arrays + audio))


def _duration_detail(table: StreamClipTable) -> Callable[[int], str]:
    def duration(clip: int) -> str:
        seconds = f"{table.frames[clip] / table.sample_rates[clip]:.3g} s"
        return f"{seconds}, if {_NOMINAL_SECOND}" if _is_untimed(table, clip) else seconds

    return duration


def _is_untimed(table: StreamClipTable, clip: int) -> bool:
    return table.locate(clip)[0].index.has_nominal_lengths


def _prepare_hint(config: StreamConfig) -> str:
    if Path(config.source).is_file():
        return f"Run `feeder prepare {shlex.quote(config.source)}`."
    return "Write the settings to a config file, and run `feeder prepare` on that file."

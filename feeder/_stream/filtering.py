"""Decides which clips a stream serves, and records why it leaves out the others."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from feeder._codecs.audio import is_audio_name
from feeder._collate.builder import BatchBuilder
from feeder._config.config import StreamConfig
from feeder._core.arrays import Ints, Mask
from feeder._core.errors import DataError
from feeder._corpus.entry import SkippedClip
from feeder._stream.clips import StreamClipTable
from feeder._stream.filter_rules import (
    FilterRule,
    bucket_rules,
    budget_rules,
    clip_rules,
    model_rules,
    related_rules,
    text_warnings,
    timing_warnings,
    utterance_rules,
)
from feeder._stream.lengths import FieldLengths, bucket_lengths, budget_lengths
from feeder._stream.related import RelatedClips
from feeder._stream.split import DevSet, Split
from feeder._stream.subset import Subset


@dataclass(frozen=True)
class LeftOutClips:
    """The clips that a stream leaves out for one cause, such as being too short."""

    cause: str
    clips: Ints
    detail: Callable[[int], str]  # describes one of the clips, such as "0.2 s"

    def report(self, table: StreamClipTable) -> Iterator[SkippedClip]:
        """Yield each clip's file, line and cause."""
        for clip in self.clips.tolist():
            corpus, row = table.locate(clip)
            (file, line), id = corpus.index.origin(row), corpus.index.ids[row]
            # A shard holds many clips and has no lines, so only the id can tell which is meant.
            which = "" if line or id in file.replace("\\", "/") else f" (the clip {id!r})"
            yield SkippedClip(file, line, f"{self.cause}: {self.detail(clip)}{which}")


@dataclass(frozen=True)
class FilterResult:
    """The clips that a stream serves, and the reasons why it does not serve the others."""

    clips: Ints  # in ascending order
    left_out: list[LeftOutClips]
    dev: DevSet | None
    # What `where`, `exclude` and the limits add to the fingerprint. It is empty without them.
    fingerprint_parts: tuple[object, ...] = ()
    # The clips that those settings remove, by cause. They are not among `left_out`.
    not_chosen: dict[str, Ints] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    bucket_lengths: FieldLengths | None = None
    budget_lengths: FieldLengths | None = None

    def why_not_served(self, clip: int) -> str:
        causes = {group.cause: group.clips for group in self.left_out} | self.not_chosen
        found = (cause for cause, clips in causes.items() if clip in clips)
        return next(found, "in the other part of the train/dev [split]")

    def counts_by_rule(self) -> Counter[str]:
        counts = Counter[str]()
        for group in self.left_out:
            counts[group.cause] += len(group.clips)
        return counts

    def counts(self, table: StreamClipTable) -> Counter[str]:
        """Count the left-out clips by cause, including those that indexing skipped."""
        counts = self.counts_by_rule()
        counts["unusable in the corpus"] = sum(len(c.index.skipped) for c in table.corpora)
        return +counts


class NoClipsError(DataError):
    """A stream has no clips left after filtering.

    It carries the left-out clips, so that `feeder check` can still report them.
    """

    def __init__(self, message: str, table: StreamClipTable, left_out: list[LeftOutClips]) -> None:
        super().__init__(message)
        self.table = table
        self.left_out = left_out


def filter_clips(
    table: StreamClipTable,
    builder: BatchBuilder,
    config: StreamConfig,
    split: Split,
    relations: Mapping[str, RelatedClips],
) -> FilterResult:
    """Apply a stream's subset settings, rules and split. A clip is reported for its first cause."""
    if not len(table):
        cause = "its corpora are all empty. Add clips, or a corpus that is not `optional`"
        raise NoClipsError(f"{config.place} has no clips to serve: {cause}.", table, [])
    subset = Subset(table, config)
    applied: list[FilterRule] = []

    def apply(rules: Iterable[FilterRule], remaining: Mask) -> None:
        """Clear the rejected clips from `remaining`, in place."""
        for cause, rejected, detail in rules:
            applied.append(FilterRule(cause, rejected & remaining, detail))
            remaining &= ~rejected

    def judge_each_clip(remaining: Mask) -> tuple[FieldLengths | None, FieldLengths | None]:
        apply(clip_rules(table, builder, config), remaining)
        by_bucket = bucket_lengths(config, table, builder, remaining)
        apply(bucket_rules(table, by_bucket, config.sampling.buckets), remaining)
        by_budget = budget_lengths(config, table, builder, remaining)
        apply(budget_rules(table, builder, by_budget), remaining)
        return by_bucket, by_budget

    remaining = subset.chosen.copy()
    by_bucket, by_budget = judge_each_clip(remaining)

    in_split = np.ones(len(table), dtype=bool)
    dev = None
    if config.settings.split:
        is_dev = config.settings.split == "dev"
        dev = split.dev_set(table.hashes(split.settings.by), remaining if is_dev else None)
        in_split = dev.clips == is_dev
    remaining = remaining & in_split

    utterances = config.sampling.utterances
    apply(utterance_rules(table, remaining, utterances), remaining)
    remaining = subset.apply_limits(remaining)
    # Model rules come last, because only the clips that pass all other rules are prepared.
    apply(model_rules(builder, config, remaining.copy()), remaining)
    served = remaining.copy()
    related = [
        rule
        for name, own in builder.related.items()
        for rule in related_rules(table, relations[name], own, served, config.place)
    ]
    # While a model's output is prepared, all those clips stay, since any of them may be drawn.
    if related and all(each.is_read_only for each in builder.stored if each.is_model):
        apply(related, remaining)
        if any("related" in feature.dependencies for feature in builder.features.values()):
            by_bucket, by_budget = judge_each_clip(remaining)  # their lengths are known only now
    if builder.stored or related:  # a speaker may have lost clips to those rules
        apply(utterance_rules(table, remaining, utterances), remaining)

    left_out = [
        LeftOutClips(cause, np.flatnonzero(rejected & in_split), detail)
        for cause, rejected, detail in applied
        if (rejected & in_split).any()
    ]
    not_chosen = {
        cause: np.flatnonzero(clips & in_split)
        for cause, clips in subset.not_chosen.items()
        if (clips & in_split).any()
    }
    clips = np.flatnonzero(remaining)
    parts = subset.fingerprint_parts
    if by_budget and by_budget.is_measured:  # no other part says what the function returns
        parts += (hashlib.blake2b(by_budget.values[clips].astype("<i8").tobytes()).digest(),)
    warnings = [
        *subset.warnings,
        *timing_warnings(table, config),
        *text_warnings(table, builder, clips),
        *(w for name in builder.related for w in relations[name].warnings),
    ]
    result = FilterResult(clips, left_out, dev, parts, not_chosen, warnings, by_bucket, by_budget)
    if not len(clips):
        raise _no_clips_error(table, config, result, in_split)
    return result


def _no_clips_error(
    table: StreamClipTable, config: StreamConfig, result: FilterResult, in_split: Mask
) -> NoClipsError:
    causes = [
        f"{len(group.clips):,} {group.cause} (such as {group.detail(int(group.clips[0]))})"
        for group in result.left_out
    ]
    causes += [f"{len(clips):,} {cause}" for cause, clips in result.not_chosen.items()]
    if not in_split.all():
        causes.append(f"{np.count_nonzero(~in_split):,} in the other part of the train/dev [split]")
    message = f"{config.place} has no clips to serve. Of {len(table):,} clips: {'; '.join(causes)}."
    message += "".join(f" {warning}." for warning in result.warnings)
    remedy = next(_audio_column_hints(table), "Relax those settings, or add clips.")
    return NoClipsError(f"{message} {remedy}", table, result.left_out)


def _audio_column_hints(table: StreamClipTable) -> Iterator[str]:
    """Beside lists of numbers, a path under an unknown name is not taken for the clip's audio."""
    for corpus in table.corpora:
        for name, cells in () if corpus.index.has_audio else corpus.index.extras.items():
            if is_audio_name(cells[0]):
                yield (
                    f'If the column "{name}" holds the audio of [corpora.{corpus.name}], set '
                    f'columns = ["audio={name}"] there. Otherwise relax those settings.'
                )

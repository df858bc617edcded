"""Which clips a stream uses, and why it leaves out the others."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from feeder._collate.builder import BatchBuilder
from feeder._config.config import StreamConfig
from feeder._core.arrays import Ints, Mask
from feeder._core.errors import DataError, SettingsError
from feeder._core.settings import suggest
from feeder._corpus.entry import SkippedClip
from feeder._stream.clips import StreamClipTable
from feeder._stream.filter_rules import Rule, field_rules, in_seconds, model_rules
from feeder._stream.split import Dev, Split
from feeder._stream.subset import Subset


@dataclass(frozen=True)
class LeftOut:
    """The clips that one rule leaves out, and what there is to say about each."""

    cause: str
    clips: Ints
    detail: Callable[[int], str]

    def report(self, table: StreamClipTable) -> Iterator[SkippedClip]:
        for clip in self.clips.tolist():
            source, row = table.locate(clip)
            (file, line), id = source.index.origin(row), source.index.ids[row]
            # A shard holds many clips, and has no lines.
            which = "" if line or id in file.replace("\\", "/") else f" (the clip {id!r})"
            yield SkippedClip(file, line, f"{self.cause}: {self.detail(clip)}{which}")


@dataclass(frozen=True)
class FilterResult:
    clips: Ints
    left_out: list[LeftOut]
    dev: Dev | None
    # What else decided the members, for the fingerprint. Empty for a stream without such rules.
    identity: tuple[object, ...] = ()
    # By cause, the clips that the stream does not ask for. They are not among `left_out`.
    not_chosen: dict[str, Ints] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def why_not(self, clip: int) -> str:
        """Why a clip is no member."""
        causes = {rule.cause: rule.clips for rule in self.left_out} | self.not_chosen
        found = (cause for cause, clips in causes.items() if clip in clips)
        return next(found, "on the other side of [split]")

    def counts(self, table: StreamClipTable) -> Counter[str]:
        """Left-out clips by cause, with those that the corpora's indexes left out."""
        counts = Counter({rule.cause: len(rule.clips) for rule in self.left_out})
        counts["unusable in the corpus"] = sum(len(s.index.skipped) for s in table.corpora)
        return +counts


class NoClipsError(DataError):
    """A stream's rules leave it nothing. `feeder check` still reports what they leave out."""

    def __init__(self, message: str, table: StreamClipTable, left_out: list[LeftOut]) -> None:
        super().__init__(message)
        self.table = table
        self.left_out = left_out


def decide_filter_result(
    table: StreamClipTable, builder: BatchBuilder, config: StreamConfig, split: Split
) -> FilterResult:
    if not len(table):
        cause = "its corpora are all empty. Add clips, or a corpus that is not `optional`"
        raise NoClipsError(f"{config.place} has no clips to serve: {cause}.", table, [])
    choice = Subset(table, config)
    usable = choice.chosen.copy()
    rules = []
    for cause, refused, detail in _rules(table, builder, config):
        rules.append((cause, refused & usable, detail))
        usable &= ~refused

    side = np.ones(len(table), dtype=bool)
    dev = None
    if config.settings.split:
        is_dev = config.settings.split == "dev"
        dev = split.dev(table.hashes(split.settings.by), usable if is_dev else None)
        side = dev.clips == is_dev
    members = usable & side

    def apply(more: Iterable[Rule]) -> None:
        for cause, refused, detail in more:
            rules.append((cause, refused & members, detail))
            members[refused] = False

    apply(_too_few_utterances(table, members, config.sampling.utterances))
    members = choice.limit(members)
    # Last, since only the clips that all other rules let through are prepared.
    apply(model_rules(builder, config, members.copy()))
    if builder.stored:
        apply(_too_few_utterances(table, members, config.sampling.utterances))

    left_out = [
        LeftOut(cause, np.flatnonzero(refused & side), detail)
        for cause, refused, detail in rules
        if (refused & side).any()
    ]
    not_chosen = {
        cause: np.flatnonzero(clips & side)
        for cause, clips in choice.passed_over.items()
        if (clips & side).any()
    }
    filter_result = FilterResult(
        np.flatnonzero(members), left_out, dev, choice.identity, not_chosen, choice.warnings
    )
    if not len(filter_result.clips):
        causes = [
            f"{len(rule.clips):,} {rule.cause} (such as {rule.detail(int(rule.clips[0]))})"
            for rule in left_out
        ]
        causes += [f"{len(clips):,} {cause}" for cause, clips in not_chosen.items()]
        if not side.all():
            causes.append(f"{np.count_nonzero(~side):,} on the other side of [split]")
        message = f"{config.place} has no clips to serve. Of {len(table):,}: {'; '.join(causes)}."
        message += "".join(f" {warning}." for warning in choice.warnings)
        raise NoClipsError(f"{message} Loosen those settings, or add clips.", table, left_out)
    return filter_result


def _rules(table: StreamClipTable, builder: BatchBuilder, config: StreamConfig) -> Iterator[Rule]:
    settings, seconds, length = config.settings, table.seconds(), in_seconds(table)
    if settings.min_seconds:
        yield "shorter than min_seconds", seconds < settings.min_seconds, length
    if settings.max_seconds:
        yield "longer than max_seconds", seconds > settings.max_seconds, length
    yield from field_rules(table, builder, config.place)
    if bounds := config.sampling.buckets:
        frames = sampler_lengths(config, table, builder)
        yield (
            "outside the buckets",
            (frames <= bounds[0]) | (frames > bounds[-1]),
            lambda clip: f"{frames[clip]:,} frames, not {bounds[0] + 1:,} to {bounds[-1]:,}",
        )


def _too_few_utterances(
    table: StreamClipTable, members: Mask, needed: int | None
) -> Iterator[Rule]:
    if needed:
        names, speakers = np.unique(table.hashes("speaker"), return_inverse=True)
        counts = np.bincount(speakers[members], minlength=len(names))[speakers]
        yield (
            "of a speaker with fewer clips than `utterances`",
            counts < needed,
            lambda clip: f"{table.cell(clip, 'speaker')!r} has {counts[clip]}",
        )


# MERGED: The lengths that buckets and sorted batches go by.


_WAV_HEADER_BYTES, _SAMPLE_BYTES = 44, 2


def sampler_lengths(config: StreamConfig, table: StreamClipTable, builder: BatchBuilder) -> Ints:
    """Each whole clip's length in frames of `bucket_by`; without that, its rank by duration."""
    name = config.sampling.bucket_by
    if name is None:
        return np.unique(table.seconds(), return_inverse=True)[1]
    if name not in builder.padded:
        raise SettingsError(
            f"{config.place}: `bucket_by` must name a field that has lengths, and `{name}` is "
            f"none. {suggest(name, builder.padded)}"
        )
    if config.sampling.sampler != "vits":
        return builder.full_lengths(name, table)
    field = builder.padded[name]
    if not field.sample_rate:
        raise SettingsError(
            f'{config.place}: `sampler = "vits"` measures audio, and `{name}` has no sample rate. '
            "Set `bucket_by` to a spectrogram."
        )
    # That sampler guesses the frames from the size of a 16-bit WAV file, header included.
    samples: Ints = -(-table.frames * field.sample_rate // table.sample_rates)
    return (_WAV_HEADER_BYTES + _SAMPLE_BYTES * samples) // (_SAMPLE_BYTES * field.hop_length)

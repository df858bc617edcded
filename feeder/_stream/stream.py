"""A stream: it plans epochs, and turns the address of a batch into a job that builds the batch."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np

from feeder._collate.builder import Allocator, BatchBuilder, Values, describe
from feeder._collate.planner import BatchPlan
from feeder._config.config import StreamConfig
from feeder._core.arrays import Ints, Mask
from feeder._core.errors import DataError, SettingsError
from feeder._core.settings import digest
from feeder._core.stopwatch import Stopwatch
from feeder._corpus.entry import SkippedClip
from feeder._features.examples import BatchRng, Examples, UnreadableClipError
from feeder._features.graph import DataSources
from feeder._features.settings import CorpusArraySettings
from feeder._io.source import Prefetched
from feeder._sampling.plan import EpochPlan
from feeder._sampling.settings import SplitSettings
from feeder._stream.clips import StreamClipTable
from feeder._stream.content import ContentSample
from feeder._stream.filtering import filter_clips
from feeder._stream.infer import InferClipTable
from feeder._stream.mounts import check_still_mounted
from feeder._stream.prefetch import PlanPrefetcher
from feeder._stream.related import RelatedClips
from feeder._stream.sampler import StreamSampler
from feeder._stream.split import Split
from feeder._stream.substitutes import (
    SubstitutePicker,
    UnreadableClips,
    unreadable_clip,
)
from feeder._stream.tokenizer import Tokenizer
from feeder._wire.address import DataSnapshot, EpochAddress, EpochLayout, Fingerprint, StreamVersion
from feeder._wire.frames import Frame
from feeder._wire.messages import InferItem

log = logging.getLogger("feeder")

_LEFT_OUT_CLIPS_TO_LOG = 5
_STEPS_TO_PREFETCH = 8  # at a time


class BuiltBatch(NamedTuple):
    """A finished batch in the daemon, as clip ids and arrays, before it is encoded for sending."""

    ids: list[str]
    values: Values
    repeated: Mask  # the rows that are filler or substitutes
    has_substitutes: bool = False
    order: tuple[str | bool, ...] | None = None  # how the trainer unpacks the batch as a tuple
    batch_plan: BatchPlan | None = None
    rows: Ints | None = None  # for each row, the position of its example in `batch_plan`
    numbers: Mapping[str, int] = {}  # further fields, each of which is one number


@dataclass
class BatchJob:
    """A batch that is ready to be built: its size in bytes is known, but no audio is read yet."""

    nbytes: int
    _build: Callable[[Stopwatch, Allocator], BuiltBatch]

    def build(self, stopwatch: Stopwatch, allocate: Allocator = np.empty) -> BuiltBatch:
        return self._build(stopwatch, allocate)


@dataclass(frozen=True)
class Vocabulary:
    """A stream's tokenizer, and its lists of symbols and speakers in the order of their ids."""

    tokenizer: Tokenizer | None
    symbols: Sequence[str]
    speakers: Sequence[str]


class Stream:
    """Makes the batches of one configured stream, like a dataset, sampler and collate function.

    It is fixed to one snapshot of its corpora, which `stream_version` identifies. To get a batch,
    `plan` an epoch, ask for the `job` of a step and rank, and `build` that job.
    """

    def __init__(
        self,
        config: StreamConfig,
        table: StreamClipTable,
        relations: Mapping[str, RelatedClips],
        builder: BatchBuilder,
        vocabulary: Vocabulary,
        split: Split,
        unreadable_clips: UnreadableClips,
        prefetcher: PlanPrefetcher,
    ) -> None:
        self._prefetcher = prefetcher
        self.config = config
        self.vocabulary = vocabulary
        self.unreadable_clips = unreadable_clips
        self.table = table
        self.builder = builder
        self.filter_result = filter_clips(table, builder, config, split, relations)
        tables = [table, *(relation.table for relation in relations.values())]
        # In the order of `config.all_corpora`.
        self._corpora = list({c.name: c for each in tables for c in each.corpora}.values())
        self._is_remote = any(each.is_remote for each in tables)
        self._clips = self.filter_result.clips

        seconds = table.seconds(self._clips)
        self.total_seconds = float(seconds.sum())
        # How much each served clip adds to a batch: in seconds, and in the unit of the budget.
        self.seconds = builder.crop.seconds(seconds) if builder.crop else seconds
        budget = self.filter_result.budget_lengths
        self.lengths = budget.values[self._clips].astype(np.float64) if budget else self.seconds
        self._sampler = StreamSampler(config, table, builder, self.filter_result, self.lengths)
        self.stream_version = self._compute_version(split.settings)

    @property
    def content_digest(self) -> str | None:
        """What trainers compare replicas by. Asking for it starts the reads, and never waits."""
        return self._content_sample.digest()

    @cached_property
    def _content_sample(self) -> ContentSample:
        return ContentSample(self.table, self._clips, self.builder.features.values())

    def info(self) -> dict[str, Any]:
        """Return what a trainer sees as `loader.info`."""
        fields = describe(self.builder)
        return {
            "fields": fields,
            "sample_rates": {n: f["sample_rate"] for n, f in fields.items() if "sample_rate" in f},
            "symbols": self.vocabulary.symbols,
            "speakers": self.vocabulary.speakers,
            "clips": len(self._clips),
            "seconds": self.total_seconds,
        }

    def too_long(self, layout: EpochLayout) -> Ints:
        """Return the clips that exceed the batch budget even alone."""
        return self._sampler.too_long(layout)

    def epoch(self, number: int = 0, world_size: int = 1) -> EpochAddress:
        """Return the address of an epoch for a trainer that overrides no setting."""
        settings = self.config.settings
        return EpochAddress(self.stream_version, settings.seed, number, settings.layout(world_size))

    def plan(self, epoch: EpochAddress) -> EpochPlan:
        return self._sampler.plan(epoch)

    def job(self, epoch: EpochAddress, plan: EpochPlan, step: int, rank: int) -> BatchJob:
        return self.jobs(epoch, plan, step, rank, 1)[0]

    def jobs(
        self, epoch: EpochAddress, plan: EpochPlan, step: int, rank: int, count: int
    ) -> list[BatchJob]:
        """Return a rank's jobs for `count` steps from `step` on, or up to the end of the epoch."""
        if step >= plan.steps or rank >= plan.world_size:
            raise SettingsError(
                f"There is no step {step} for rank {rank}: the epoch has {plan.steps} steps, and "
                f"the world size is {plan.world_size}. Both count from 0."
            )
        jobs = []
        for number, (batch_plan, filler) in enumerate(self._plan(epoch, plan, step, rank, count)):
            build = partial(self._build_with_substitutes, batch_plan, filler)
            if self._is_remote:
                fetch = partial(self._prefetch, epoch, plan, step + number, rank, batch_plan)
                build = partial(_build_after, fetch, build)
            jobs.append(BatchJob(batch_plan.nbytes, build))
        return jobs

    def fetch(self, ids: Sequence[str]) -> BatchJob:
        """Return a job for the clips with these ids. Any crop begins at the start of a clip."""
        clips = np.array([self._find_clip(id) for id in ids], dtype=np.int64)
        return _job_without_substitutes(self.builder, Examples(self.table, clips))

    def infer(self, items: Sequence[InferItem], files: Sequence[Frame]) -> BatchJob:
        """Return a job for a client's own text or audio: the fields that they allow, uncropped."""
        batch_spec, tokenizer = self.config.batch_spec, self.vocabulary.tokenizer
        table = InferClipTable(items, files, self.table, tokenizer, batch_spec.has("speaker"))
        builder = batch_spec.builder(DataSources(table)).only(table.can_fill)
        if not builder.features.keys() & builder.fields.keys():
            raise DataError(
                "The items contain nothing that the stream uses. Add `text` or `audio`. Fields "
                "that need a corpus's arrays or a related clip cannot be made by `infer`."
            )
        for name, field in builder.padded.items():
            if (short := builder.full_lengths(name, table) < field.padding.length_multiple).any():
                raise DataError(
                    f"The item {items[int(short.argmax())].id!r} is too short for `{name}`."
                )
        return _job_without_substitutes(builder, Examples(table, np.arange(len(items))))

    def _plan(
        self, epoch: EpochAddress, plan: EpochPlan, step: int, rank: int, count: int
    ) -> list[tuple[BatchPlan, Mask]]:
        """Return the plan of each step's batch, and which of its examples are filler."""
        steps = np.arange(step, min(step + count, plan.steps))
        rows, sizes = plan.rows_of_steps(steps, rank)
        shuffle_epoch = self._sampler.shuffle_epoch(epoch)
        rng = BatchRng(epoch.seed, shuffle_epoch, rows.draws, steps.repeat(sizes))
        examples = Examples(self.table, self._clips[rows.clips], rng)
        edges = [0, *accumulate(sizes.tolist())]
        batch_plans = self.builder.plan_batches(examples, edges, plan.row_beginnings(steps, rank))
        return [(batch_plan, rows.filler[batch_plan.rows]) for batch_plan in batch_plans]

    def _prefetch(
        self, epoch: EpochAddress, plan: EpochPlan, step: int, rank: int, batch_plan: BatchPlan
    ) -> set[Prefetched]:
        def plans_from(first: int) -> list[BatchPlan]:
            if first >= plan.steps:
                return []
            return [each for each, _ in self._plan(epoch, plan, first, rank, _STEPS_TO_PREFETCH)]

        fetch = self.builder.prefetch
        return self._prefetcher.advance((epoch, rank), step, batch_plan, plans_from, fetch)

    def _build_with_substitutes(
        self, batch_plan: BatchPlan, repeated: Mask, stopwatch: Stopwatch, allocate: Allocator
    ) -> BuiltBatch:
        """Build a batch. Whenever a clip is unreadable, replace it and start again."""
        picker = None
        while True:
            try:
                batch = _build_batch(self.builder, batch_plan, repeated, stopwatch, allocate)
                break
            except UnreadableClipError as error:
                table, clip = unreadable_clip(batch_plan, error)
                check_still_mounted(table, clip, error)
                if self.config.settings.unreadable == "raise":
                    self.unreadable_clips.add(table, clip, error.cause)
                    raise
                picker = picker or SubstitutePicker(
                    self.table,
                    self.filter_result,
                    self.builder,
                    self.unreadable_clips,
                    batch_plan,
                    same_speaker=bool(self.config.sampling.utterances),
                )
                batch_plan = picker.replace(batch_plan, error)
                repeated = repeated | (picker.tries > 0)
        self.unreadable_clips.discard(batch.ids)
        return batch._replace(has_substitutes=True) if picker else batch

    def _find_clip(self, id: str) -> int:
        clip = self.table.find(id)
        if clip is not None and self._serves(clip):
            return clip
        if clip is None:
            cause = f"Its ids look like {self.table.id(self._clips[0])!r}"
        else:
            cause = f"It is left out ({self.filter_result.why_not_served(clip)})"
        raise DataError(f"The stream `{self.config.name}` has no clip {id!r}. {cause}.")

    def _serves(self, clip: int) -> bool:
        position = self._clips.searchsorted(clip)
        return bool(position < len(self._clips) and self._clips[position] == clip)

    def _compute_version(self, split: SplitSettings) -> StreamVersion:
        settings, corpora = self.config.settings, self._corpora
        symbols, speakers = self.vocabulary.symbols, self.vocabulary.speakers
        index_digests = tuple(corpus.index.digest for corpus in corpora)
        token_digests = [corpus.tokens and corpus.tokens.digest for corpus in corpora]
        model_digests = [f.values_digest(self._clips) for f in self.builder.stored if f.is_model]
        specs = self.config.batch_spec.specs.values()
        used = sorted(
            {each[CorpusArraySettings].array or "" for each in specs if each.kind == "array"}
        )
        arrays = (corpus.index.arrays.get(name) for corpus in corpora for name in used)
        attached_digests = [array.digest for array in arrays if array and array.digest]
        dev = self.filter_result.dev
        # Saved states hold these digests. A change to the values, their order or their nesting
        # would stop every saved run from resuming.
        fingerprint = Fingerprint(
            data=digest(index_digests, *attached_digests),
            tables=digest(symbols, speakers, token_digests),
            sampling=digest(
                self.config.sampling,
                settings.min_seconds,
                settings.max_seconds,
                (settings.split, split, dev.held_out) if dev else None,
                *self.filter_result.fingerprint_parts,
            ),
            fields=digest(*self.config.batch_spec.fingerprint_parts, *model_digests),
        )
        held_out_count = dev.held_out_count if dev else 0
        snapshot = DataSnapshot(index_digests, len(symbols), len(speakers), held_out_count)
        return StreamVersion(self.config.name, snapshot, fingerprint)


def log_summary(*streams: Stream) -> None:
    """Log which clips the streams use and leave out. A daemon does this when it starts."""
    # An unusable clip belongs to no stream and to no split, so it is logged once, for its corpus.
    indexes = {corpus.name: corpus.index for each in streams for corpus in each.table.corpora}
    for name, index in indexes.items():
        if count := len(index.skipped):
            log.warning(
                "Corpus `%s`: Feeder cannot use %s of its %s clips%s",
                name,
                f"{count:,}",
                f"{len(index) + count:,}",
                _first_clips(index.skipped, count),
            )
    for stream in streams:
        _log_stream(stream)


def _first_clips(clips: Iterable[SkippedClip], total: int) -> str:
    lines = [
        f"{clip.file}:{clip.line}: {clip.cause}" if clip.line else f"{clip.file}: {clip.cause}"
        for clip in islice(clips, _LEFT_OUT_CLIPS_TO_LOG)
    ]
    if len(lines) < total:
        lines.append("... `feeder check --items` lists them all")
    return "".join(f"\n  {line}" for line in lines)


def _log_stream(stream: Stream) -> None:
    name, table, result = stream.config.name, stream.table, stream.filter_result
    counts = result.counts_by_rule()
    examples = (clip for group in result.left_out for clip in group.report(table))
    has_seconds = not all(corpus.index.has_nominal_lengths for corpus in table.corpora)
    log.log(
        logging.WARNING if counts else logging.INFO,
        "Stream `%s` uses %s clips%s%s%s%s",
        name,
        f"{len(result.clips):,}",
        f" ({stream.total_seconds / 3600:.2f} hours)" if has_seconds else "",
        f" and leaves out {counts.total():,}" if counts else "",
        "".join(f"\n  {count:,} {cause}" for cause, count in counts.most_common()),
        _first_clips(examples, counts.total()),
    )
    for cause, clips in result.not_chosen.items():
        log.info("Stream `%s` does not select %s clips %s", name, f"{len(clips):,}", cause)
    for warning in result.warnings:
        log.warning("Stream `%s`: %s", name, warning)
    layout = stream.config.settings.layout()
    if len(too_long := stream.too_long(layout)):
        log.warning(
            "Stream `%s`: %s clips are longer than %s = %.10g and are left out, such as %r",
            name,
            f"{len(too_long):,}",
            stream.config.budget_setting,
            layout.budget,
            table.id(too_long[0]),
        )


def _job_without_substitutes(builder: BatchBuilder, examples: Examples) -> BatchJob:
    batch_plan = builder.plan_batch(examples)
    repeated = np.zeros(len(examples), bool)
    build = partial(_build_batch, builder, batch_plan, repeated)
    if examples.table.is_remote:
        build = partial(_build_after, partial(builder.prefetch, batch_plan), build)
    return BatchJob(batch_plan.nbytes, build)


def _build_after(
    fetch: Callable[[], set[Prefetched]],
    build: Callable[[Stopwatch, Allocator], BuiltBatch],
    stopwatch: Stopwatch,
    allocate: Allocator,
) -> BuiltBatch:
    fetched = fetch()
    stopwatch.lap("disk")
    try:
        return build(stopwatch, allocate)
    finally:
        fetched.clear()  # The traceback of an error would keep them.


def _build_batch(
    builder: BatchBuilder,
    batch_plan: BatchPlan,
    repeated: Mask,
    stopwatch: Stopwatch,
    allocate: Allocator,
) -> BuiltBatch:
    values, rows = builder.build(batch_plan, stopwatch, allocate)
    ids = batch_plan.examples.table.ids(batch_plan.examples.clips[rows])
    numbers = builder.packer.numbers(values) if builder.packer else {}
    return BuiltBatch(ids, values, repeated[rows], False, builder.order, batch_plan, rows, numbers)

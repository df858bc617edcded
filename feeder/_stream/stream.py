"""One edition of a stream: address -> batch."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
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
from feeder._sampling.plan import EpochPlan
from feeder._sampling.settings import SplitSettings
from feeder._stream.clips import StreamClipTable
from feeder._stream.filtering import decide_filter_result
from feeder._stream.infer import InferClipTable
from feeder._stream.sampler import StreamSampler
from feeder._stream.split import Split
from feeder._stream.substitutes import Substitutes, UnreadableClips
from feeder._stream.tokenizer import Tokenizer
from feeder._wire.address import DataSnapshot, EpochAddress, EpochLayout, Fingerprint, StreamVersion
from feeder._wire.frames import Frame
from feeder._wire.messages import InferItem


class BuiltBatch(NamedTuple):
    ids: list[str]
    values: Values
    repeated: Mask
    has_substitutes: bool = False
    order: tuple[str | bool, ...] | None = None
    # What it was built from, and the item of that in each row.
    batch_plan: BatchPlan | None = None
    rows: Ints | None = None


@dataclass
class BatchJob:
    """A batch that is sized but not built yet."""

    nbytes: int
    _build: Callable[[Stopwatch, Allocator], BuiltBatch]

    def build(self, stopwatch: Stopwatch, allocate: Allocator = np.empty) -> BuiltBatch:
        return self._build(stopwatch, allocate)


@dataclass(frozen=True)
class Vocabulary:
    """How a stream turns text and names into ids."""

    tokenizer: Tokenizer | None
    symbols: list[str]
    speakers: list[str]


class Stream:
    def __init__(
        self,
        config: StreamConfig,
        table: StreamClipTable,
        builder: BatchBuilder,
        vocabulary: Vocabulary,
        sides: Split,
        unreadable_clips: UnreadableClips,
    ) -> None:
        self.config = config
        self.vocabulary = vocabulary
        self.unreadable_clips = unreadable_clips
        self.table = table
        self.builder = builder
        self.filter_result = decide_filter_result(self.table, self.builder, config, sides)
        self._members = self.filter_result.clips

        seconds = self.table.seconds(self._members)
        self.total_seconds = float(seconds.sum())
        crop = self.builder.crop
        self.seconds = crop.seconds(seconds) if crop else seconds
        self._sampling = StreamSampler(
            config, self.table, self.builder, self.filter_result, self.seconds
        )
        self.stream_version = self._name_stream_version(sides.settings)

    def info(self) -> dict[str, Any]:
        fields = describe(self.builder)
        return {
            "fields": fields,
            "sample_rates": {n: f["sample_rate"] for n, f in fields.items() if "sample_rate" in f},
            "symbols": self.vocabulary.symbols,
            "speakers": self.vocabulary.speakers,
            "clips": len(self._members),
            "seconds": self.total_seconds,
        }

    def left_out(self) -> Iterator[SkippedClip]:
        """Every clip that the corpora or the stream's rules leave out, with its place and cause."""
        for source in self.table.corpora:
            yield from source.index.skipped
        for rule in self.filter_result.left_out:
            yield from rule.report(self.table)

    def too_long(self, layout: EpochLayout) -> Ints:
        return self._sampling.too_long(layout)

    def epoch(self, number: int = 0, world_size: int = 1) -> EpochAddress:
        """The epoch that a trainer asks for when it overrides nothing."""
        settings = self.config.settings
        return EpochAddress(self.stream_version, settings.seed, number, settings.layout(world_size))

    def plan(self, epoch: EpochAddress) -> EpochPlan:
        return self._sampling.plan(epoch)

    def job(self, epoch: EpochAddress, plan: EpochPlan, step: int, rank: int) -> BatchJob:
        return self.jobs(epoch, plan, step, rank, 1)[0]

    def jobs(
        self, epoch: EpochAddress, plan: EpochPlan, step: int, rank: int, count: int
    ) -> list[BatchJob]:
        """Of `count` steps from `step` on, or of as many as are left."""
        if step >= plan.steps or rank >= plan.world_size:
            raise SettingsError(
                f"There is no step {step} for rank {rank}: the epoch has {plan.steps} steps, and "
                f"the world size is {plan.world_size}. Both count from 0."
            )
        steps = np.arange(step, min(step + count, plan.steps))
        rows, sizes = plan.rows_of(steps, rank)
        shuffle = self._sampling.shuffle_number(epoch)
        rng = BatchRng(epoch.seed, shuffle, rows.draws, steps.repeat(sizes))
        items = Examples(self.table, self._members[rows.clips], rng)
        return [
            BatchJob(
                batch_plan.nbytes,
                partial(self._build_or_replace, batch_plan, rows.filler[batch_plan.rows]),
            )
            for batch_plan in self.builder.plan_batches(items, [0, *accumulate(sizes.tolist())])
        ]

    def fetch(self, ids: Sequence[str]) -> BatchJob:
        """The named clips; cropped at their start where the stream crops."""
        clips = np.array([self._find(id) for id in ids], dtype=np.int64)
        return _plain_job(self.builder, Examples(self.table, clips))

    def infer(self, items: Sequence[InferItem], files: Sequence[Frame]) -> BatchJob:
        """The fields that the items allow, uncropped."""
        batch_spec, tokenizer = self.config.batch_spec, self.vocabulary.tokenizer
        table = InferClipTable(items, files, self.table, tokenizer, batch_spec.has("speaker"))
        builder = batch_spec.builder(DataSources(table)).only(table.can_fill)
        if not builder.features.keys() & builder.fields.keys():
            raise DataError("The items give nothing that the stream uses. Add `text` or `audio`.")
        for name, field in builder.padded.items():
            if (short := builder.full_lengths(name, table) < field.padding.length_multiple).any():
                raise DataError(
                    f"The item {items[int(short.argmax())].id!r} is too short for `{name}`."
                )
        return _plain_job(builder, Examples(table, np.arange(len(items))))

    def _build_or_replace(
        self, batch_plan: BatchPlan, repeated: Mask, stopwatch: Stopwatch, allocate: Allocator
    ) -> BuiltBatch:
        substitutes = None
        while True:
            try:
                batch = _build(self.builder, batch_plan, repeated, stopwatch, allocate)
                break
            except UnreadableClipError as error:
                if self.config.settings.unreadable == "raise":
                    self.unreadable_clips.add(
                        self.table, int(batch_plan.examples.clips[error.row]), error.cause
                    )
                    raise
                same_speaker = bool(self.config.sampling.utterances)
                substitutes = substitutes or Substitutes(
                    self.table,
                    self._members,
                    self.builder,
                    self.unreadable_clips,
                    batch_plan,
                    same_speaker,
                )
                batch_plan = substitutes.replace(batch_plan, error)
                repeated = repeated | (substitutes.tries > 0)
        self.unreadable_clips.were_read(batch.ids)
        return batch._replace(has_substitutes=True) if substitutes else batch

    def _find(self, id: str) -> int:
        clip = self.table.find(id)
        if clip is not None and self._is_member(clip):
            return clip
        if clip is None:
            cause = f"Its ids look like {self.table.id(self._members[0])!r}"
        else:
            cause = f"It is left out, as {self.filter_result.why_not(clip)}"
        raise DataError(f"The stream `{self.config.name}` has no clip {id!r}. {cause}.")

    def _is_member(self, clip: int) -> bool:
        place = self._members.searchsorted(clip)
        return bool(place < len(self._members) and self._members[place] == clip)

    def _name_stream_version(self, split: SplitSettings) -> StreamVersion:
        settings, sources = self.config.settings, self.table.corpora
        symbols, speakers = self.vocabulary.symbols, self.vocabulary.speakers
        corpora = tuple(source.index.digest for source in sources)
        dev = self.filter_result.dev
        sides = (settings.split, split, dev.held_out) if dev else None
        outputs = [k.values_digest(self._members) for k in self.builder.stored if k.is_model]
        fingerprint = Fingerprint(
            data=digest(corpora),
            tables=digest(symbols, speakers, [s.tokens and s.tokens.digest for s in sources]),
            sampling=digest(
                self.config.sampling,
                settings.min_seconds,
                settings.max_seconds,
                sides,
                *self.filter_result.identity,
            ),
            fields=digest(*self.config.batch_spec.fingerprint_parts, *outputs),
        )
        snapshot = DataSnapshot(corpora, len(symbols), len(speakers), dev.remembered if dev else 0)
        return StreamVersion(self.config.name, snapshot, fingerprint)


def _plain_job(builder: BatchBuilder, items: Examples) -> BatchJob:
    batch_plan = builder.plan_batch(items)
    return BatchJob(
        batch_plan.nbytes, partial(_build, builder, batch_plan, np.zeros(len(items), bool))
    )


def _build(
    builder: BatchBuilder,
    batch_plan: BatchPlan,
    repeated: Mask,
    stopwatch: Stopwatch,
    allocate: Allocator,
) -> BuiltBatch:
    values, rows = builder.build(batch_plan, stopwatch, allocate)
    ids = batch_plan.examples.table.ids(batch_plan.examples.clips[rows])
    return BuiltBatch(ids, values, repeated[rows], False, builder.order, batch_plan, rows)


# MERGED: What a daemon logs about a stream as it starts.


log = logging.getLogger("feeder")

_EXAMPLES = 5


def log_summary(stream: Stream) -> None:
    name, table, filter_result = stream.config.name, stream.table, stream.filter_result
    counts = filter_result.counts(table)
    causes = "".join(f"\n  {count:,} {cause}" for cause, count in counts.most_common())
    examples = [
        f"\n  {clip.file}:{clip.line}: {clip.cause}"
        for clip in itertools.islice(stream.left_out(), _EXAMPLES)
    ]
    if len(examples) < counts.total():
        examples.append("\n  ... `feeder check --items` lists them all")
    log.log(
        logging.WARNING if counts else logging.INFO,
        "Stream `%s` uses %s clips (%.2f hours) and leaves out %s%s%s",
        *(
            name,
            f"{len(filter_result.clips):,}",
            stream.total_seconds / 3600,
            f"{counts.total():,}",
        ),
        *(causes, "".join(examples)),
    )
    for cause, clips in filter_result.not_chosen.items():
        log.info("Stream `%s` does not ask for %s clips %s", name, f"{len(clips):,}", cause)
    for warning in filter_result.warnings:
        log.warning("Stream `%s`: %s", name, warning)
    layout = stream.config.settings.layout()
    if len(too_long := stream.too_long(layout)):
        log.warning(
            "Stream `%s`: %s clips are longer than batch_seconds = %g and are left out, such as %r",
            *(name, f"{len(too_long):,}", layout.batch_seconds, table.id(too_long[0])),
        )

"""One edition of a stream: address -> batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from feeder._batch.blame import UnreadableClipError
from feeder._batch.builder import Allocator, Builder
from feeder._batch.description import describe
from feeder._batch.finishing import Values
from feeder._batch.items import Chance, Integers, Items, Mask
from feeder._batch.sketch import Sketch
from feeder._batch.wiring import Supply
from feeder._corpus import Skipped
from feeder._errors import DataError, SettingsError
from feeder._plan import Plan, SplitSettings
from feeder._settings import digest
from feeder._stopwatch import Stopwatch
from feeder._stream.clips import StreamClips
from feeder._stream.config import StreamConfig
from feeder._stream.membership import decide_membership
from feeder._stream.sampling import Sampling
from feeder._stream.sides import Sides
from feeder._stream.stand_ins import BadClips, StandIns
from feeder._stream.supplied import SuppliedClips
from feeder._stream.tokens import Tokenizer
from feeder._wire.address import Edition, Epoch, Fingerprint, Layout, Snapshot
from feeder._wire.codec import Frame
from feeder._wire.messages import InferItem


class BuiltBatch(NamedTuple):
    ids: list[str]
    values: Values
    repeated: Mask
    has_stand_ins: bool = False
    order: tuple[str | bool, ...] | None = None
    # What it was built from, and the item of that in each row.
    sketch: Sketch | None = None
    rows: Integers | None = None


@dataclass
class Job:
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
        table: StreamClips,
        builder: Builder,
        vocabulary: Vocabulary,
        sides: Sides,
        bad_clips: BadClips,
    ) -> None:
        self.config = config
        self.vocabulary = vocabulary
        self.bad_clips = bad_clips
        self.table = table
        self.builder = builder
        self.membership = decide_membership(self.table, self.builder, config, sides)
        self._members = self.membership.clips

        seconds = self.table.seconds(self._members)
        self.total_seconds = float(seconds.sum())
        crop = self.builder.crop
        self.seconds = crop.seconds(seconds) if crop else seconds
        self._sampling = Sampling(config, self.table, self.builder, self.membership, self.seconds)
        self.edition = self._name_edition(sides.settings)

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

    def left_out(self) -> Iterator[Skipped]:
        """Every clip that the corpora or the stream's rules leave out, with its place and cause."""
        for source in self.table.sources:
            yield from source.index.skipped
        for rule in self.membership.left_out:
            yield from rule.report(self.table)

    def too_long(self, layout: Layout) -> Integers:
        return self._sampling.too_long(layout)

    def epoch(self, number: int = 0, world_size: int = 1) -> Epoch:
        """The epoch that a trainer asks for when it overrides nothing."""
        settings = self.config.settings
        return Epoch(self.edition, settings.seed, number, settings.layout(world_size))

    def plan(self, epoch: Epoch) -> Plan:
        return self._sampling.plan(epoch)

    def job(self, epoch: Epoch, plan: Plan, step: int, rank: int) -> Job:
        return self.jobs(epoch, plan, step, rank, 1)[0]

    def jobs(self, epoch: Epoch, plan: Plan, step: int, rank: int, count: int) -> list[Job]:
        """Of `count` steps from `step` on, or of as many as are left."""
        if step >= plan.steps or rank >= plan.world_size:
            raise SettingsError(
                f"There is no step {step} for rank {rank}: the epoch has {plan.steps} steps, and "
                f"the world size is {plan.world_size}. Both count from 0."
            )
        steps = np.arange(step, min(step + count, plan.steps))
        rows, sizes = plan.rows_of(steps, rank)
        shuffle = self._sampling.shuffle_number(epoch)
        chance = Chance(epoch.seed, shuffle, rows.draws, steps.repeat(sizes))
        items = Items(self.table, self._members[rows.clips], chance)
        return [
            Job(sketch.nbytes, partial(self._build_or_replace, sketch, rows.filler[sketch.rows]))
            for sketch in self.builder.sketches(items, [0, *accumulate(sizes.tolist())])
        ]

    def fetch(self, ids: Sequence[str]) -> Job:
        """The named clips; cropped at their start where the stream crops."""
        clips = np.array([self._find(id) for id in ids], dtype=np.int64)
        return _plain_job(self.builder, Items(self.table, clips))

    def infer(self, items: Sequence[InferItem], files: Sequence[Frame]) -> Job:
        """The fields that the items allow, uncropped."""
        blueprint, tokenizer = self.config.blueprint, self.vocabulary.tokenizer
        table = SuppliedClips(items, files, self.table, tokenizer, blueprint.has("speaker"))
        builder = blueprint.builder(Supply(table)).only(table.can_fill)
        if not builder.tracks.keys() & builder.fields.keys():
            raise DataError("The items give nothing that the stream uses. Add `text` or `audio`.")
        for name, field in builder.padded.items():
            if (short := builder.whole_lengths(name, table) < field.padding.length_multiple).any():
                raise DataError(
                    f"The item {items[int(short.argmax())].id!r} is too short for `{name}`."
                )
        return _plain_job(builder, Items(table, np.arange(len(items))))

    def _build_or_replace(
        self, sketch: Sketch, repeated: Mask, stopwatch: Stopwatch, allocate: Allocator
    ) -> BuiltBatch:
        stand_ins = None
        while True:
            try:
                batch = _build(self.builder, sketch, repeated, stopwatch, allocate)
                break
            except UnreadableClipError as error:
                if self.config.settings.unreadable == "raise":
                    self.bad_clips.add(self.table, int(sketch.items.clips[error.row]), error.cause)
                    raise
                same_speaker = bool(self.config.plan.utterances)
                stand_ins = stand_ins or StandIns(
                    self.table, self._members, self.builder, self.bad_clips, sketch, same_speaker
                )
                sketch = stand_ins.replace(sketch, error)
                repeated = repeated | (stand_ins.tries > 0)
        self.bad_clips.were_read(batch.ids)
        return batch._replace(has_stand_ins=True) if stand_ins else batch

    def _find(self, id: str) -> int:
        clip = self.table.find(id)
        if clip is not None and self._is_member(clip):
            return clip
        if clip is None:
            cause = f"Its ids look like {self.table.id(self._members[0])!r}"
        else:
            cause = f"It is left out, as {self.membership.why_not(clip)}"
        raise DataError(f"The stream `{self.config.name}` has no clip {id!r}. {cause}.")

    def _is_member(self, clip: int) -> bool:
        place = self._members.searchsorted(clip)
        return bool(place < len(self._members) and self._members[place] == clip)

    def _name_edition(self, split: SplitSettings) -> Edition:
        settings, sources = self.config.settings, self.table.sources
        symbols, speakers = self.vocabulary.symbols, self.vocabulary.speakers
        corpora = tuple(source.index.digest for source in sources)
        dev = self.membership.dev
        sides = (settings.split, split, dev.held_out) if dev else None
        outputs = [k.values_digest(self._members) for k in self.builder.kept if k.is_model]
        fingerprint = Fingerprint(
            data=digest(corpora),
            tables=digest(symbols, speakers, [s.tokens and s.tokens.digest for s in sources]),
            sampling=digest(
                self.config.plan,
                settings.min_seconds,
                settings.max_seconds,
                sides,
                *self.membership.identity,
            ),
            fields=digest(*self.config.blueprint.identity, *outputs),
        )
        snapshot = Snapshot(corpora, len(symbols), len(speakers), dev.remembered if dev else 0)
        return Edition(self.config.name, snapshot, fingerprint)


def _plain_job(builder: Builder, items: Items) -> Job:
    sketch = builder.sketch(items)
    return Job(sketch.nbytes, partial(_build, builder, sketch, np.zeros(len(items), bool)))


def _build(
    builder: Builder, sketch: Sketch, repeated: Mask, stopwatch: Stopwatch, allocate: Allocator
) -> BuiltBatch:
    values, rows = builder.build(sketch, stopwatch, allocate)
    ids = sketch.items.table.ids(sketch.items.clips[rows])
    return BuiltBatch(ids, values, repeated[rows], False, builder.order, sketch, rows)

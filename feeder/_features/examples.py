"""The rows of a batch as features see them, and the table of clips that they come from."""

import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.batch import AudioLocations
from feeder._core.arrays import Audio, Ints, Mask, UInt64s
from feeder._core.errors import DataError, FeederError, StorageUnavailableError
from feeder._core.stopwatch import Stopwatch
from feeder._dsp.arrays import NO_SCRATCH
from feeder._io.source import ByteSource, Prefetched
from feeder._sampling.rng import keyed_uint64s

T = TypeVar("T")

_BLAMED_ROW, _BLAMED_RELATIONS = "feeder_row", "feeder_relations"

# What a clip's values can depend on.
Dependency = Literal["audio", "arrays", "tokens", "columns", "related"]


class PrecomputedArrayReader(Protocol):
    """The interface for reading one precomputed array, such as "mel", for any clip."""

    dtype: np.dtype[Any]
    lengths: Ints  # -1 where a clip lacks it
    is_attached: bool  # whether it only lies beside audio, so that no field takes it unasked
    # For each corpus that has it, the settings that its metadata says it was made with.
    made_with: Mapping[str, Mapping[str, float]]

    @property
    def inner_shape(self) -> tuple[int, ...]: ...

    @property
    def is_inline(self) -> bool:
        """Whether the index itself holds all values, so that `read_inline` can be used."""

    def read(self, clip: int, start: int, stop: int | None, watch: Stopwatch) -> NDArray[Any]: ...

    def read_inline(self, clips: Ints) -> list[NDArray[Any]]: ...

    def prefetch(self, clip: int) -> Prefetched | None: ...


class SpecialIds(NamedTuple):
    """The ids that a Hugging Face tokenizer's post-processor puts before and after each text."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


class ClipTable(Protocol):
    """The clips that batches are built from: those of a stream, or those sent to `infer`."""

    frames: Ints
    sample_rates: Ints
    token_counts: Ints
    speakers: Ints
    has_audio: Mask
    is_remote: bool
    symbols: Sequence[str]
    symbol_ids: Mapping[str, int]
    special_ids: SpecialIds
    arrays: Mapping[str, PrecomputedArrayReader]

    def id(self, clip: int) -> str: ...

    def ids(self, clips: Ints) -> list[str]: ...

    def tokens(self, clip: int) -> Ints: ...

    def cell(self, clip: int, column: str) -> str: ...

    def cells(self, clips: Ints, column: str) -> list[str]: ...

    def read(self, clip: int, start: int, stop: int | None, stopwatch: Stopwatch) -> Audio: ...

    def locations(self, clips: Ints) -> AudioLocations | None:
        """Where the clips lie in their files, for batched reads. None if they have no files."""

    def open(self, clip: int) -> ByteSource:
        """Open the source of a clip that has a location."""

    def joined_tokens(self, clips: Ints) -> Ints: ...


class Relation(Hashable, Protocol):
    """Draws another clip for each example, as one entry of a stream's `related` says."""

    name: str
    is_ready: bool  # False until the clips to draw from are known

    @property
    def table(self) -> ClipTable: ...

    def draw(self, examples: "Examples") -> Ints: ...

    def longest(self, clips: Ints, lengths_of: Callable[["Examples"], Ints]) -> Ints:
        """For each clip, the greatest length among those that may be drawn for it."""


class BatchRng(NamedTuple):
    """Gives the rows of a batch random numbers that depend only on seed, epoch and draw."""

    seed: int
    epoch: int
    draws: Ints
    steps: Ints

    def per_row(self, purpose: str) -> UInt64s:
        return keyed_uint64s(self.draws, self.seed, self.epoch, purpose)

    def per_step(self, purpose: str) -> UInt64s:
        """One number for each row, which is the same for its whole step on every rank."""
        return keyed_uint64s(self.steps, self.seed, self.epoch, purpose)

    def slice(self, rows: slice) -> "BatchRng":
        return BatchRng(self.seed, self.epoch, self.draws[rows], self.steps[rows])


class Examples:
    """The clips in the rows of one or more batches.

    Without `rng` they are not augmented, and are cropped at their start.
    """

    # Whether a length that depends on a related clip should be the longest that it can be.
    stands_for_all_epochs = False

    def __init__(
        self, table: ClipTable, clips: Ints, rng: BatchRng | None = None, redraws: Ints | int = 0
    ) -> None:
        self.table = table
        self.clips = clips
        self.rng = rng
        # How often each row's related clips have been replaced, because one was unreadable.
        self.redraws = redraws
        self.offset = 0  # the position of the first row in `group`
        self._group: Examples | None = None
        self._cache: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.clips)

    @property
    def group(self) -> "Examples":
        """All the examples that were planned together with these, for several batches."""
        return self if self._group is None else self._group

    def slice(self, rows: slice) -> "Examples":
        part = Examples(self.table, self.clips[rows], self.rng and self.rng.slice(rows))
        part._group, part.offset = self.group, self.offset + rows.start
        if not isinstance(self.redraws, int):
            part.redraws = self.redraws[rows]
        return part

    def replacing(self, row: int, clip: int) -> "Examples":
        clips = self.clips.copy()
        clips[row] = clip
        return Examples(self.table, clips, self.rng, self.redraws)

    def redrawing(self, row: int) -> "Examples":
        """The same examples, with other related clips for one row."""
        redraws = self.redraws + (np.arange(len(self)) == row)
        return Examples(self.table, self.clips, self.rng, redraws)

    def related(self, relation: Relation) -> "Examples":
        """The related clip of each row, with the same random numbers as the row."""
        if (group := self._group) is None:
            # They keep `redraws`, since a prompt may have noise that must be replaced.
            return self.cached(
                relation,
                lambda: Examples(relation.table, relation.draw(self), self.rng, self.redraws),
            )
        rows = slice(self.offset, self.offset + len(self))
        return self.cached(relation, lambda: group.related(relation).slice(rows))

    def iterate(self, stopwatch: Stopwatch) -> Iterator["Example"]:
        """Yield examples that share nothing with each other."""
        for row in range(len(self)):
            yield from Chunk(self, slice(row, row + 1), stopwatch)

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]  # type: ignore[no-any-return]

    def seeds(self, purpose: str, per_draw: bool = True) -> UInt64s:
        """A seed for each row, from the stream's seed, the epoch and the draw, or else the id."""
        if per_draw and (rng := self.group.rng):
            seeds = self.group.cached((BatchRng, purpose), lambda: rng.per_row(purpose))
            return seeds[self.offset : self.offset + len(self)]
        return self.cached((ClipTable, purpose), lambda: self._seeds_from_ids(purpose))

    def _seeds_from_ids(self, purpose: str) -> UInt64s:
        # Not `table.ids`: a prefix depends on the stream's other corpora, and store keys do not.
        hashes = [zlib.crc32(id.encode()) for id in self.table.cells(self.clips, "id")]
        return np.array([id << 32 | zlib.crc32(purpose.encode()) for id in hashes], np.uint64)


class Chunk:
    """Consecutive rows of a batch that are built together, each stage in one native call.

    A chunk is small enough that its audio stays in the processor's cache between the stages. What
    they allocate from `scratch` is valid only until the next chunk begins.
    """

    __slots__ = ("cache", "example_caches", "examples", "rows", "scratch", "stopwatch")

    def __init__(self, examples: Examples, rows: slice, stopwatch: Stopwatch) -> None:
        self.examples = examples
        self.rows = rows
        self.stopwatch = stopwatch
        self.scratch = NO_SCRATCH
        # What the fields share, for the whole chunk and for each of its rows.
        self.cache: dict[Hashable, Any] = {}
        self.example_caches: dict[int, dict[Hashable, Any]] = {}

    def __len__(self) -> int:
        return int(self.rows.stop - self.rows.start)

    def __iter__(self) -> Iterator["Example"]:
        return (Example(self, row) for row in range(self.rows.start, self.rows.stop))

    def clear(self) -> None:
        self.cache.clear()
        self.example_caches.clear()

    def related(self, relation: Relation) -> "Chunk":
        """The same rows, with their related clips."""
        if relation not in self.cache:
            self.cache[relation] = Chunk(self.examples.related(relation), self.rows, self.stopwatch)
        chunk: Chunk = self.cache[relation]
        chunk.stopwatch, chunk.scratch = self.stopwatch, self.scratch
        return chunk

    def rows_after(self, offset: int) -> slice:
        """These rows in an array that begins at this position of the examples' group."""
        shift = self.examples.offset - offset
        return slice(self.rows.start + shift, self.rows.stop + shift)

    def map(self, function: Callable[["Example"], T]) -> list[T]:
        """Call a function for each example. An error is reported for that example's clip."""
        results = []
        try:
            for example in self:
                results.append(function(example))
        except Exception:
            with blaming(self.rows.start + len(results)):
                raise
        return results


class Example:
    """One row of a batch, with a `cache` so that fields share what it has read or computed."""

    __slots__ = ("cache", "chunk", "clip", "row", "table")

    def __init__(self, chunk: Chunk, row: int) -> None:
        self.chunk = chunk
        self.table = chunk.examples.table
        self.row = row
        self.clip: int = chunk.examples.clips.item(row)
        self.cache: dict[Hashable, Any] = chunk.example_caches.setdefault(row, {})

    @property
    def stopwatch(self) -> Stopwatch:
        return self.chunk.stopwatch

    @property
    def in_epoch(self) -> bool:
        """False for the examples of `fetch`, `infer` and `feeder prepare`."""
        return self.chunk.examples.rng is not None

    def alone(self) -> Chunk:
        """A chunk of only this row, for what the other rows may not need."""
        if len(self.chunk) == 1:
            return self.chunk
        chunk = Chunk(self.chunk.examples, slice(self.row, self.row + 1), self.stopwatch)
        chunk.cache = self.cache.setdefault(Chunk, {})
        chunk.example_caches = self.chunk.example_caches
        return chunk

    def generator(self, purpose: str, per_draw: bool = True) -> np.random.Generator:
        return np.random.default_rng(self.chunk.examples.seeds(purpose, per_draw).item(self.row))


@dataclass(eq=False)
class CropSpans:
    """The samples [start, stop) that each of some examples takes from a feature of `full_sizes`.

    A span may reach outside its clip. There the samples are zero, or else reflected.
    """

    examples: Examples
    starts: Ints
    stops: Ints
    full_sizes: Ints
    reflects: bool
    # How features have planned to read the spans.
    cache: dict[Hashable, Any] = field(default_factory=dict)

    def of(self, example: Example) -> tuple[tuple[int, int], int]:
        """One example's span and full size."""
        row = example.row + example.chunk.examples.offset - self.examples.offset
        return (self.starts.item(row), self.stops.item(row)), self.full_sizes.item(row)


class UnreadableClipError(DataError):
    """A row's clip, or its related clip, cannot be read, so it may be replaced by another."""

    def __init__(self, row: int, id: str, error: DataError, relations: list[Relation]) -> None:
        super().__init__(f"Cannot read the clip {id!r}: {error}")
        self.row = row
        self.relations = relations  # that lead from the row's own clip to this one
        self.cause = str(error)
        origin = error.__cause__
        self.missing_file = origin.filename if isinstance(origin, FileNotFoundError) else None


@contextmanager
def blaming(row: int) -> Iterator[None]:
    """Note on an error from the block that this row caused it, unless a row is noted already."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_BLAMED_ROW, row)
        raise


@contextmanager
def blaming_related(relation: Relation) -> Iterator[None]:
    """Note on an error from the block that a row's related clip caused it, and not its own."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_BLAMED_RELATIONS, []).insert(0, relation)  # it may be nested
        raise


@contextmanager
def naming_clip_in_errors(examples: Examples) -> Iterator[None]:
    """Add the clip's id to any error from the block for which a row was blamed."""
    try:
        yield
    except Exception as error:
        row = vars(error).get(_BLAMED_ROW)
        if row is None or isinstance(error, StorageUnavailableError):
            raise
        relations = vars(error).get(_BLAMED_RELATIONS, [])
        examples = reduce(Examples.related, relations, examples)
        id = examples.table.id(examples.clips.item(row))
        if isinstance(error, DataError):
            raise UnreadableClipError(row, id, error, relations) from None
        if isinstance(error, FeederError):
            raise type(error)(f"Building the clip {id!r} failed: {error}") from error
        raise FeederError(f"Building the clip {id!r} failed: {error!r}") from error

"""The rows of a batch as features see them, and the table of clips that they come from."""

import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Ints, Mask, UInt64s
from feeder._core.errors import DataError, FeederError
from feeder._core.stopwatch import Stopwatch
from feeder._io.batched_source import ClipLocations
from feeder._sampling.rng import keyed_uint64s

# What a clip's values can depend on.
Dependency = Literal["audio", "arrays", "tokens", "columns"]


class PrecomputedArrayReader(Protocol):
    """The interface for reading one precomputed array, such as "mel", for any clip."""

    dtype: np.dtype[Any]
    lengths: Ints  # -1 where a clip lacks it
    # For each corpus that has it, the settings that its metadata says it was made with.
    made_with: Mapping[str, Mapping[str, float]]

    @property
    def inner_shape(self) -> tuple[int, ...]: ...

    def read(self, clip: int, start: int, stop: int | None, watch: Stopwatch) -> NDArray[Any]: ...


class ClipTable(Protocol):
    """The clips that batches are built from: those of a stream, or those sent to `infer`."""

    frames: Ints
    sample_rates: Ints
    token_counts: Ints
    speakers: Ints
    has_audio: Mask
    symbols: Sequence[str]
    symbol_ids: Mapping[str, int]
    arrays: Mapping[str, PrecomputedArrayReader]

    def id(self, clip: int) -> str: ...

    def ids(self, clips: Ints) -> list[str]: ...

    def tokens(self, clip: int) -> Ints: ...

    def cell(self, clip: int, column: str) -> str: ...

    def cells(self, clips: Ints, column: str) -> list[str]: ...

    def read(self, clip: int, start: int, stop: int | None, stopwatch: Stopwatch) -> Audio: ...

    def locations(self, clips: Ints) -> ClipLocations | None:
        """Where the clips lie in their files, for bulk reads. None if they have no files."""

    def joined_tokens(self, clips: Ints) -> Ints: ...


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

    def __init__(self, table: ClipTable, clips: Ints, rng: BatchRng | None = None) -> None:
        self.table = table
        self.clips = clips
        self.rng = rng
        self._random_numbers: dict[str, UInt64s] = {}

    def __len__(self) -> int:
        return len(self.clips)

    def slice(self, rows: slice) -> "Examples":
        return Examples(self.table, self.clips[rows], self.rng and self.rng.slice(rows))

    def replacing(self, row: int, clip: int) -> "Examples":
        clips = self.clips.copy()
        clips[row] = clip
        return Examples(self.table, clips, self.rng)

    def iterate(self, stopwatch: Stopwatch) -> Iterator["Example"]:
        return (Example(self, row, clip, stopwatch) for row, clip in enumerate(self.clips.tolist()))

    def random_uint64(self, row: int, purpose: str) -> int:
        assert self.rng is not None
        if purpose not in self._random_numbers:
            self._random_numbers[purpose] = self.rng.per_row(purpose)
        return int(self._random_numbers[purpose][row])


class Example:
    """One row of a batch, with a `cache` so that fields share what it has read or computed."""

    __slots__ = ("_examples", "cache", "clip", "row", "stopwatch", "table")

    def __init__(self, examples: Examples, row: int, clip: int, stopwatch: Stopwatch) -> None:
        self._examples = examples
        self.table = examples.table
        self.row = row
        self.clip = clip
        self.stopwatch = stopwatch
        self.cache: dict[Hashable, Any] = {}

    @property
    def in_epoch(self) -> bool:
        """False for the examples of `fetch`, `infer` and `feeder prepare`."""
        return self._examples.rng is not None

    def generator(self, purpose: str, per_draw: bool = True) -> np.random.Generator:
        """A generator seeded by the stream's seed, the epoch and the draw, or else by the id."""
        if per_draw and self.in_epoch:
            return np.random.default_rng(self._examples.random_uint64(self.row, purpose))
        # Not `table.id`: its prefix depends on the stream's other corpora, and store keys do not.
        names = (purpose, self.table.cell(self.clip, "id"))
        return np.random.default_rng([zlib.crc32(name.encode()) for name in names])


class UnreadableClipError(DataError):
    """The clip in one row of a batch cannot be read, so it may be replaced by another."""

    def __init__(self, row: int, id: str, cause: str) -> None:
        super().__init__(f"Cannot read the clip {id!r}: {cause}")
        self.row = row
        self.cause = cause


@contextmanager
def naming_clip_in_errors(current: Callable[[], Example]) -> Iterator[None]:
    """Add the id of the `current` example to any error that is raised in the block."""
    try:
        yield
    except Exception as error:
        example = current()
        id = example.table.id(example.clip)
        if isinstance(error, DataError):
            raise UnreadableClipError(example.row, id, str(error)) from None
        if isinstance(error, FeederError):
            raise type(error)(f"Building the clip {id!r} failed: {error}") from error
        raise FeederError(f"Building the clip {id!r} failed: {error!r}") from error

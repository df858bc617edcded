"""The rows of one batch as fields see them, wherever their bytes come from."""

import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feeder._corpus.audio.bulk import Extents
from feeder._plan import keyed_words
from feeder._stopwatch import Stopwatch

Integers = NDArray[np.int64]
Words = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Audio = NDArray[Any]  # int16, or float32 at full scale 1.0
# What a clip's values can depend on.
Use = Literal["audio", "arrays", "tokens", "columns"]


class ClipArray(Protocol):
    """An array that the corpora hold for some of their clips, with time on its last axis."""

    dtype: np.dtype[Any]
    lengths: Integers  # -1 where a clip lacks it
    # For each corpus that has it, what its metadata says of how it was made.
    made_with: Mapping[str, Mapping[str, float]]

    @property
    def inner_shape(self) -> tuple[int, ...]: ...

    def read(self, clip: int, start: int, stop: int | None, watch: Stopwatch) -> NDArray[Any]: ...


class Clips(Protocol):
    """A table of clips: a stream's, or those that a client sent."""

    frames: Integers
    sample_rates: Integers
    token_counts: Integers
    speakers: Integers
    has_audio: Mask
    symbols: Sequence[str]
    symbol_ids: Mapping[str, int]
    arrays: Mapping[str, ClipArray]

    def id(self, clip: int) -> str: ...

    def ids(self, clips: Integers) -> list[str]: ...

    def tokens(self, clip: int) -> Integers: ...

    def cell(self, clip: int, column: str) -> str: ...

    def cells(self, clips: Integers, column: str) -> list[str]: ...

    def read(self, clip: int, start: int, stop: int | None, stopwatch: Stopwatch) -> Audio: ...

    def extents(self, clips: Integers) -> Extents | None:
        """Where the clips lie in their files; None where they have none."""

    def joined_tokens(self, clips: Integers) -> Integers: ...


class Chance(NamedTuple):
    """The randomness of planned rows, by purpose."""

    seed: int
    epoch: int
    draws: Integers
    steps: Integers

    def of_rows(self, purpose: str) -> Words:
        return keyed_words(self.draws, self.seed, self.epoch, purpose)

    def of_steps(self, purpose: str) -> Words:
        """For each row, a word that its whole step has, on every rank."""
        return keyed_words(self.steps, self.seed, self.epoch, purpose)

    def part(self, rows: slice) -> "Chance":
        return Chance(self.seed, self.epoch, self.draws[rows], self.steps[rows])


class Items:
    """Some of a table's clips. Without `chance` they are not augmented, nor cropped at random."""

    def __init__(self, table: Clips, clips: Integers, chance: Chance | None = None) -> None:
        self.table = table
        self.clips = clips
        self.chance = chance
        self._words: dict[str, Words] = {}

    def __len__(self) -> int:
        return len(self.clips)

    def part(self, rows: slice) -> "Items":
        return Items(self.table, self.clips[rows], self.chance and self.chance.part(rows))

    def replacing(self, row: int, clip: int) -> "Items":
        clips = self.clips.copy()
        clips[row] = clip
        return Items(self.table, clips, self.chance)

    def each(self, stopwatch: Stopwatch) -> Iterator["Item"]:
        return (Item(self, row, clip, stopwatch) for row, clip in enumerate(self.clips.tolist()))

    def word(self, row: int, purpose: str) -> int:
        assert self.chance is not None
        if purpose not in self._words:
            self._words[purpose] = self.chance.of_rows(purpose)
        return int(self._words[purpose][row])


class Item:
    """One row. What it reads or computes is kept in `made`, however many fields want it."""

    __slots__ = ("_items", "clip", "made", "row", "stopwatch", "table")

    def __init__(self, items: Items, row: int, clip: int, stopwatch: Stopwatch) -> None:
        self._items = items
        self.table = items.table
        self.row = row
        self.clip = clip
        self.stopwatch = stopwatch
        self.made: dict[Hashable, Any] = {}

    @property
    def is_drawn(self) -> bool:
        """Whether it belongs to an epoch, and not to `fetch` or `infer`."""
        return self._items.chance is not None

    def generator(self, purpose: str, per_draw: bool = True) -> np.random.Generator:
        """Seeded by the stream's seed, the epoch and the draw; or else by the clip's id."""
        if per_draw and self.is_drawn:
            return np.random.default_rng(self._items.word(self.row, purpose))
        # Not `table.id`: its prefix depends on the stream's other corpora, and store keys do not.
        names = (purpose, self.table.cell(self.clip, "id"))
        return np.random.default_rng([zlib.crc32(name.encode()) for name in names])

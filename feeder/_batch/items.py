"""The rows of one batch as fields see them, wherever their bytes come from."""

import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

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

    def read(self, clip: int, start: int, stop: int | None, stopwatch: Stopwatch) -> Audio: ...

    @property
    def is_plain(self) -> Mask:
        """The clips that `read_plain` takes."""

    def read_plain(self, clips: Integers, starts: Integers, edges: Integers, out: Audio) -> bool:
        """Clip i from its start on, into the int16 `out[edges[i]:edges[i + 1]]`; or else False."""

    def joined_tokens(self, clips: Integers) -> Integers: ...

    def read_named(self, clip: int, column: str) -> tuple[Audio, int]:
        """The samples and the rate of the audio file that a column names."""

    def keys(self, uses: Collection[Use]) -> Words:
        """128 bits for each clip, as [clips, 2], that change when any of `uses` does."""


@dataclass(frozen=True)
class Chance:
    """A planned batch's randomness, by purpose."""

    of_rows: Callable[[str], Words]
    of_step: Callable[[str], int]  # the same on every rank


class Items:
    """Some of a table's clips. Without `chance` they are not augmented, nor cropped at random."""

    def __init__(self, table: Clips, clips: Integers, chance: Chance | None = None) -> None:
        self.table = table
        self.clips = clips
        self.chance = chance
        self._words: dict[str, Words] = {}

    def __len__(self) -> int:
        return len(self.clips)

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
        names = (purpose, self.table.id(self.clip))
        return np.random.default_rng([zlib.crc32(name.encode()) for name in names])

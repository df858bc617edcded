"""Arrays that the corpora hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._batch.items import ClipArray, Integers, Item, Items
from feeder._batch.tracks.base import LACKING, Track
from feeder._errors import DataError, SettingsError

# Models and STFTs treat the ends of a clip differently, by this many frames at most.
MAX_REPAIR = 4


class CorpusArray(Track):
    store_tag = "CorpusArray"
    own_uses = ("arrays",)

    def __init__(self, name: str, array: ClipArray, timing: tuple[int | None, int]) -> None:
        self.name = self.settings = name
        self.dtype, self.inner_shape = array.dtype, array.inner_shape
        self.sample_rate, self.hop_length = timing
        self._array = array

    def lengths(self, items: Items) -> Integers:
        return self._array.lengths[items.clips]

    def make(self, item: Item) -> NDArray[Any]:
        item.stopwatch.lap("features")
        return self._array.read(item.clip, 0, None, item.stopwatch)

    def part(self, item: Item, start: int, stop: int) -> NDArray[Any]:
        values = item.made.get(key := (self, start, stop))
        if values is None:
            item.stopwatch.lap("features")
            values = item.made[key] = self._array.read(item.clip, start, stop, item.stopwatch)
        return values

    def load(self, item: Item, span: tuple[int, int] | None = None) -> None:
        if span:
            self.part(item, *span)
        else:
            self.whole(item)


class ArrayOrElse(Track):
    """The corpus's array where a clip has one; else the track that it was made like."""

    store_tag = "ArrayOrElse"

    def __init__(self, array: CorpusArray, other: Track, has_array: NDArray[np.bool_]) -> None:
        self.inputs = (array, other)
        self._take_after(other)
        self._has_array = has_array

    def lengths(self, items: Items) -> Integers:
        stored, computed = (track.lengths(items) for track in self.inputs)
        return np.where(stored == LACKING, computed, stored)

    def make(self, item: Item) -> NDArray[Any]:
        return self._of(item).whole(item)

    def part(self, item: Item, start: int, stop: int) -> NDArray[Any]:
        return self._of(item).part(item, start, stop)

    def load(self, item: Item, span: tuple[int, int] | None = None) -> None:
        self._of(item).load(item, span)

    def _of(self, item: Item) -> Track:
        return self.inputs[0 if self._has_array[item.clip] else 1]


class Fitted(Track):
    """As long as another track: cut short, or with its last frame repeated."""

    store_tag = "Fitted"

    def __init__(self, track: Track, like: Track) -> None:
        self.inputs = (track, like)
        self._take_after(track)

    @property
    def is_sized(self) -> bool:
        return self.inputs[1].is_sized

    def lengths(self, items: Items) -> Integers:
        own, wanted = (track.lengths(items) for track in self.inputs)
        return np.where(own > 0, wanted, own)

    def make(self, item: Item) -> NDArray[Any]:
        values, wanted = self.inputs[0].series(item), self.inputs[1].measure(item)
        length = values.shape[-1]
        if abs(length - wanted) > MAX_REPAIR or not length:
            raise DataError(
                f"It has {length:,} frames where `length_of` gives {wanted:,}, and only "
                f"{MAX_REPAIR} can be made up or cut. Were both made from the same audio?"
            )
        if length >= wanted:
            return values[..., :wanted]
        # Frame after frame, as such arrays mostly lie in memory.
        frames = values.T
        return np.concatenate([frames, *[frames[-1:]] * (wanted - length)]).T


def with_timing(name: str, array: ClipArray, given: Mapping[str, int], place: str) -> Track:
    """At the `sample_rate` and `hop_length` that the field gives, or its corpora agree on."""
    timing = dict(given)
    for facts in array.made_with.values():
        timing = {k: int(facts[k]) for k in ("sample_rate", "hop_length") if k in facts} | timing
    _check_made_with(name, array, timing, place)
    return CorpusArray(name, array, (timing.get("sample_rate"), timing.get("hop_length", 1)))


def in_place_of(
    computed: Track, name: str, array: ClipArray, settings: Mapping[str, Any], place: str
) -> Track:
    _check_made_with(name, array, settings, place)
    if array.inner_shape != computed.inner_shape:
        raise SettingsError(
            f"{place}: the corpus's `{name}` has frames of shape {list(array.inner_shape)}, and "
            f"the field {list(computed.inner_shape or ())}. Give the field the corpus's settings."
        )
    stored = CorpusArray(name, array, (computed.sample_rate, computed.hop_length))
    has_array = array.lengths >= 0
    if np.all(has_array):
        stored.dtype = computed.dtype
        return stored
    return ArrayOrElse(stored, computed, has_array)


def _check_made_with(name: str, array: ClipArray, wanted: Mapping[str, Any], place: str) -> None:
    for corpus, facts in array.made_with.items():
        differing = [key for key in facts if wanted.get(key) not in (None, facts[key])]
        if differing:
            theirs, ours = (
                ", ".join(f"{key} = {values[key]:g}" for key in differing)
                for values in (facts, wanted)
            )
            raise SettingsError(
                f"{place}: the corpus `{corpus}` holds `{name}` made with {theirs}, and the field "
                f"has {ours}. Give the field the corpus's settings, or prepare the corpus again."
            )

"""Arrays that the corpora hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._features.base import MISSING, Feature
from feeder._features.examples import ClipArray, Dependency, Example, Examples


class CorpusArray(Feature):
    store_tag = "CorpusArray"
    own_dependencies = ("arrays",)

    def __init__(self, name: str, array: ClipArray, timing: tuple[int | None, int]) -> None:
        self.name = self.settings = name
        self.dtype, self.inner_shape = array.dtype, array.inner_shape
        self.sample_rate, self.hop_length = timing
        self._array = array

    def lengths(self, examples: Examples) -> Ints:
        return self._array.lengths[examples.clips]

    def compute(self, example: Example) -> NDArray[Any]:
        example.stopwatch.lap("features")
        return self._array.read(example.clip, 0, None, example.stopwatch)

    def get_slice(self, example: Example, start: int, stop: int) -> NDArray[Any]:
        values = example.cache.get(key := (self, start, stop))
        if values is None:
            example.stopwatch.lap("features")
            values = example.cache[key] = self._array.read(
                example.clip, start, stop, example.stopwatch
            )
        return values

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        if span:
            self.get_slice(example, *span)
        else:
            self.get(example)


class ArrayWithFallback(Feature):
    """The corpus's array where a clip has one; else the track that it was made like."""

    store_tag = "ArrayOrElse"

    def __init__(self, array: CorpusArray, other: Feature, has_array: NDArray[np.bool_]) -> None:
        self.inputs = (array, other)
        self._take_after(other)
        self._has_array = has_array

    def lengths(self, examples: Examples) -> Ints:
        stored, computed = (feature.lengths(examples) for feature in self.inputs)
        return np.where(stored == MISSING, computed, stored)

    def compute(self, example: Example) -> NDArray[Any]:
        return self._of(example).get(example)

    def get_slice(self, example: Example, start: int, stop: int) -> NDArray[Any]:
        return self._of(example).get_slice(example, start, stop)

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        self._of(example).preload(example, span)

    def _of(self, example: Example) -> Feature:
        return self.inputs[0 if self._has_array[example.clip] else 1]


def with_timing(name: str, array: ClipArray, given: Mapping[str, int], place: str) -> Feature:
    """At the `sample_rate` and `hop_length` that the field gives, or its corpora agree on."""
    timing = dict(given)
    for facts in array.made_with.values():
        timing = {k: int(facts[k]) for k in ("sample_rate", "hop_length") if k in facts} | timing
    _check_made_with(name, array, timing, place)
    return CorpusArray(name, array, (timing.get("sample_rate"), timing.get("hop_length", 1)))


def in_place_of(
    computed: Feature, name: str, array: ClipArray, settings: Mapping[str, Any], place: str
) -> Feature:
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
    return ArrayWithFallback(stored, computed, has_array)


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


class PlaceholderArray(Feature):
    """Stands for an array where there is no corpus to hold it."""

    store_tag = "Blank"
    own_dependencies: tuple[Dependency, ...] = ("arrays",)

    def lengths(self, examples: Examples) -> Ints:
        return np.ones(len(examples), np.int64)

    def compute(self, example: Example) -> NDArray[np.float32]:
        return np.zeros(1, np.float32)

"""The `array` kind of field, and the `array` setting of other kinds."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import asdict
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._core.settings import SettingsTable, suggest
from feeder._features.base import MISSING, Feature
from feeder._features.examples import (
    Chunk,
    CropSpans,
    Dependency,
    Example,
    Examples,
    PrecomputedArrayReader,
)
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.settings import (
    CorpusArraySettings,
    LengthMatchSettings,
    OutputSettings,
    PaddingSettings,
    SampleRate,
)
from feeder._features.spec import FieldSpec, FingerprintRule
from feeder._io.source import Prefetched


class TimingSettings(Struct, frozen=True, kw_only=True):
    """The settings that say how the frames of a corpus's array line up with the audio."""

    sample_rate: SampleRate | None = None
    """The sample rate of the audio that the array was computed from. Crops need it, if the corpus
    does not state it."""
    hop_length: Annotated[int, Meta(ge=1, le=2**24)] | None = None
    """The number of audio samples from one frame of the array to the next. Crops need it, if the
    corpus does not state it."""


class ArraySpec(FeatureSpec):
    """An `array` field holds an array that the corpus has for each clip, as `[B, ..., T]`."""

    kind = "array"
    groups = (
        PaddingSettings,
        TimingSettings,
        OutputSettings,
        CorpusArraySettings,
        LengthMatchSettings,
    )
    fingerprint = FingerprintRule(
        "Array",
        (PaddingSettings, TimingSettings),
        (OutputSettings, CorpusArraySettings, LengthMatchSettings),
    )

    def make_feature(self, graph: FeatureGraph) -> Feature:
        name, table = self[CorpusArraySettings].array or self.name, graph.sources.table
        if table is None or not graph.sources.has_corpora:
            return PlaceholderArray()
        if name not in table.arrays:
            raise SettingsError(
                f"{self.place}: the stream's corpora hold no array `{name}`. "
                f"{suggest(name, table.arrays)}"
            )
        # What the field does not say of the timing comes from the corpora, which must agree.
        array, given = table.arrays[name], asdict(self[TimingSettings])
        timing = {key: value for key, value in given.items() if value}
        for made_with in array.made_with.values():
            timing = {key: int(made_with[key]) for key in given if key in made_with} | timing
        _check_made_with(name, array, timing, self.place)
        return CorpusArray(name, array, (timing.get("sample_rate"), timing.get("hop_length", 1)))

    def _defaults(self, table: SettingsTable, others: Mapping[str, FieldSpec]) -> Mapping[str, Any]:
        return {"array": self.name}


class CorpusArray(Feature):
    """Reads an array that the corpus holds for each clip, such as a precomputed mel."""

    store_tag = "CorpusArray"
    own_dependencies = ("arrays",)

    def __init__(
        self, name: str, array: PrecomputedArrayReader, timing: tuple[int | None, int]
    ) -> None:
        self.name = self.settings = name
        self.dtype, self.inner_shape = array.dtype, array.inner_shape
        self.sample_rate, self.hop_length = timing
        self._array = array

    def lengths(self, examples: Examples) -> Ints:
        return self._array.lengths[examples.clips]

    def compute(self, example: Example) -> NDArray[Any]:
        example.stopwatch.lap("features")
        return self._array.read(example.clip, 0, None, example.stopwatch)

    @property
    def is_vectorised(self) -> bool:
        return self._array.is_inline

    def compute_joined(self, chunk: Chunk) -> NDArray[Any]:
        if not self._array.is_inline:
            return super().compute_joined(chunk)
        return np.concatenate(self._array.read_inline(chunk.examples.clips[chunk.rows]), axis=-1)

    def get_slice(self, example: Example, start: int, stop: int) -> NDArray[Any]:
        values = example.cache.get(key := (self, start, stop))
        if values is None:
            example.stopwatch.lap("features")
            values = self._array.read(example.clip, start, stop, example.stopwatch)
            example.cache[key] = values
        return values

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        if span:
            self.get_slice(example, *span)
        else:
            self.get(example)

    def prefetch(
        self, examples: Examples, crop: CropSpans | None = None
    ) -> Iterable[Prefetched | None]:
        return () if crop else map(self._array.prefetch, examples.clips.tolist())


class ArrayWithFallback(Feature):
    """Reads the corpus's array for the clips that have one, and computes it for the others."""

    store_tag = "ArrayOrElse"

    def __init__(self, array: CorpusArray, other: Feature, has_array: NDArray[np.bool_]) -> None:
        self.inputs = (array, other)
        self._copy_shape_from(other)
        self._has_array = has_array

    @property
    def required_inputs(self) -> tuple[Feature, ...]:
        return ()

    def lengths(self, examples: Examples) -> Ints:
        stored, computed = (feature.lengths(examples) for feature in self.inputs)
        return np.where(stored == MISSING, computed, stored)

    def compute(self, example: Example) -> NDArray[Any]:
        return self._choose(example).get(example)

    def get_slice(self, example: Example, start: int, stop: int) -> NDArray[Any]:
        return self._choose(example).get_slice(example, start, stop)

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        self._choose(example).preload(example, span)

    def _choose(self, example: Example) -> Feature:
        return self.inputs[0 if self._has_array[example.clip] else 1]


class PlaceholderArray(Feature):
    """Takes the place of a corpus's array when there is no corpus, as when settings are checked."""

    store_tag = "Blank"
    own_dependencies: tuple[Dependency, ...] = ("arrays",)

    def lengths(self, examples: Examples) -> Ints:
        return np.ones(len(examples), np.int64)

    def compute(self, example: Example) -> NDArray[np.float32]:
        return np.zeros(1, np.float32)


def or_corpus_array(
    graph: FeatureGraph, spec: FieldSpec, computed: Feature, settings: Mapping[str, Any]
) -> Feature:
    """The array that a field's `array` setting names, and `computed` for clips without it.

    The corpus must have made its array with the same `settings`.
    """
    name, table = spec[CorpusArraySettings].array, graph.sources.table
    if name is None or table is None or name not in table.arrays or table.arrays[name].is_attached:
        return computed
    array = table.arrays[name]
    _check_made_with(name, array, settings, spec.place)
    if array.inner_shape != computed.inner_shape:
        raise SettingsError(
            f"{spec.place}: the corpus's `{name}` has frames of shape {list(array.inner_shape)}, "
            f"but the field's frames have the shape {list(computed.inner_shape or ())}. Give the "
            "field the settings that the corpus was prepared with."
        )
    from_corpus = CorpusArray(name, array, (computed.sample_rate, computed.hop_length))
    has_array = array.lengths >= 0
    if np.all(has_array):
        from_corpus.dtype = computed.dtype
        return from_corpus
    return ArrayWithFallback(from_corpus, computed, has_array)


def _check_made_with(
    name: str, array: PrecomputedArrayReader, wanted: Mapping[str, Any], place: str
) -> None:
    for corpus, made_with in array.made_with.items():
        differing = [key for key in made_with if wanted.get(key) not in (None, made_with[key])]
        if differing:
            theirs, ours = (
                ", ".join(f"{key} = {values[key]:g}" for key in differing)
                for values in (made_with, wanted)
            )
            raise SettingsError(
                f"{place}: the corpus `{corpus}` holds `{name}` made with {theirs}, and the field "
                f"has {ours}. Give the field the corpus's settings, or prepare the corpus again."
            )

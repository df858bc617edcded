"""Takes a field, or the audio that a transform needs, from a clip that is related to the row's."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import Annotated, Any, TypeVar

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._dsp import waveform
from feeder._dsp.arrays import PackedClips
from feeder._features.base import Feature, SignalFeature, ValueField
from feeder._features.examples import (
    Chunk,
    ClipTable,
    CropSpans,
    Example,
    Examples,
    Relation,
    blaming_related,
)
from feeder._io.source import Prefetched
from feeder._sampling.rng import RngPurpose, top_bits

T = TypeVar("T")


class RelatedSettings(
    Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """One entry of `related`: the clips from which another one is drawn for each row."""

    same: str | None = None
    """Samples another clip of the stream that has the same value in this column, such as
    `"speaker"`. That clip is never the row's own clip, and never comes from the other split. A clip
    uses its candidates in turn, so its prompt changes in each epoch if the speaker has three or
    more clips."""
    corpora: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    """Samples a random clip from these corpora, which are not used as training data. `where`, the
    split and the stream's other filters do not apply to them."""

    def __post_init__(self) -> None:
        if self.same and self.corpora:
            raise ValueError(
                "`same` and `corpora` cannot be used together, because `same` samples from the "
                "stream's own clips; remove one of them"
            )


def from_related(feature: Feature, relation: Relation | None) -> Feature:
    """The same feature, computed for each row's related clip."""
    if not isinstance(feature, SignalFeature):
        return RelatedFeature(feature, relation)
    # Only its samples are redirected, so that it still writes straight into the batch.
    signal = copy(feature)
    signal.samples = RelatedFeature(feature.samples, relation)
    signal.inputs = (signal.samples,)
    return signal


class RelatedFeature(Feature):
    """Gives another feature's values for the related clip of each example.

    That feature is not among its `inputs`, since it reads nothing of the example's own clip.
    Without a `relation`, as when settings are checked, it cannot compute.
    """

    store_tag = "Related"
    own_dependencies = ("related",)
    is_random = True

    def __init__(self, feature: Feature, relation: Relation | None) -> None:
        self._feature = feature
        self._relation = relation
        self._copy_shape_from(feature)
        self.spreads_rows, self.is_labels = feature.spreads_rows, feature.is_labels
        if relation is None:
            self.dtype = None  # only a corpus can tell

    @property
    def is_ready(self) -> bool:
        """Whether the clips to draw from are known, so that its lengths mean something."""
        return self._relation is not None and self._relation.is_ready

    @property
    def relation(self) -> Relation:
        assert self._relation is not None
        return self._relation

    @property
    def has_known_length(self) -> bool:
        return self._feature.has_known_length

    @property
    def is_vectorised(self) -> bool:
        return self._feature.is_vectorised

    @property
    def required_inputs(self) -> tuple[Feature, ...]:
        return (self._feature,)

    def lengths(self, examples: Examples) -> Ints:
        if not self.is_ready:
            return np.ones(len(examples), np.int64)
        if examples.stands_for_all_epochs:
            return self.relation.longest(examples.clips, self._feature.lengths)
        return self._feature.lengths(examples.related(self.relation))

    def compute(self, example: Example) -> NDArray[Any]:
        return self._for_example(self._feature.get, example)

    def get_slice(self, example: Example, start: int, stop: int) -> NDArray[Any]:
        return self._for_example(lambda each: self._feature.get_slice(each, start, stop), example)

    def exact_length(self, example: Example) -> int:
        return self._for_example(self._feature.exact_length, example)

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        self._for_example(lambda each: self._feature.preload(each, span), example)

    def compute_joined(self, chunk: Chunk) -> NDArray[Any]:
        with blaming_related(self.relation):
            return self._feature.get_joined(chunk.related(self.relation))

    def compute_clips(self, chunk: Chunk) -> list[PackedClips]:
        with blaming_related(self.relation):
            return self._feature.get_clips(chunk.related(self.relation))

    def scratch_bytes(self, examples: Examples, crop: CropSpans | None = None) -> Ints:
        return self._feature.scratch_bytes(examples.related(self.relation))

    def prefetch(
        self, examples: Examples, crop: CropSpans | None = None
    ) -> Iterable[Prefetched | None]:
        return self._feature.prefetch(examples.related(self.relation))

    def check_integer_dtype(
        self, dtype: np.dtype[Any], table: ClipTable | None, place: str
    ) -> None:
        self._feature.check_integer_dtype(dtype, table, place)

    def _for_example(self, function: Callable[[Example], T], example: Example) -> T:
        with blaming_related(self.relation):
            return function(Example(example.chunk.related(self.relation), example.row))


class RelatedValueField(ValueField):
    """Gives another field's number or string for the related clip of each example."""

    def __init__(self, field: ValueField, relation: Relation | None) -> None:
        self.dtype, self.inner_shape = field.dtype, field.inner_shape
        self._field = field
        self._relation = relation

    def values(self, examples: Examples) -> NDArray[Any] | list[str]:
        assert self._relation is not None
        return self._field.values(examples.related(self._relation))


class RelatedAudio:
    """Reads the audio of related clips for a transform: noise, or a room response.

    With `like`, only a random span is read that is as long as that feature, since a recording of
    noise may last for minutes.
    """

    def __init__(self, audio: Feature, relation: Relation, like: Feature | None) -> None:
        self._audio = audio
        self._relation = relation
        self._like = like

    def read(self, chunk: Chunk) -> PackedClips:
        """Return float32 samples, with a span for each row of the chunk, in order."""
        with blaming_related(self._relation):
            parts = self._audio.get_clips(chunk.related(self._relation), self._crop(chunk.examples))
        parts = [waveform.float_copy(clips, chunk.scratch) for clips in parts]
        spans, start = np.empty((len(chunk), 3), np.int64), 0
        for clips in parts:
            spans[clips.rows - chunk.rows.start] = clips.spans + np.array([start, start, 0])
            start += len(clips.samples)
        samples = [clips.samples for clips in parts]
        return PackedClips(samples[0] if len(parts) == 1 else np.concatenate(samples), spans)

    def scratch_bytes(self, examples: Examples) -> Ints:
        return 2 * self._audio.scratch_bytes(examples.related(self._relation), self._crop(examples))

    def prefetch(self, examples: Examples) -> Iterable[Prefetched | None]:
        return self._audio.prefetch(examples.related(self._relation), self._crop(examples))

    def _crop(self, examples: Examples) -> CropSpans | None:
        group, like = examples.group, self._like
        if like is None:
            return None

        def plan() -> CropSpans:
            related = group.related(self._relation)
            full_sizes = self._audio.lengths(related)
            sizes = np.minimum(full_sizes, like.lengths(group))
            numbers = group.seeds(RngPurpose.RELATED_START.format(name=self._relation.name))
            starts = top_bits(numbers, 63) % (full_sizes - sizes + 1)
            return CropSpans(related, starts, starts + sizes, full_sizes, reflects=False)

        return group.cached(self, plan)

"""The `labels` kind of field, and what it shares with the `mask` kind."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._core.settings import suggest
from feeder._features.base import Feature
from feeder._features.examples import Chunk, ClipTable, Example, Examples
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.kinds.ids import JoinedFeature, check_integers, known_dtype, resolve_ids
from feeder._features.kinds.sequence import SequenceFeature
from feeder._features.settings import OutputSettings, PaddingSettings, SourceFieldSettings
from feeder._features.spec import FieldSpec, FingerprintRule
from feeder._wire.messages import IGNORE_INDEX, DtypeName


class AlignedSettings(Struct, frozen=True, kw_only=True):
    """The settings of labels and masks: their type, and the ids that they treat as padding."""

    dtype: DtypeName = "int64"
    """The type of the values. For a mask, `"bool"` is also common."""
    ignore: tuple[Annotated[int, Meta(ge=-(2**31), lt=2**31)] | str, ...] = ()
    """Ids or symbols that are treated as padding wherever they occur."""


class LabelSettings(Struct, frozen=True, kw_only=True):
    """The value of the positions that do not count in the loss."""

    pad_value: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = IGNORE_INDEX
    """The label of the positions that do not count in the loss."""


class AlignedSpec(FeatureSpec):
    """The base of the kinds that have the width, padding side and crop of the field in `of`."""

    defaults: ClassVar = {"of": "input_ids"}

    def __init__(
        self, name: str, values: object, place: str, folder: Path, others: Mapping[str, FieldSpec]
    ) -> None:
        super().__init__(name, values, place, folder, others)
        allowed = [
            other.name
            for other in others.values()
            if isinstance(other, FeatureSpec)
            and other.has_own_length
            and other[OutputSettings].padded
            and other.kind not in ("labels", "mask", "windows")
        ]
        if (of := self[SourceFieldSettings].of) not in allowed:
            raise SettingsError(
                f"{self.place}: `of` names `{of}`, which is not a field that this setting accepts. "
                f"{suggest(of, allowed)}"
            )
        self.source = others[of]
        self.related: str | None = self.related or self.source.related
        # No setting of its own can change these, so the fields always line up.
        self._settings[PaddingSettings] = replace(self.source[PaddingSettings], pad_value=0)
        self._settings[OutputSettings] = replace(
            self.source[OutputSettings],
            dtype=self[AlignedSettings].dtype,
            hidden=False,
            min_length=None,
            max_length=None,
            masks=None,
        )

    @property
    def special_symbols(self) -> list[str]:
        return [id for id in self[AlignedSettings].ignore if isinstance(id, str)]

    def _ignored_ids(self, graph: FeatureGraph) -> tuple[int, ...]:
        return resolve_ids(graph, self, self[AlignedSettings].ignore)


class LabelsSpec(AlignedSpec):
    """A `labels` field copies another field's ids, and marks those that the loss must ignore."""

    kind = "labels"
    groups = (SourceFieldSettings, AlignedSettings, LabelSettings)
    fingerprint = FingerprintRule("Labels", groups)

    def __init__(
        self, name: str, values: object, place: str, folder: Path, others: Mapping[str, FieldSpec]
    ) -> None:
        super().__init__(name, values, place, folder, others)
        pad = self[LabelSettings].pad_value
        self._settings[PaddingSettings] = replace(self[PaddingSettings], pad_value=pad)

    @property
    def input_fields(self) -> tuple[str]:
        return (self.source.name,)

    def make_feature(self, graph: FeatureGraph) -> Feature:
        ids = graph.feature(self.source.name)
        check_integers(known_dtype(ids), self.source.name, self.place)
        return LabelsFeature(self, ids, self._ignored_ids(graph), self[LabelSettings].pad_value)


class AlignedFeature(JoinedFeature):
    """The base of the features that have one position for each position of their input."""

    def __init__(self, spec: AlignedSpec, source: Feature, ignored: tuple[int, ...]) -> None:
        self.inputs = (source,)
        self.sample_rate, self.hop_length = source.sample_rate, source.hop_length
        self._source_name, self._place = spec.source.name, spec.place
        self._ignored = ignored

    def lengths(self, examples: Examples) -> Ints:
        return self.inputs[0].lengths(examples)

    def exact_length(self, example: Example) -> int:
        return self.inputs[0].exact_length(example)

    def _joined_ids(self, chunk: Chunk) -> NDArray[Any]:
        ids = self.inputs[0].get_joined(chunk)
        check_integers(ids.dtype, self._source_name, self._place)
        return ids


class LabelsFeature(AlignedFeature):
    """Replaces the ids that do not count in the loss. The model shifts the labels itself."""

    store_tag = "Labels"
    is_labels = True

    def __init__(self, spec: AlignedSpec, ids: Feature, ignored: tuple[int, ...], pad: int) -> None:
        super().__init__(spec, ids, ignored)
        self.inner_shape = ids.inner_shape
        counts = [part.counts for part in ids.parts] if isinstance(ids, SequenceFeature) else []
        self.settings = (ignored, pad, counts)
        self._pad = pad

    def compute_joined(self, chunk: Chunk) -> Ints:
        source, labels = self.inputs[0], self._joined_ids(chunk).astype(np.int64, copy=False)
        if isinstance(source, SequenceFeature):
            labels = np.where(source.counts_in_labels(chunk), labels, self._pad)
        for id in self._ignored:
            labels = np.where(labels == id, self._pad, labels)
        return labels

    def check_integer_dtype(
        self, dtype: np.dtype[Any], table: ClipTable | None, place: str
    ) -> None:
        self.inputs[0].check_integer_dtype(dtype, table, place)

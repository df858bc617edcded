"""Connects the features of a stream's fields to each other, to its clips and to the store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from feeder._core.errors import SettingsError
from feeder._core.settings import digest, suggest
from feeder._core.user_code import UserCode
from feeder._features.audio import ClipAudio, ResampledAudio, TransformedAudio
from feeder._features.base import Feature, LengthMatchedFeature
from feeder._features.examples import ClipTable, Relation
from feeder._features.related import RelatedAudio, RelatedSettings, from_related
from feeder._features.settings import AudioSettings, LengthMatchSettings, SourceFieldSettings
from feeder._features.spec import FieldSpec
from feeder._features.stored import StoredFeature
from feeder._features.transforms import AudioTransform
from feeder._store.store import FeatureStore

T = TypeVar("T")


class FeatureSpec(FieldSpec, ABC):
    """The base of the field kinds that give an array for each clip."""

    # False if it only fills the width of another field. No field can then be computed from it.
    has_own_length: ClassVar[bool] = True
    # Whether its values are audio samples. Other fields then share them, also from the store.
    is_samples: ClassVar[bool] = False
    # Whether its values are STFT frames, whose edges depend on how the audio was cropped.
    is_framed: ClassVar[bool] = False

    @abstractmethod
    def make_feature(self, graph: "FeatureGraph") -> Feature: ...

    @property
    def needs_exact_resampling(self) -> bool:
        """Whether its values would show the rounding by which our resampler differs from soxr."""
        return False


@dataclass(frozen=True)
class DataSources:
    """The clips and the feature store that a stream's features read.

    Without a table, features can be set up to validate their settings, but cannot compute.
    """

    table: ClipTable | None = None
    store: FeatureStore | None = None
    preparing: bool = False
    # A stream's corpora must hold the arrays that its fields name. The items of `infer` need not.
    has_corpora: bool = False
    relations: Mapping[str, Relation] = field(default_factory=dict)


class UserCodeCache:
    """Loads a stream's user functions and models once, however often its features are set up."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loaded: dict[str, Any] = {}

    def get(self, load: Callable[[], T], *key: object) -> T:
        if (name := digest(*key)) not in self._loaded:
            self._loaded[name] = load()
        return self._loaded[name]  # type: ignore[no-any-return]

    @property
    def code(self) -> list[UserCode]:
        """In the order of loading, on which fingerprints depend."""
        found = (getattr(each, "code", each) for each in self._loaded.values())
        return [code for code in found if isinstance(code, UserCode)]


class FeatureGraph:
    """Creates each field's feature and its inputs, once, so that fields share what they can."""

    def __init__(
        self,
        specs: Mapping[str, FieldSpec],
        transforms: tuple[Any, ...],
        resample_crops: bool,
        related: Mapping[str, RelatedSettings],
        user_code: UserCodeCache,
        sources: DataSources,
        relation: str | None = None,
    ) -> None:
        """With `relation`, it is the graph of the fields that come `from` that related clip."""
        self.related_graphs: dict[str, FeatureGraph] = {}
        # For each entry of `related` that a transform uses, the audio that it reads.
        self.related_audio: dict[str, Feature] = {}
        self._related = related
        self._relation = relation
        self.specs = {name: spec for name, spec in specs.items() if isinstance(spec, FeatureSpec)}
        self.user_code = user_code
        self.sources = sources
        self.stored: list[StoredFeature] = []
        # For each field of durations, its clips' CTC losses.
        self.losses: dict[str, StoredFeature] = {}
        self._transforms = transforms
        self._resample_crops = resample_crops
        self._highest_rate = max((spec.sample_rate or 0 for spec in specs.values()), default=0)
        self._is_exact = any(spec.needs_exact_resampling for spec in self.specs.values())
        self._shared: dict[Hashable, Any] = {}
        self._in_progress: list[str] = []

    def feature(self, name: str) -> Feature:
        """The feature of the field with this name."""
        spec, path = self.specs[name], self._in_progress
        if name in path:
            circle = " -> ".join([*path[path.index(name) :], name])
            raise SettingsError(
                f"{spec.place} is made from itself ({circle}). Change the inputs of one of these "
                "fields."
            )
        path.append(name)
        feature = self.shared(name, lambda: self._make_feature(spec))
        path.pop()
        return feature

    def related_graph(self, name: str, place: str) -> "FeatureGraph":
        """The graph that computes fields for the related clips of this name."""
        settings = self._related_settings(name, place)
        if self._relation:
            raise SettingsError(
                f"{place} comes from the related clip `{name}`, but it is an input of a field that "
                f"comes from `{self._relation}`. Give both fields the same `from`."
            )
        if name not in self.related_graphs:
            sources, transforms = self.sources, self._transforms
            if settings.corpora:  # Nothing of another corpus is stored, or changed by default.
                relation, transforms = sources.relations.get(name), ()
                sources = replace(sources, table=relation.table if relation else None, store=None)
            graph = FeatureGraph(
                self.specs, transforms, False, self._related, self.user_code, sources, name
            )
            graph.stored, graph.related_audio = self.stored, self.related_audio
            self.related_graphs[name] = graph
        return self.related_graphs[name]

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returned the first time that this key was asked for."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[no-any-return]

    def input(
        self, spec: FieldSpec, setting: str, name: str | None, kinds: tuple[str, ...] = ()
    ) -> Feature:
        """The feature of the field that a `setting` of `spec` names. It must be one of `kinds`."""
        allowed = [
            other.name
            for other in self.specs.values()
            if (other.kind in kinds if kinds else other.has_own_length)
        ]
        if name not in allowed:
            what = f"a field of kind {' or '.join(kinds)}" if kinds else "a padded field"
            raise SettingsError(
                f"{spec.place}: `{setting}` must name {what}, but `{name}` is not such a field. "
                f"{suggest(name, [other for other in allowed if other != spec.name])}"
            )
        return self.feature(name)

    def symbol_id(self, spec: FieldSpec, symbol: str) -> int:
        table = self.sources.table
        if table is not None and symbol not in table.symbol_ids:
            raise SettingsError(
                f"{spec.place} uses the symbol {symbol!r}, which is not in the stream's symbol "
                "table. Add it to `symbols`, or change the field."
            )
        return 0 if table is None else table.symbol_ids[symbol]

    def audio(self, spec: FieldSpec) -> Feature:
        """The samples that a field is computed from, at its rate and after its transforms.

        They come from the store if any field with the same samples stores them.
        """
        key = _audio_key(spec)
        storing = (each for each in self.specs.values() if each.is_samples and each.is_stored)
        owner = next((each for each in storing if _audio_key(each) == key), None)

        def make() -> Feature:
            feature = self._make_audio(spec)
            return self.with_store(owner, feature) if owner else feature

        return self.shared(("audio", key), make)

    def with_store(
        self, spec: FieldSpec, feature: Feature, is_model: bool = False, suffix: str = ""
    ) -> Feature:
        """The feature, read from the store if the field asks for that."""
        if not spec.is_stored:
            return feature
        if any(source.is_random for source in feature.walk()):
            raise SettingsError(
                f"{spec.place} cannot be stored, because it is made from something random: an "
                "augmentation, a related clip or a function. For a function, set `store = true` "
                "or `random = false` on the function's field. For an augmentation, give this "
                "field its own `transforms`. Otherwise, remove `store`."
            )
        if isinstance(feature, ClipAudio) and feature.resamples_slices:
            raise SettingsError(
                f"{spec.place}: the feature store keeps whole clips, whose samples differ slightly "
                "from those of a crop that is resampled alone. Set `resample_crops = false`."
            )
        table, store, preparing = self.sources.table, self.sources.store, self.sources.preparing
        if table is None or store is None:
            return feature
        stored = StoredFeature(spec.name + suffix, feature, table, store, is_model, preparing)
        self.stored.append(stored)
        return stored

    def _related_settings(self, name: str, place: str) -> RelatedSettings:
        if name not in self._related:
            hint = f'Add one to the stream, such as related.{name} = {{ same = "speaker" }}.'
            if self._related:
                hint = suggest(name, self._related)
            raise SettingsError(
                f"{place}: `from` names `{name}`, which is not in `related`. {hint}"
            )
        return self._related[name]

    def _make_feature(self, spec: FeatureSpec) -> Feature:
        if spec.related and spec.related != self._relation:
            feature = self.related_graph(spec.related, spec.place).feature(spec.name)
            return from_related(feature, self.sources.relations.get(spec.related))
        feature, name = spec.make_feature(self), spec[LengthMatchSettings].length_of
        return (
            LengthMatchedFeature(feature, self.input(spec, "length_of", name)) if name else feature
        )

    def _make_audio(self, spec: FieldSpec) -> Feature:
        name, rate = spec[SourceFieldSettings].of, spec.sample_rate
        assert rate is not None
        if not name:
            return self._clip_audio(spec, rate)
        source = self.input(spec, "of", name, kinds=("waveform", "array", "function"))
        if source.inner_shape:
            raise SettingsError(
                f"{spec.place}: `of` must name samples, but `{name}` has frames of shape "
                f"{list(source.inner_shape)}. To serve a precomputed array in this field, use "
                "`array` instead of `of`."
            )
        return ResampledAudio(source.as_samples(), rate, spec[AudioSettings].resampler)

    def _clip_audio(self, spec: FieldSpec, rate: int) -> Feature:
        settings = spec[AudioSettings]
        resampler, column = settings.resampler, settings.audio_column
        tables = self._transforms if settings.transforms is None else settings.transforms
        if not tables:
            return ClipAudio(rate, resampler, column, self._resample_crops, self._is_exact)
        # Transforms run once, at the highest rate, so that fields of all rates get the same sound.
        transforms = [self._transform(spec, number, table) for number, table in enumerate(tables)]
        audio = ClipAudio(self._highest_rate, resampler, column)
        transformed = self.shared(
            ("transformed", digest(column, tables)),
            lambda: TransformedAudio(audio, transforms, self._audio_for(transforms, audio, spec)),
        )
        if rate == self._highest_rate:
            return transformed
        return ResampledAudio(transformed, rate, resampler)

    def _audio_for(
        self, transforms: list[AudioTransform], own: ClipAudio, spec: FieldSpec
    ) -> dict[int, RelatedAudio]:
        """The related audio of each transform that needs some, by its position."""
        found = {}
        for position, transform in enumerate(transforms):
            if settings := transform.related:
                place = _transform_place(spec, position)
                self._related_settings(settings.related, place)
                if self._relation and self._related[self._relation].corpora:
                    raise SettingsError(
                        f"{place}: `{self._relation}` is a clip of other corpora, which has no "
                        "related clips of its own. Remove that transform."
                    )
                audio = ClipAudio(
                    own.sample_rate, "soxr", None, resamples_slices=True, is_exact=False
                )
                self.related_audio[settings.related] = audio
                if relation := self.sources.relations.get(settings.related):
                    found[position] = RelatedAudio(
                        audio, relation, own if settings.reads_span else None
                    )
        return found

    def _transform(self, spec: FieldSpec, number: int, table: object) -> AudioTransform:
        place, folder = _transform_place(spec, number), self.user_code.folder
        return self.user_code.get(lambda: AudioTransform(table, folder, place), "transform", table)


def _transform_place(spec: FieldSpec, position: int) -> str:
    owner = spec.place if spec[AudioSettings].transforms else spec.stream_place
    return f"{owner}, transform {position + 1}"


def _audio_key(spec: FieldSpec) -> str:
    return digest(spec.sample_rate, spec[SourceFieldSettings], spec[AudioSettings])

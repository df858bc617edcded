"""Fields' settings -> tracks, joined to each other and to a table of clips."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import asdict

from feeder._core.errors import SettingsError
from feeder._core.settings import digest, suggest
from feeder._core.user_code import UserCode
from feeder._dsp.filters import faintest_noise
from feeder._dsp.pitch import PitchSettings
from feeder._dsp.settings import MelSettings, SpectrumSettings
from feeder._features import audio
from feeder._features.audio import ClipAudio, ResampledAudio, TransformedAudio
from feeder._features.base import Feature, LengthMatched
from feeder._features.examples import ClipTable
from feeder._features.kinds import array, durations, function, spectrogram, tokens
from feeder._features.kinds.array import PlaceholderArray
from feeder._features.kinds.energy import EnergyFeature
from feeder._features.kinds.noise import NoiseFeature
from feeder._features.kinds.pitch import PitchFeature
from feeder._features.kinds.waveform import WaveformFeature
from feeder._features.kinds.windows import WindowSettings, WindowsFeature
from feeder._features.settings import (
    AudioSettings,
    AveragingSettings,
    CorpusArraySettings,
    LengthMatchSettings,
    SourceFieldSettings,
)
from feeder._features.spec import FieldSpec, TimingSettings, UnvoicedSettings, WaveformSettings
from feeder._features.stored import StoredFeature
from feeder._features.transforms import AudioTransform
from feeder._store.store import FeatureStore

T = TypeVar("T")


class UserCodeCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._made: dict[str, Any] = {}

    def get(self, make: Callable[[], T], *key: object) -> T:
        if (name := digest(*key)) not in self._made:
            self._made[name] = make()
        return self._made[name]  # type: ignore[no-any-return]

    @property
    def code(self) -> list[UserCode]:
        found = (getattr(tool, "code", tool) for tool in self._made.values())
        return [code for code in found if isinstance(code, UserCode)]


@dataclass(frozen=True)
class DataSources:
    """Where values come from. Without a table, the settings are only checked."""

    table: ClipTable | None = None
    store: FeatureStore | None = None
    preparing: bool = False
    # A stream's corpora must hold the arrays that its fields name; a client's items need not.
    has_corpora: bool = False


class FeatureGraph:
    def __init__(
        self,
        specs: Mapping[str, FieldSpec],
        transforms: tuple[Any, ...],
        resample_crops: bool,
        tools: UserCodeCache,
        sources: DataSources,
    ) -> None:
        self.stored: list[StoredFeature] = []
        # For each field of durations, its clips' CTC losses.
        self.losses: dict[str, StoredFeature] = {}
        self._specs = specs
        self._recordings = Recordings(specs, transforms, resample_crops, tools)
        self._tools = tools
        self._sources = sources
        self._made: dict[Hashable, Any] = {}
        self._open: list[str] = []

    def feature(self, name: str) -> Feature:
        spec = self._specs[name]
        if name in self._open:
            circle = " -> ".join([*self._open[self._open.index(name) :], name])
            raise SettingsError(f"{spec.place} is made from itself ({circle}). Break the circle.")
        self._open.append(name)
        feature = self._once(name, lambda: self._fitted(spec, getattr(self, f"_{spec.kind}")(spec)))
        self._open.pop()
        return feature

    def symbol_id(self, spec: FieldSpec, symbol: str) -> int:
        table = self._sources.table
        if table is not None and symbol not in table.symbol_ids:
            raise SettingsError(
                f"{spec.place} uses the symbol {symbol!r}, which the stream's table lacks. Add it "
                "to `symbols`, or change the field."
            )
        return 0 if table is None else table.symbol_ids[symbol]

    # One method for each kind of padded field.

    def _tokens(self, spec: FieldSpec) -> Feature:
        settings = spec[tokens.TokenSettings]
        start, end = (
            [] if mark is None else [self.symbol_id(spec, mark)]
            for mark in (settings.start, settings.end)
        )
        ids = self._or_array(spec, tokens.TextTokenIds(), {})
        return tokens.TokensFeature(ids, start, end, settings.blanks)

    def _waveform(self, spec: FieldSpec) -> Feature:
        rate = spec[WaveformSettings].sample_rate
        timing = {"sample_rate": rate, "hop_length": 1}
        return WaveformFeature(self._or_array(spec, self._samples(spec), timing))

    def _spectrogram(self, spec: FieldSpec) -> Feature:
        settings = spec[SpectrumSettings]
        computed = self._keep(spec, spectrogram.SpectrogramFeature(self._samples(spec), settings))
        return self._or_array(spec, computed, asdict(settings))

    _mel = _spectrogram

    def _array(self, spec: FieldSpec) -> Feature:
        name, table = spec[CorpusArraySettings].array or spec.name, self._sources.table
        if table is None or not self._sources.has_corpora:
            return PlaceholderArray()
        if name not in table.arrays:
            raise SettingsError(
                f"{spec.place}: its corpora hold no array `{name}`. {suggest(name, table.arrays)}"
            )
        given = {key: value for key, value in asdict(spec[TimingSettings]).items() if value}
        return array.with_timing(name, table.arrays[name], given, spec.place)

    def _function(self, spec: FieldSpec) -> Feature:
        settings = spec[function.FunctionSettings]
        key = (settings.function, settings.arguments)
        code = self._tools.get(lambda: UserCode(*key, self._tools.folder, "function"), *key)
        inputs = {name: self._input(spec, "inputs", name) for name in settings.inputs}
        per_draw = settings.random and not spec.is_stored
        name = digest(*key, settings.inputs)
        call = self._once(
            (name, per_draw), lambda: function.FunctionCall(name, code, inputs, per_draw)
        )
        return self._keep(spec, function.FunctionFeature(call, settings), is_model=True)

    def _windows(self, spec: FieldSpec) -> Feature:
        return WindowsFeature(
            spec.name, self._input(spec, "of", spec[SourceFieldSettings].of), spec[WindowSettings]
        )

    def _noise(self, spec: FieldSpec) -> Feature:
        return NoiseFeature()

    def _energy(self, spec: FieldSpec) -> Feature:
        return self._averaged(spec, EnergyFeature(*self._framing(spec)), skip_zeros=False)

    def _pitch(self, spec: FieldSpec) -> Feature:
        fill = spec[UnvoicedSettings].fill_unvoiced
        frames = PitchFeature(*self._framing(spec), spec[PitchSettings], fill)
        return self._averaged(spec, frames, skip_zeros=True)

    def _durations(self, spec: FieldSpec) -> Feature:
        settings = spec[durations.DurationSettings]
        aligner = self._tools.get(
            lambda: durations.Aligner(settings, self._tools.folder),
            *("aligner", settings.aligner, settings.arguments),
        )
        ids = self._input(spec, "tokens", settings.tokens, kinds=("tokens",))
        frames = EnergyFeature(*self._framing(spec))
        alignment = durations.DurationsFeature(ids, frames, aligner, settings)
        stored = self._keep(spec, alignment, is_model=True)
        loss = self._keep(spec, durations.AlignmentLoss(alignment), is_model=True, part=" loss")
        if isinstance(loss, StoredFeature):
            self.losses[spec.name] = loss
        return stored

    # What the kinds share.

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]  # type: ignore[no-any-return]

    def _input(
        self, spec: FieldSpec, setting: str, name: str | None, kinds: tuple[str, ...] = ()
    ) -> Feature:
        fitting = [
            other.name
            for other in self._specs.values()
            if (other.kind in kinds if kinds else other.has_values)
        ]
        if name not in fitting:
            what = f"a field of kind {' or '.join(kinds)}" if kinds else "a padded field"
            raise SettingsError(
                f"{spec.place}: `{setting}` must name {what}, and `{name}` is none. "
                f"{suggest(name, fitting)}"
            )
        return self.feature(name)

    def _fitted(self, spec: FieldSpec, feature: Feature) -> Feature:
        name = spec[LengthMatchSettings].length_of
        return LengthMatched(feature, self._input(spec, "length_of", name)) if name else feature

    def _framing(self, spec: FieldSpec) -> tuple[Feature, SpectrumSettings]:
        """The samples and the frames of the spectrogram that `of` names."""
        name = spec[SourceFieldSettings].of
        self._input(spec, "of", name, kinds=("mel", "spectrogram"))
        other = self._specs[name or ""]
        values = asdict(other[SpectrumSettings])
        spectrum = SpectrumSettings(**{k: values[k] for k in SpectrumSettings.__struct_fields__})
        return self._samples(other), spectrum

    def _averaged(self, spec: FieldSpec, frames: Feature, skip_zeros: bool) -> Feature:
        """The frames are what is kept, so that new durations need no new pitch."""
        frames, settings = self._keep(spec, frames), spec[AveragingSettings]
        if not settings.per and not settings.normalise:
            return frames
        per = self._input(spec, "per", settings.per) if settings.per else None
        return durations.AveragedFeature(frames, per, settings.normalise, skip_zeros)

    def _samples(self, spec: FieldSpec) -> Feature:
        """Fields that want the same samples share them, and get them from the store if one asks."""
        key = self._samples_key(spec)
        waveforms = (s for s in self._specs.values() if s.kind == "waveform" and s.is_stored)
        keeper = next((s for s in waveforms if self._samples_key(s) == key), None)

        def make() -> Feature:
            feature = self._make_samples(spec)
            return self._keep(keeper, feature) if keeper else feature

        return self._once(("samples", key), make)

    def _samples_key(self, spec: FieldSpec) -> str:
        return digest(spec.sample_rate, spec[SourceFieldSettings], spec[AudioSettings])

    def _make_samples(self, spec: FieldSpec) -> Feature:
        name, rate = spec[SourceFieldSettings].of, spec.sample_rate
        assert rate is not None
        if not name:
            return self._recordings.heard_by(spec, rate)
        source = self._input(spec, "of", name, kinds=("waveform", "array", "function"))
        if source.inner_shape:
            raise SettingsError(
                f"{spec.place}: `of` must name samples, and `{name}` has frames of shape "
                f"{list(source.inner_shape)}. To serve it in this field's place, use `array`."
            )
        source = source.samples if isinstance(source, WaveformFeature) else source
        return audio.ResampledAudio(source, rate, spec[AudioSettings].resampler)

    def _or_array(self, spec: FieldSpec, computed: Feature, settings: Mapping[str, Any]) -> Feature:
        name, table = spec[CorpusArraySettings].array, self._sources.table
        if name is None or table is None or name not in table.arrays:
            return computed
        return array.in_place_of(computed, name, table.arrays[name], settings, spec.place)

    def _keep(
        self, spec: FieldSpec, feature: Feature, is_model: bool = False, part: str = ""
    ) -> Feature:
        if not spec.is_stored:
            return feature
        if any(source.is_random for source in feature.walk()):
            raise SettingsError(
                f"{spec.place} cannot be stored, since it is made from something random: an "
                "augmentation or a function. Store that function too or give it `random = false`, "
                "give the field `transforms` of its own, or remove `store`."
            )
        if isinstance(feature, audio.ClipAudio) and feature.resamples_parts:
            raise SettingsError(
                f"{spec.place}: the store keeps whole clips, whose samples differ in their last "
                "digit from a crop that is resampled alone. Set `resample_crops = false`."
            )
        table, store = self._sources.table, self._sources.store
        if table is None or store is None:
            return feature
        stored = StoredFeature(
            spec.name + part, feature, table, store, is_model, self._sources.preparing
        )
        self.stored.append(stored)
        return stored


# MERGED: A stream's own code and models, which are loaded once however often it is wired.


# MERGED: The recording as each field hears it: at the field's rate, and through its transforms.


_SEE_SAMPLES = ("waveform", "pitch", "durations")
_QUICK_ROUNDING = 2e-6  # how far the quick resampler's samples may be from soxr's


class Recordings:
    def __init__(
        self,
        specs: Mapping[str, FieldSpec],
        transforms: tuple[Any, ...],
        resample_crops: bool,
        tools: UserCodeCache,
    ) -> None:
        # Transforms run once, at the highest rate, so that fields of all rates hear the same.
        self._highest = max((spec.sample_rate or 0 for spec in specs.values()), default=0)
        self._is_exact = any(map(_shows_rounding, specs.values()))
        self._transforms = transforms
        self._resample_crops = resample_crops
        self._tools = tools
        self._transformed: dict[str, TransformedAudio] = {}

    def heard_by(self, spec: FieldSpec, rate: int) -> Feature:
        audio = spec[AudioSettings]
        steps = self._transforms if audio.transforms is None else audio.transforms
        if not steps:
            return ClipAudio(
                rate, audio.resampler, audio.audio_column, self._resample_crops, self._is_exact
            )
        recording = ClipAudio(self._highest, audio.resampler, audio.audio_column)
        transforms = [self._transform(spec, place, step) for place, step in enumerate(steps)]
        key = digest(audio.audio_column, steps)
        feature = self._transformed.setdefault(key, TransformedAudio(recording, transforms))
        return feature if rate == self._highest else ResampledAudio(feature, rate, audio.resampler)

    def _transform(self, spec: FieldSpec, number: int, values: object) -> AudioTransform:
        owner = spec.place if spec[AudioSettings].transforms else spec.stream_place
        place = f"{owner}, transform {number + 1}"
        return self._tools.get(
            lambda: AudioTransform(values, self._tools.folder, place), "transform", values
        )


def _shows_rounding(spec: FieldSpec) -> bool:
    """Whether the field could tell the quick resampler from soxr.

    Upsampled audio has bands with nothing but rounding in them, which a low floor lays bare.
    """
    if spec.kind == "mel":
        return faintest_noise(spec[MelSettings]) < _QUICK_ROUNDING
    return spec.kind in _SEE_SAMPLES

"""Fields' settings -> tracks, joined to each other and to a table of clips."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec.structs import asdict

from feeder._batch.items import Clips
from feeder._batch.recordings import Recordings
from feeder._batch.specs import (
    AudioSettings,
    FieldSpec,
    Filling,
    Fitting,
    FromArray,
    FromField,
    Timing,
    WaveformSettings,
)
from feeder._batch.tools import Tools
from feeder._batch.tracks import arrays, durations, functions, samples, signals, tokens
from feeder._batch.tracks.base import Blank, Noise, Track
from feeder._batch.tracks.kept import Kept
from feeder._batch.tracks.windows import Windows, WindowSettings
from feeder._batch.user_code import UserCode
from feeder._dsp import SpectrumSettings
from feeder._dsp.pitch import PitchSettings
from feeder._errors import SettingsError
from feeder._settings import digest, suggest
from feeder._store.store import Store

T = TypeVar("T")


@dataclass(frozen=True)
class Supply:
    """Where values come from. Without a table, the settings are only checked."""

    table: Clips | None = None
    store: Store | None = None
    preparing: bool = False
    # A stream's corpora must hold the arrays that its fields name; a client's items need not.
    has_corpora: bool = False


class Wiring:
    def __init__(
        self,
        specs: Mapping[str, FieldSpec],
        transforms: tuple[Any, ...],
        resample_crops: bool,
        tools: Tools,
        supply: Supply,
    ) -> None:
        self.kept: list[Kept] = []
        # For each field of durations, its clips' CTC losses.
        self.losses: dict[str, Kept] = {}
        self._specs = specs
        self._recordings = Recordings(specs, transforms, resample_crops, tools)
        self._tools = tools
        self._supply = supply
        self._made: dict[Hashable, Any] = {}
        self._open: list[str] = []

    def track(self, name: str) -> Track:
        spec = self._specs[name]
        if name in self._open:
            circle = " -> ".join([*self._open[self._open.index(name) :], name])
            raise SettingsError(f"{spec.place} is made from itself ({circle}). Break the circle.")
        self._open.append(name)
        track = self._once(name, lambda: self._fitted(spec, getattr(self, f"_{spec.kind}")(spec)))
        self._open.pop()
        return track

    def symbol_id(self, spec: FieldSpec, symbol: str) -> int:
        table = self._supply.table
        if table is not None and symbol not in table.symbol_ids:
            raise SettingsError(
                f"{spec.place} uses the symbol {symbol!r}, which the stream's table lacks. Add it "
                "to `symbols`, or change the field."
            )
        return 0 if table is None else table.symbol_ids[symbol]

    # One method for each kind of padded field.

    def _tokens(self, spec: FieldSpec) -> Track:
        settings = spec[tokens.TokenSettings]
        start, end = (
            [] if mark is None else [self.symbol_id(spec, mark)]
            for mark in (settings.start, settings.end)
        )
        ids = self._or_array(spec, tokens.TextIds(), {})
        return tokens.Tokens(ids, start, end, settings.blanks)

    def _waveform(self, spec: FieldSpec) -> Track:
        rate = spec[WaveformSettings].sample_rate
        timing = {"sample_rate": rate, "hop_length": 1}
        return signals.Waveform(self._or_array(spec, self._samples(spec), timing))

    def _spectrogram(self, spec: FieldSpec) -> Track:
        settings = spec[SpectrumSettings]
        computed = self._keep(spec, signals.Spectral(self._samples(spec), settings))
        return self._or_array(spec, computed, asdict(settings))

    _mel = _spectrogram

    def _array(self, spec: FieldSpec) -> Track:
        name, table = spec[FromArray].array or spec.name, self._supply.table
        if table is None or not self._supply.has_corpora:
            return Blank()
        if name not in table.arrays:
            raise SettingsError(
                f"{spec.place}: its corpora hold no array `{name}`. {suggest(name, table.arrays)}"
            )
        given = {key: value for key, value in asdict(spec[Timing]).items() if value}
        return arrays.with_timing(name, table.arrays[name], given, spec.place)

    def _function(self, spec: FieldSpec) -> Track:
        settings = spec[functions.FunctionSettings]
        key = (settings.function, settings.arguments)
        code = self._tools.get(lambda: UserCode(*key, self._tools.folder, "function"), *key)
        inputs = {name: self._input(spec, "inputs", name) for name in settings.inputs}
        per_draw = settings.random and not spec.is_stored
        name = digest(*key, settings.inputs)
        call = self._once((name, per_draw), lambda: functions.Call(name, code, inputs, per_draw))
        return self._keep(spec, functions.FunctionOutput(call, settings), is_model=True)

    def _windows(self, spec: FieldSpec) -> Track:
        return Windows(spec.name, self._input(spec, "of", spec[FromField].of), spec[WindowSettings])

    def _noise(self, spec: FieldSpec) -> Track:
        return Noise()

    def _energy(self, spec: FieldSpec) -> Track:
        return self._averaged(spec, signals.FrameEnergy(*self._framing(spec)), skip_zeros=False)

    def _pitch(self, spec: FieldSpec) -> Track:
        fill = spec[Filling].fill_unvoiced
        frames = signals.FramePitch(*self._framing(spec), spec[PitchSettings], fill)
        return self._averaged(spec, frames, skip_zeros=True)

    def _durations(self, spec: FieldSpec) -> Track:
        settings = spec[durations.DurationSettings]
        aligner = self._tools.get(
            lambda: durations.Aligner(settings, self._tools.folder),
            *("aligner", settings.aligner, settings.arguments),
        )
        ids = self._input(spec, "tokens", settings.tokens, kinds=("tokens",))
        frames = signals.FrameEnergy(*self._framing(spec))
        alignment = durations.Alignment(ids, frames, aligner, settings)
        kept = self._keep(spec, alignment, is_model=True)
        loss = self._keep(spec, durations.AlignmentLoss(alignment), is_model=True, part=" loss")
        if isinstance(loss, Kept):
            self.losses[spec.name] = loss
        return kept

    # What the kinds share.

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]  # type: ignore[no-any-return]

    def _input(
        self, spec: FieldSpec, setting: str, name: str | None, kinds: tuple[str, ...] = ()
    ) -> Track:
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
        return self.track(name)

    def _fitted(self, spec: FieldSpec, track: Track) -> Track:
        name = spec[Fitting].length_of
        return arrays.Fitted(track, self._input(spec, "length_of", name)) if name else track

    def _framing(self, spec: FieldSpec) -> tuple[Track, SpectrumSettings]:
        """The samples and the frames of the spectrogram that `of` names."""
        name = spec[FromField].of
        self._input(spec, "of", name, kinds=("mel", "spectrogram"))
        other = self._specs[name or ""]
        values = asdict(other[SpectrumSettings])
        spectrum = SpectrumSettings(**{k: values[k] for k in SpectrumSettings.__struct_fields__})
        return self._samples(other), spectrum

    def _averaged(self, spec: FieldSpec, frames: Track, skip_zeros: bool) -> Track:
        """The frames are what is kept, so that new durations need no new pitch."""
        frames, settings = self._keep(spec, frames), spec[durations.Averaging]
        if not settings.per and not settings.normalise:
            return frames
        per = self._input(spec, "per", settings.per) if settings.per else None
        return durations.Averaged(frames, per, settings.normalise, skip_zeros)

    def _samples(self, spec: FieldSpec) -> Track:
        """Fields that want the same samples share them, and get them from the store if one asks."""
        key = self._samples_key(spec)
        waveforms = (s for s in self._specs.values() if s.kind == "waveform" and s.is_stored)
        keeper = next((s for s in waveforms if self._samples_key(s) == key), None)

        def make() -> Track:
            track = self._make_samples(spec)
            return self._keep(keeper, track) if keeper else track

        return self._once(("samples", key), make)

    def _samples_key(self, spec: FieldSpec) -> str:
        return digest(spec.sample_rate, spec[FromField], spec[AudioSettings])

    def _make_samples(self, spec: FieldSpec) -> Track:
        name, rate = spec[FromField].of, spec.sample_rate
        assert rate is not None
        if not name:
            return self._recordings.heard_by(spec, rate)
        source = self._input(spec, "of", name, kinds=("waveform", "array", "function"))
        if source.inner_shape:
            raise SettingsError(
                f"{spec.place}: `of` must name samples, and `{name}` has frames of shape "
                f"{list(source.inner_shape)}. To serve it in this field's place, use `array`."
            )
        source = source.samples if isinstance(source, signals.Waveform) else source
        return samples.Resampled(source, rate, spec[AudioSettings].resampler)

    def _or_array(self, spec: FieldSpec, computed: Track, settings: Mapping[str, Any]) -> Track:
        name, table = spec[FromArray].array, self._supply.table
        if name is None or table is None or name not in table.arrays:
            return computed
        return arrays.in_place_of(computed, name, table.arrays[name], settings, spec.place)

    def _keep(self, spec: FieldSpec, track: Track, is_model: bool = False, part: str = "") -> Track:
        if not spec.is_stored:
            return track
        if any(source.is_random for source in track.walk()):
            raise SettingsError(
                f"{spec.place} cannot be stored, since it is made from something random: an "
                "augmentation or a function. Store that function too or give it `random = false`, "
                "give the field `transforms` of its own, or remove `store`."
            )
        if isinstance(track, samples.Recording) and track.resamples_parts:
            raise SettingsError(
                f"{spec.place}: the store keeps whole clips, whose samples differ in their last "
                "digit from a crop that is resampled alone. Set `resample_crops = false`."
            )
        table, store = self._supply.table, self._supply.store
        if table is None or store is None:
            return track
        kept = Kept(spec.name + part, track, table, store, is_model, self._supply.preparing)
        self.kept.append(kept)
        return kept

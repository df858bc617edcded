"""The `spectrogram` and `mel` kinds of field."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import asdict

from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._core.settings import SettingsTable, suggest
from feeder._dsp.arrays import PackedClips, Scratch
from feeder._dsp.spectrogram import Energy, Spectrogram
from feeder._dsp.spectrogram.filters import faintest_noise
from feeder._dsp.spectrogram.settings import PRESETS, MelSettings, SpectrumSettings
from feeder._dsp.waveform import crop_clips
from feeder._features.base import Feature, Output, SignalFeature
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.kinds.array import or_corpus_array
from feeder._features.settings import (
    AudioSettings,
    CorpusArraySettings,
    OutputSettings,
    PaddingSettings,
    SourceFieldSettings,
    StoreSettings,
)
from feeder._features.spec import FieldSpec, FingerprintRule, SettingsGroups

# Parts of the keys in the feature store, so they must never change.
_MEL_TAG, _LINEAR_TAG = "MelSettings", "SpectrumSettings"
_RESAMPLER_ROUNDING = 2e-6  # how far the samples of our own resampler may be from soxr's
_SOURCES = (AudioSettings, CorpusArraySettings, SourceFieldSettings)


class PresetSettings(Struct, frozen=True, kw_only=True):
    """The `preset` setting, which names a set of defaults for a spectrogram."""

    preset: str = "hifigan"
    """The name of a [preset](mel-presets.md), which holds the spectrogram settings of a known
    model. Settings that you give beside it override it."""


class SpectrogramSpec(FeatureSpec):
    """A `spectrogram` field holds STFT magnitudes, as float32 `[B, n_fft // 2 + 1, T]`."""

    kind = "spectrogram"
    groups: ClassVar[SettingsGroups] = (
        PaddingSettings,
        SpectrumSettings,
        OutputSettings,
        PresetSettings,
        *_SOURCES,
        StoreSettings,
    )
    fingerprint = FingerprintRule(
        "Spectral", (PaddingSettings, SpectrumSettings), (OutputSettings, *_SOURCES)
    )
    is_framed = True

    @property
    def sample_rate(self) -> int:
        return self[SpectrumSettings].sample_rate

    def make_feature(self, graph: FeatureGraph) -> Feature:
        settings = self[SpectrumSettings]
        computed = graph.with_store(self, SpectrogramFeature(graph.audio(self), settings))
        return or_corpus_array(graph, self, computed, asdict(settings))

    def _defaults(self, table: SettingsTable, others: Mapping[str, FieldSpec]) -> Mapping[str, Any]:
        name = table.read(PresetSettings).preset
        if name not in PRESETS:
            raise SettingsError(f"{self.place}: unknown preset `{name}`. {suggest(name, PRESETS)}")
        return PRESETS[name]


class MelSpec(SpectrogramSpec):
    """A `mel` field holds a log-mel spectrogram, as float32 `[B, n_mels, T]`."""

    kind = "mel"
    groups = (
        PaddingSettings,
        MelSettings,
        OutputSettings,
        PresetSettings,
        *_SOURCES,
        StoreSettings,
    )
    fingerprint = FingerprintRule(
        "Spectral", (PaddingSettings, MelSettings), (OutputSettings, *_SOURCES)
    )

    @property
    def needs_exact_resampling(self) -> bool:
        """Upsampled audio has bands with only rounding noise, which a low floor makes visible."""
        return faintest_noise(self[MelSettings]) < _RESAMPLER_ROUNDING


class StftFeature(SignalFeature):
    """The base of the features that have one column for each frame of an STFT."""

    def __init__(self, samples: Feature, transform: Spectrogram | Energy) -> None:
        super().__init__(samples)
        self.spectrum = transform.settings
        self.settings: object = self.spectrum
        self.hop_length = self.spectrum.hop_length
        self._transform = transform

    def frames(self, samples: Ints) -> Ints:
        return self._transform.frames(self._rounded_up(samples))

    def fill_rows(self, clips: PackedClips, output: Output, scratch: Scratch) -> None:
        clips = self._lengthened(clips, scratch)
        self._transform.write_rows(clips, output[0], pad=output[1], scratch=scratch)

    def warm_up(self) -> None:
        self._transform.warm_up()

    def _rounded_up(self, samples: Ints) -> Ints:
        multiple = self.spectrum.sample_multiple
        return samples if multiple == 1 else samples + -samples % multiple

    def _lengthened(self, clips: PackedClips, scratch: Scratch) -> PackedClips:
        """The clips, followed by zeros up to `sample_multiple`."""
        if self.spectrum.sample_multiple == 1:
            return clips
        stops = self._rounded_up(clips.lengths)
        return crop_clips(clips, 0 * stops, stops, False, scratch)


class SpectrogramFeature(StftFeature):
    """Computes a linear or a mel spectrogram."""

    store_tag = "Spectral"

    def __init__(self, samples: Feature, settings: SpectrumSettings) -> None:
        super().__init__(samples, transform := Spectrogram(settings))
        self.inner_shape = (transform.bins,)
        # A digest leaves out defaults, so it needs a tag to tell the two kinds apart.
        self.settings = (_MEL_TAG if isinstance(settings, MelSettings) else _LINEAR_TAG, settings)
        self._spectrogram = transform

    def paired_with(
        self, other: Feature
    ) -> Callable[[PackedClips, Output, Output, Scratch], None] | None:
        """A `fill_rows` that writes both spectrograms from one FFT, if they can share it."""
        if not isinstance(other, SpectrogramFeature):
            return None
        pair = self._spectrogram.paired_with(other._spectrogram)
        if pair is None:
            return None
        return lambda clips, own, others, scratch: pair.write_rows(
            self._lengthened(clips, scratch), own, others
        )


def stft_input(graph: FeatureGraph, spec: FieldSpec) -> tuple[Feature, SpectrumSettings]:
    """The audio and the STFT settings of the spectrogram that a field's `of` names."""
    name = spec[SourceFieldSettings].of
    graph.input(spec, "of", name, kinds=(MelSpec.kind, SpectrogramSpec.kind))
    source = graph.specs[name or ""]
    values = asdict(source[SpectrumSettings])
    spectrum = SpectrumSettings(**{key: values[key] for key in SpectrumSettings.__struct_fields__})
    return graph.audio(source), spectrum

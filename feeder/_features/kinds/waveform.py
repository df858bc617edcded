"""The `waveform` kind of field."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from feeder._core.arrays import Floats, Ints
from feeder._core.errors import SettingsError
from feeder._core.settings import SettingsTable
from feeder._dsp.arrays import PackedClips, Scratch
from feeder._dsp.waveform import load_kernels, write_waveforms
from feeder._features.audio import ClipAudio
from feeder._features.base import Feature, Output, SignalFeature
from feeder._features.examples import ClipTable, Example
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.kinds.array import or_corpus_array
from feeder._features.kinds.spectrogram import SpectrogramSpec
from feeder._features.settings import (
    AudioSettings,
    CorpusArraySettings,
    OutputSettings,
    PaddingSettings,
    SampleRate,
    SourceFieldSettings,
    StoreSettings,
)
from feeder._features.spec import FieldSpec, FingerprintRule


class WaveformSettings(Struct, frozen=True, kw_only=True):
    """The settings that only a `waveform` field has."""

    sample_rate: SampleRate
    """The sample rate in Hz. By default, it is the rate of the stream's first spectrogram. A stream
    without a spectrogram must set it."""
    channel_axis: bool = False
    """Returns the shape `[B, 1, N]`."""


class WaveformSpec(FeatureSpec):
    """A `waveform` field holds mono audio samples with a full scale of 1, as float32 `[B, N]`."""

    kind = "waveform"
    groups = (
        PaddingSettings,
        WaveformSettings,
        OutputSettings,
        AudioSettings,
        CorpusArraySettings,
        SourceFieldSettings,
        StoreSettings,
    )
    fingerprint = FingerprintRule(
        "Waveform",
        (PaddingSettings, WaveformSettings),
        (OutputSettings, AudioSettings, CorpusArraySettings, SourceFieldSettings),
    )
    is_parsed_last = True
    is_samples = True

    @property
    def sample_rate(self) -> int:
        return self[WaveformSettings].sample_rate

    @property
    def needs_exact_resampling(self) -> bool:
        return True

    def make_feature(self, graph: FeatureGraph) -> Feature:
        timing = {"sample_rate": self.sample_rate, "hop_length": 1}
        return WaveformFeature(or_corpus_array(graph, self, graph.audio(self), timing))

    def _defaults(self, table: SettingsTable, others: Mapping[str, FieldSpec]) -> Mapping[str, Any]:
        """The rate is that of the stream's first spectrogram."""
        rates = [each.sample_rate for each in others.values() if isinstance(each, SpectrogramSpec)]
        return {"sample_rate": rates[0]} if rates else {}

    def _fingerprinted_settings(self) -> Mapping[type[Struct], Struct]:
        """Saved fingerprints count `channel_axis` only in WaveformSettings."""
        output = replace(self[OutputSettings], channel_axis=False)
        return {**self._settings, OutputSettings: output}


class WaveformFeature(SignalFeature):
    """Converts audio samples to float32."""

    store_tag = "Waveform"

    def frames(self, samples: Ints) -> Ints:
        return samples

    def fill_rows(self, clips: PackedClips, output: Output, scratch: Scratch) -> None:
        write_waveforms(clips, *output)

    def get_slice(self, example: Example, start: int, stop: int) -> Floats:
        return self.from_audio(self.samples.get_slice(example, start, stop))

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        self.samples.preload(example, span)

    def warm_up(self) -> None:
        load_kernels()

    def as_samples(self) -> Feature:
        return self.samples

    def check_integer_dtype(
        self, dtype: np.dtype[Any], table: ClipTable | None, place: str
    ) -> None:
        if isinstance(self.samples, ClipAudio):
            raise SettingsError(
                f"{place}: samples lie between -1 and 1, so as {dtype} they would all be 0. Use a "
                'float type, or give the field `transforms = [{ kind = "gain", scale = 32767 }]`.'
            )

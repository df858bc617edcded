"""The `pitch` kind of field."""

from typing import ClassVar

from msgspec import Struct

from feeder._core.arrays import Audio, Floats
from feeder._dsp import pitch
from feeder._dsp.arrays import PackedClips, Scratch
from feeder._dsp.pitch import PitchSettings
from feeder._dsp.spectrogram import Spectrogram
from feeder._dsp.spectrogram.settings import SpectrumSettings
from feeder._features.base import Feature, Output
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.kinds.energy import averaged
from feeder._features.kinds.spectrogram import StftFeature, stft_input
from feeder._features.settings import (
    AveragingSettings,
    OutputSettings,
    PaddingSettings,
    SourceFieldSettings,
    StoreSettings,
)
from feeder._features.spec import FingerprintRule


class UnvoicedSettings(Struct, frozen=True, kw_only=True):
    """The setting for whether frames without pitch get an interpolated one."""

    fill_unvoiced: bool = True
    """Interpolates the pitch across unvoiced frames. With `false`, those frames are 0."""


class PitchSpec(FeatureSpec):
    """A `pitch` field holds the F0 of each spectrogram frame in Hz, as float32 `[B, T]`."""

    kind = "pitch"
    groups = (
        PaddingSettings,
        PitchSettings,
        OutputSettings,
        UnvoicedSettings,
        AveragingSettings,
        SourceFieldSettings,
        StoreSettings,
    )
    fingerprint = FingerprintRule(
        "Pitch",
        (PaddingSettings, PitchSettings),
        (OutputSettings, UnvoicedSettings, AveragingSettings, SourceFieldSettings),
    )
    defaults: ClassVar = {"of": "mel"}
    is_framed = True

    @property
    def needs_exact_resampling(self) -> bool:
        return True

    def make_feature(self, graph: FeatureGraph) -> Feature:
        fill = self[UnvoicedSettings].fill_unvoiced
        frames = PitchFeature(*stft_input(graph, self), self[PitchSettings], fill)
        return averaged(graph, self, frames, skip_zeros=True)


class PitchFeature(StftFeature):
    """Tracks the pitch in Hz at the centre of each STFT frame."""

    store_tag = "FramePitch"

    def __init__(
        self, samples: Feature, spectrum: SpectrumSettings, tracking: PitchSettings, fill: bool
    ) -> None:
        super().__init__(samples, Spectrogram(spectrum))
        self.settings = (spectrum, tracking, fill)
        self._tracking = tracking
        self._fill_unvoiced = fill

    def fill_rows(self, clips: PackedClips, output: Output, scratch: Scratch) -> None:
        rows, pad = output
        for audio, row in clips.clips():
            self._fill(audio, rows[row], pad)

    def _fill(self, audio: Audio, row: Floats, pad: float) -> None:
        spectrum, frames = self.spectrum, self._count_frames(len(audio))
        row[frames:] = pad
        row[:frames] = pitch.track_pitch(
            audio,
            sample_rate=spectrum.sample_rate,
            hop_length=spectrum.hop_length,
            frames=frames,
            first_centre=spectrum.n_fft // 2 - spectrum.edge_samples - spectrum.silence_samples,
            settings=self._tracking,
            fill=self._fill_unvoiced,
        )

    def version(self) -> str:
        return pitch.tracker_version(self._tracking)

    def warm_up(self) -> None:
        pitch.warm_up(self._tracking)

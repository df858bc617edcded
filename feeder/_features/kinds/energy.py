"""The `energy` kind of field, and the averaging over tokens that `pitch` shares with it."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import DataError
from feeder._dsp import prosody
from feeder._dsp.spectrogram import Energy
from feeder._dsp.spectrogram.settings import SpectrumSettings
from feeder._features.base import Feature
from feeder._features.examples import Example, Examples
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.kinds.spectrogram import StftFeature, stft_input
from feeder._features.settings import (
    AveragingSettings,
    OutputSettings,
    PaddingSettings,
    SourceFieldSettings,
    StoreSettings,
)
from feeder._features.spec import FieldSpec, FingerprintRule


class EnergySpec(FeatureSpec):
    """An `energy` field holds the L2 norm of each frame's STFT magnitudes, as float32 `[B, T]`."""

    kind = "energy"
    groups = (
        PaddingSettings,
        AveragingSettings,
        OutputSettings,
        SourceFieldSettings,
        StoreSettings,
    )
    fingerprint = FingerprintRule(
        "Energy", (PaddingSettings, AveragingSettings), (OutputSettings, SourceFieldSettings)
    )
    defaults: ClassVar = {"of": "mel"}
    is_framed = True

    def make_feature(self, graph: FeatureGraph) -> Feature:
        return averaged(graph, self, EnergyFeature(*stft_input(graph, self)), skip_zeros=False)


class EnergyFeature(StftFeature):
    """Computes the energy of each STFT frame."""

    store_tag = "FrameEnergy"

    def __init__(self, samples: Feature, spectrum: SpectrumSettings) -> None:
        super().__init__(samples, Energy(spectrum))


class AveragedFeature(Feature):
    """Averages frame values over each token's frames, or divides them by their mean, or both."""

    store_tag = "Averaged"

    def __init__(
        self, frames: Feature, durations: Feature | None, normalise: bool, skip_zeros: bool
    ) -> None:
        self.inputs = (frames, durations) if durations else (frames,)
        self.settings = (normalise, skip_zeros)
        self._durations, self._normalise, self._skip_zeros = durations, normalise, skip_zeros
        if not durations:
            self._copy_shape_from(frames)

    def lengths(self, examples: Examples) -> Ints:
        return self.inputs[-1].lengths(examples)

    def compute(self, example: Example) -> NDArray[np.float32]:
        values = self.inputs[0].get(example)
        if self._durations:
            durations = self._durations.get(example)
            try:
                values = prosody.average_per_token(values, durations, skip_zeros=self._skip_zeros)
            except ValueError as error:
                raise DataError(f"Its durations do not fit its frames: {error}") from None
        return prosody.divide_by_mean(values) if self._normalise else values


def averaged(graph: FeatureGraph, spec: FieldSpec, frames: Feature, skip_zeros: bool) -> Feature:
    """Apply a field's AveragingSettings. The frames are stored, so new durations can reuse them."""
    frames, settings = graph.with_store(spec, frames), spec[AveragingSettings]
    if not settings.per and not settings.normalise:
        return frames
    durations = graph.input(spec, "per", settings.per) if settings.per else None
    return AveragedFeature(frames, durations, settings.normalise, skip_zeros)

"""Waveforms, spectrograms, energy and pitch."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Ints
from feeder._dsp.arrays import PackedClips
from feeder._dsp.settings import MelSettings, SpectrumSettings
from feeder._dsp.spectrogram import Energy, Spectrogram
from feeder._features.base import Feature, Output, SignalFeature

Row = NDArray[np.float32]

# Parts of the keys in the feature store, so they must never change.
_MEL_TAG, _LINEAR_TAG = "MelSettings", "SpectrumSettings"


class StftFeature(SignalFeature):
    """One column for each frame of an STFT."""

    def __init__(self, samples: Feature, transform: Spectrogram | Energy) -> None:
        super().__init__(samples)
        self.spectrum = transform.settings
        self.settings: object = self.spectrum
        self.hop_length = self.spectrum.hop_length
        self._transform = transform

    def frames(self, samples: Ints) -> Ints:
        return self._transform.frames(samples)

    def fill(self, audio: Audio, row: Row, pad: float) -> None:
        self._transform.write(audio, row, pad=pad)

    def warm_up(self) -> None:
        self._transform.warm()


class SpectrogramFeature(StftFeature):
    """A linear or a mel spectrogram."""

    store_tag = "Spectral"

    def __init__(self, samples: Feature, settings: SpectrumSettings) -> None:
        super().__init__(samples, transform := Spectrogram(settings))
        self.inner_shape = (transform.bins,)
        # The two kinds' defaults look alike to a digest.
        self.settings = (_MEL_TAG if isinstance(settings, MelSettings) else _LINEAR_TAG, settings)
        self._spectrogram = transform

    def fill_rows(self, packed: PackedClips, output: Output) -> None:
        self._spectrogram.write_rows(packed, output[0], pad=output[1])

    def paired_with(self, other: Feature) -> Callable[[PackedClips, Output, Output], None] | None:
        """`fill_rows` for both from one FFT, where they can share it."""
        pair = isinstance(other, SpectrogramFeature) and self._spectrogram.paired_with(
            other._spectrogram
        )
        return pair.write_rows if pair else None

"""Waveforms, spectrograms, energy and pitch."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from feeder._batch.items import Audio, Integers, Item
from feeder._batch.tracks.base import FromSamples, Output, Track
from feeder._dsp import (
    Energy,
    MelSettings,
    Packed,
    Spectrogram,
    SpectrumSettings,
    pitch,
    write_waveform,
    write_waveforms,
)

Row = NDArray[np.float32]

# Parts of the keys in the feature store, so they must never change.
_MEL_TAG, _LINEAR_TAG = "MelSettings", "SpectrumSettings"


class Waveform(FromSamples):
    store_tag = "Waveform"

    def frames(self, samples: Integers) -> Integers:
        return samples

    def fill(self, audio: Audio, row: Row, pad: float) -> None:
        write_waveform(audio, row, pad=pad)

    def fill_rows(self, packed: Packed, output: Output) -> None:
        write_waveforms(packed, *output)

    def part(self, item: Item, start: int, stop: int) -> Row:
        return self.compute(self.samples.part(item, start, stop))

    def load(self, item: Item, span: tuple[int, int] | None = None) -> None:
        self.samples.load(item, span)

    def warm(self) -> None:
        write_waveform(np.zeros(1, np.int16), np.empty(1, np.float32))


class _Framed(FromSamples):
    """One column for each frame of an STFT."""

    def __init__(self, samples: Track, transform: Spectrogram | Energy) -> None:
        super().__init__(samples)
        self.spectrum = transform.settings
        self.settings: object = self.spectrum
        self.hop_length = self.spectrum.hop_length
        self._transform = transform

    def frames(self, samples: Integers) -> Integers:
        return self._transform.frames(samples)

    def fill(self, audio: Audio, row: Row, pad: float) -> None:
        self._transform.write(audio, row, pad=pad)

    def warm(self) -> None:
        self._transform.warm()


class Spectral(_Framed):
    """A linear or a mel spectrogram."""

    store_tag = "Spectral"

    def __init__(self, samples: Track, settings: SpectrumSettings) -> None:
        super().__init__(samples, transform := Spectrogram(settings))
        self.inner_shape = (transform.bins,)
        # The two kinds' defaults look alike to a digest.
        self.settings = (_MEL_TAG if isinstance(settings, MelSettings) else _LINEAR_TAG, settings)
        self._spectrogram = transform

    def fill_rows(self, packed: Packed, output: Output) -> None:
        self._spectrogram.write_rows(packed, output[0], pad=output[1])

    def paired_with(self, other: Track) -> Callable[[Packed, Output, Output], None] | None:
        """`fill_rows` for both from one FFT, where they can share it."""
        pair = isinstance(other, Spectral) and self._spectrogram.paired_with(other._spectrogram)
        return pair.write_rows if pair else None


class FrameEnergy(_Framed):
    store_tag = "FrameEnergy"

    def __init__(self, samples: Track, spectrum: SpectrumSettings) -> None:
        super().__init__(samples, Energy(spectrum))


class FramePitch(_Framed):
    """In Hz, at the centre of each frame."""

    store_tag = "FramePitch"

    def __init__(
        self, samples: Track, spectrum: SpectrumSettings, tracking: pitch.PitchSettings, fill: bool
    ) -> None:
        super().__init__(samples, Spectrogram(spectrum))
        self.settings = (spectrum, tracking, fill)
        self._tracking = tracking
        self._fill_unvoiced = fill

    def fill(self, audio: Audio, row: Row, pad: float) -> None:
        spectrum, frames = self.spectrum, self._frames_of(len(audio))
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
        return pitch.tracker_identity(self._tracking)

    def warm(self) -> None:
        pitch.warm(self._tracking)

"""Arrays in, arrays out: resampling, waveforms and spectrograms."""

from feeder._dsp.presets import PRESETS
from feeder._dsp.resampling import resample, resampled_length
from feeder._dsp.settings import MelSettings, SpectrumSettings
from feeder._dsp.spectrogram import Spectrogram
from feeder._dsp.waveform import write_waveform

__all__ = [
    "PRESETS",
    "MelSettings",
    "Spectrogram",
    "SpectrumSettings",
    "resample",
    "resampled_length",
    "write_waveform",
]

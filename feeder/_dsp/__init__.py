"""Arrays in, arrays out: resampling, waveforms and spectrograms."""

from feeder._dsp.arrays import Packed, to_float
from feeder._dsp.copying import copy_frames
from feeder._dsp.filters import faintest_noise
from feeder._dsp.presets import PRESETS
from feeder._dsp.resampling import Resampler, change_speed, resample, resample_all, resampled_length
from feeder._dsp.settings import MelSettings, SpectrumSettings
from feeder._dsp.spectrogram import Energy, Spectrogram
from feeder._dsp.trimming import trim_bounds
from feeder._dsp.waveform import preemphasise, write_waveform, write_waveforms

__all__ = [
    "PRESETS",
    "Energy",
    "MelSettings",
    "Packed",
    "Resampler",
    "Spectrogram",
    "SpectrumSettings",
    "change_speed",
    "copy_frames",
    "faintest_noise",
    "preemphasise",
    "resample",
    "resample_all",
    "resampled_length",
    "to_float",
    "trim_bounds",
    "write_waveform",
    "write_waveforms",
]

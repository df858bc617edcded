"""The two ways to fill a row: the fused kernel, and scipy.fft for the FFT sizes that it lacks."""

import threading

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from feeder._dsp import filters, kernel
from feeder._dsp.arrays import Audio, Floats, to_bytes, to_float
from feeder._dsp.kernel import tables
from feeder._dsp.settings import MelSettings, SpectrumSettings


class FusedTransform:
    """From samples to the finished row in one native call."""

    supports = staticmethod(tables.supports)

    def __init__(self, settings: SpectrumSettings) -> None:
        framing = tables.framing(settings)
        fft = tables.fft(settings, framing)
        self._tables = framing, fft, tables.bands(settings), tables.levels(settings)
        self._scratch = _Scratch(framing, fft)

    def write(self, audio: Audio, frames: int, out: Floats, pad: float) -> None:
        data, is_int16 = to_bytes(audio)
        kernel.load().write_spectrogram(
            data, is_int16, frames, out, pad, *self._tables, self._scratch.buffers
        )


class _Scratch(threading.local):
    """Each thread's own buffers, made on its first use."""

    def __init__(self, framing: tables.Framing, fft: tables.Fft) -> None:
        self.buffers = tables.buffers(framing, fft)


class ScipyTransform:
    """The same values from NumPy and scipy.fft, a cache-sized run of frames at a time."""

    _RUN = 64

    def __init__(self, settings: SpectrumSettings) -> None:
        from scipy.fft import rfft  # slow to import, and seldom needed

        self._rfft = rfft
        self._settings = settings
        self._window = filters.window(settings).astype(np.float32)
        self._levels = tables.levels(settings)
        self._squared = tables.is_squared(settings)
        self._bank = None
        if isinstance(settings, MelSettings):
            self._bank = filters.mel_bank(settings).astype(np.float32)

    def write(self, audio: Audio, frames: int, out: Floats, pad: float) -> None:
        samples = to_float(audio)
        if frames:
            framed = self._frame(samples)
            for start in range(0, frames, self._RUN):
                run = slice(start, min(start + self._RUN, frames))
                out[:, run] = self._analyse(framed[run])
        kernel.load().finish_rows(out, frames, pad, self._levels)

    def _frame(self, samples: Floats) -> Floats:
        """[frames, n_fft], as a view of the padded clip."""
        settings = self._settings
        samples = np.pad(samples, settings.silence_samples)
        samples = np.pad(samples, settings.edge_samples, mode=settings.pad_mode)
        return sliding_window_view(samples, settings.n_fft)[:: settings.hop_length]

    def _analyse(self, framed: Floats) -> Floats:
        """[bins, frames], before the logarithm."""
        spectrum = self._rfft(framed * self._window).T
        power = spectrum.real**2 + spectrum.imag**2 + self._settings.power_offset
        power = np.maximum(power, self._settings.power_floor)
        values: Floats = power if self._squared else np.sqrt(power)
        return values if self._bank is None else self._bank @ values

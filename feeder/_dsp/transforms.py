"""The ways to fill a row: the fused kernel, scipy.fft, and steps that go around either."""

import threading
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from feeder._dsp import filters, kernel
from feeder._dsp.arrays import Audio, Floats, Packed, alone, check_row, to_float
from feeder._dsp.kernel import tables
from feeder._dsp.settings import SpectrumSettings
from feeder._dsp.waveform import preemphasise


class Transform(Protocol):
    def write(self, audio: Audio, frames: int, out: Floats, pad: float) -> None: ...


def make_transform(settings: SpectrumSettings, reduction: tables.Reduction) -> Transform:
    """Of mel settings, only the spectrum's are read: `reduction` stands for the rest."""
    stft = FusedTransform if tables.supports(settings.n_fft) else ScipyTransform
    transform: Transform
    if settings.spectral_subtraction:
        linear = stft(settings, tables.unscaled(squared=False, bank=None))
        transform = Subtracted(linear, settings, reduction)
    else:
        transform = stft(settings, reduction)
    return Emphasised(transform, settings.preemphasis) if settings.preemphasis else transform


class FusedTransform:
    """From samples to finished rows in one native call. Two reductions share each frame's FFT."""

    def __init__(self, settings: SpectrumSettings, *reductions: tables.Reduction) -> None:
        framing = tables.framing(settings)
        fft = tables.fft(settings, framing, reductions)
        self._tables = framing, fft
        self._reductions = [(tables.bands(r.bank), r.levels) for r in reductions]
        self._bins = [fft.bins if r.bank is None else len(r.bank) for r in reductions]
        self._scratch = _Scratch(framing, fft, any(r.bank is None for r in reductions))

    def write(self, audio: Audio, frames: int, out: Floats, pad: float) -> None:
        self.write_rows(alone(audio), (out[None], pad))

    def write_rows(self, packed: Packed, *outputs: tuple[Floats, float]) -> None:
        """For each reduction, an array of [rows, bins, width] and what to pad it with."""
        targets = []
        for (out, pad), bins, reduction in zip(outputs, self._bins, self._reductions, strict=True):
            check_row(out, (len(out), bins), 0)
            targets.append((out, pad, *reduction))
        program, buffers = kernel.load().write_spectrograms, self._scratch.buffers
        packed.write_with(program, *self._tables, buffers, targets[0], targets[-1], len(targets))


class _Scratch(threading.local):
    """Each thread's own buffers, made on its first use."""

    def __init__(self, framing: tables.Framing, fft: tables.Fft, is_linear: bool) -> None:
        self.buffers = tables.buffers(framing, fft, is_linear)


class ScipyTransform:
    """The same values from NumPy and scipy.fft, a cache-sized run of frames at a time."""

    _RUN = 64

    def __init__(self, settings: SpectrumSettings, reduction: tables.Reduction) -> None:
        from scipy.fft import rfft  # slow to import, and seldom needed

        self._rfft = rfft
        self._settings = settings
        self._window = filters.window(settings).astype(np.float32)
        self._squared, bank, self._levels = reduction
        self._bank = None if bank is None else bank.astype(np.float32)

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
        samples = np.pad(
            samples, (settings.edge_samples, settings.end_samples), mode=settings.pad_mode
        )
        return sliding_window_view(samples, settings.n_fft)[:: settings.hop_length]

    def _analyse(self, framed: Floats) -> Floats:
        """[bins, frames], before the logarithm."""
        spectrum = self._rfft(framed * self._window).T
        power = spectrum.real**2 + spectrum.imag**2 + self._settings.power_offset
        power = np.maximum(power, self._settings.power_floor)
        values: Floats = power if self._squared else np.sqrt(power)
        return values if self._bank is None else self._bank @ values


class Emphasised:
    """Pre-emphasis, which comes before the ends are extended."""

    def __init__(self, transform: Transform, coefficient: float) -> None:
        self._transform = transform
        self._coefficient = coefficient

    def write(self, audio: Audio, frames: int, out: Floats, pad: float) -> None:
        self._transform.write(preemphasise(audio, self._coefficient), frames, out, pad)


class Subtracted:
    """Spectral subtraction. It needs the whole clip's magnitudes first, so it cannot be fused."""

    def __init__(
        self, linear: Transform, settings: SpectrumSettings, reduction: tables.Reduction
    ) -> None:
        from scipy.sparse import csr_array  # unlike BLAS, it starts no threads of its own

        self._linear = linear
        self._bins = settings.n_fft // 2 + 1
        self._share = settings.spectral_subtraction
        self._squared, bank, self._levels = reduction
        self._bank = None if bank is None else csr_array(bank.astype(np.float32))

    def write(self, audio: Audio, frames: int, out: Floats, pad: float) -> None:
        values = np.empty((self._bins, frames), np.float32)
        self._linear.write(audio, frames, values, pad)
        if frames:
            values -= self._share * values.mean(axis=1, keepdims=True)
            np.maximum(values, 0, out=values)
            if self._squared:
                values *= values
            out[:, :frames] = values if self._bank is None else self._bank @ values
        kernel.load().finish_rows(out, frames, pad, self._levels)

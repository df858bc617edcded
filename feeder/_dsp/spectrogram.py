"""The ways to fill a row: the fused kernel, scipy.fft, and steps that go around either."""

import threading
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from feeder._core.arrays import Audio, Floats
from feeder._dsp import filters, kernel
from feeder._dsp.arrays import PackedClips, alone, check_row, to_float
from feeder._dsp.kernel import tables
from feeder._dsp.settings import MelSettings, SpectrumSettings
from feeder._dsp.waveform import preemphasise


class FrameWriter(Protocol):
    def write(self, audio: Audio, frames: int, out: Floats, pad: float) -> None: ...


def make_transform(settings: SpectrumSettings, reduction: tables.Reduction) -> FrameWriter:
    """Of mel settings, only the spectrum's are read: `reduction` stands for the rest."""
    stft = FusedTransform if tables.supports(settings.n_fft) else ScipyTransform
    transform: FrameWriter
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

    def write_rows(self, packed: PackedClips, *outputs: tuple[Floats, float]) -> None:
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

    def __init__(self, transform: FrameWriter, coefficient: float) -> None:
        self._transform = transform
        self._coefficient = coefficient

    def write(self, audio: Audio, frames: int, out: Floats, pad: float) -> None:
        self._transform.write(preemphasise(audio, self._coefficient), frames, out, pad)


class Subtracted:
    """Spectral subtraction. It needs the whole clip's magnitudes first, so it cannot be fused."""

    def __init__(
        self, linear: FrameWriter, settings: SpectrumSettings, reduction: tables.Reduction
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


# MERGED: Linear and mel spectrograms and frame energy, written straight into a batch row.


_LEAST_POWER = 1e-10


class _Framed:
    """Something that is computed for each frame of an STFT."""

    def __init__(self, settings: SpectrumSettings, reduction: tables.Reduction) -> None:
        self.settings = settings
        self._reduction = reduction
        self._framing = tables.framing(settings)
        self._transform = make_transform(settings, reduction)

    def frames(self, samples: tables.Count) -> tables.Count:
        """How many frames a clip of this many samples has."""
        return tables.count_frames(samples, self._framing)

    def warm(self) -> None:
        """Compile the kernel or load it from its cache now, rather than in the first `write`."""
        kernel.load()


class Spectrogram(_Framed):
    """Computes the spectrogram that `settings` describe. Threads may share one."""

    def __init__(self, settings: SpectrumSettings | MelSettings) -> None:
        super().__init__(settings, tables.reduction(settings))
        self.bins = (
            settings.n_mels if isinstance(settings, MelSettings) else settings.n_fft // 2 + 1
        )

    def write(self, audio: Audio, out: Floats, *, pad: float = 0.0) -> None:
        """Write the frames of `audio` to the first columns of `out`, and `pad` to the others.

        `audio` is 1-D: int16, or float32 with full scale 1.0. `out` is C-contiguous float32
        [bins, frames or more].
        """
        frames = self.frames(audio.size)
        check_row(out, (self.bins,), frames)
        self._transform.write(audio, frames, out, pad)

    def write_rows(self, packed: PackedClips, out: Floats, *, pad: float = 0.0) -> None:
        """`write` for each clip and its row of `out`; in one native call, where the kernel can."""
        if isinstance(self._transform, FusedTransform):
            self._transform.write_rows(packed, (out, pad))
            return
        for clip, row in packed.clips():
            self.write(clip, out[row], pad=pad)

    def paired_with(self, other: "Spectrogram") -> FusedTransform | None:
        """What writes the rows of both from one FFT, if they differ only in what follows it."""
        is_alike = (
            isinstance(self._transform, FusedTransform)
            and self._reduction.squared == other._reduction.squared
            and all(
                getattr(self.settings, name) == getattr(other.settings, name)
                for name in SpectrumSettings.__struct_fields__
            )
        )
        return (
            FusedTransform(self.settings, self._reduction, other._reduction) if is_alike else None
        )


class Energy(_Framed):
    """The root of each frame's power summed over all bins, 1e-5 at least. Threads may share one."""

    def __init__(self, settings: SpectrumSettings) -> None:
        every_bin = np.ones((1, settings.n_fft // 2 + 1))
        super().__init__(settings, tables.unscaled(squared=True, bank=every_bin))

    def write(self, audio: Audio, out: Floats, *, pad: float = 0.0) -> None:
        """As `Spectrogram.write`, but `out` is [frames or more]."""
        frames = self.frames(audio.size)
        check_row(out, (), frames)
        self._transform.write(audio, frames, out[None], pad)
        np.sqrt(np.maximum(out[:frames], _LEAST_POWER), out=out[:frames])

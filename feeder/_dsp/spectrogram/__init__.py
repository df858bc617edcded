"""Computes linear and mel spectrograms and frame energy, straight into the rows of a batch.

Most settings need only one call to the kernel (kernel.py). FFT sizes that it does not support go
through scipy.fft. Pre-emphasis and spectral subtraction are extra steps around either of the two.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from feeder._core.arrays import Audio, Floats
from feeder._core.once import once
from feeder._dsp import transforms, waveform
from feeder._dsp.arrays import NO_SCRATCH, PackedClips, Scratch, check_row, pack_clip, to_float
from feeder._dsp.spectrogram import filters, tables
from feeder._dsp.spectrogram.settings import MelSettings, SpectrumSettings
from feeder._dsp.spectrogram.tables import IntOrArray, Postprocessing

_ENERGY_POWER_FLOOR = 1e-10
_SCIPY_CHUNK_FRAMES = 64  # This many frames at a time stay within the processor's cache.


class _StftTransform:
    """The base class of `Spectrogram` and `Energy`, which compute values for each STFT frame."""

    def __init__(self, settings: SpectrumSettings, postprocessing: Postprocessing) -> None:
        self.settings = settings
        self._postprocessing = postprocessing
        self._framing = tables.make_frame_layout(settings)
        self._writer = _make_writer(settings, postprocessing)

    def frames(self, samples: IntOrArray) -> IntOrArray:
        """Return the number of frames in a clip of this many samples."""
        return tables.count_frames(samples, self._framing)

    def warm_up(self) -> None:
        """Compile the kernels or read them from the cache now, rather than in the first `write`."""
        _load_kernels()
        waveform.load_kernels()
        if self.settings.preemphasis:
            transforms.load_kernels()

    def _emphasised(self, packed: PackedClips, scratch: Scratch) -> PackedClips:
        """Return the clips after any pre-emphasis."""
        if not self.settings.preemphasis:
            return packed
        packed = waveform.float_copy(packed, scratch)
        transforms.preemphasise(packed, self.settings.preemphasis)
        return packed


class Spectrogram(_StftTransform):
    """Computes the linear or mel spectrogram of audio clips. Threads may share one."""

    def __init__(self, settings: SpectrumSettings | MelSettings) -> None:
        super().__init__(settings, tables.make_postprocessing(settings))
        self.bins = (
            settings.n_mels if isinstance(settings, MelSettings) else settings.n_fft // 2 + 1
        )

    def write(self, audio: Audio, out: Floats, *, pad: float = 0.0) -> None:
        """Write the frames of `audio` to the first columns of `out`, and `pad` to the others.

        `audio` is 1-D: int16, or float32 with full scale 1.0. `out` is C-contiguous float32
        [bins, frames or more].
        """
        check_row(out, (self.bins,), self.frames(audio.size))
        self.write_rows(pack_clip(audio), out[None], pad=pad)

    def write_rows(
        self, packed: PackedClips, out: Floats, *, pad: float = 0.0, scratch: Scratch = NO_SCRATCH
    ) -> None:
        """Do `write` for each clip and its row of `out`, in one native call where possible."""
        self._writer.write_rows(self._emphasised(packed, scratch), (out, pad))

    def paired_with(self, other: "Spectrogram") -> "FusedStftWriter | None":
        """Return a writer that computes both spectrograms from one FFT, if they can share it."""
        can_share = (
            isinstance(self._writer, FusedStftWriter)
            and not self.settings.preemphasis
            and self._postprocessing.squared == other._postprocessing.squared
            and all(
                getattr(self.settings, name) == getattr(other.settings, name)
                for name in SpectrumSettings.__struct_fields__
            )
        )
        if not can_share:
            return None
        return FusedStftWriter(self.settings, self._postprocessing, other._postprocessing)


class Energy(_StftTransform):
    """Computes the energy of each STFT frame of a clip. Threads may share one.

    The energy is the square root of the power summed over all bins, and is at least 1e-5.
    """

    def __init__(self, settings: SpectrumSettings) -> None:
        every_bin = np.ones((1, settings.n_fft // 2 + 1))
        super().__init__(settings, tables.without_log(squared=True, bank=every_bin))

    def write(self, audio: Audio, out: Floats, *, pad: float = 0.0) -> None:
        """Write as `Spectrogram.write` does, but to a 1-D `out` [frames or more]."""
        check_row(out, (), self.frames(audio.size))
        self.write_rows(pack_clip(audio), out[None], pad=pad)

    def write_rows(
        self, packed: PackedClips, out: Floats, *, pad: float = 0.0, scratch: Scratch = NO_SCRATCH
    ) -> None:
        """Do `write` for each clip and its row of `out`."""
        self._writer.write_rows(self._emphasised(packed, scratch), (out[:, None], pad))
        is_frame = np.arange(out.shape[1]) < self.frames(packed.lengths)[:, None]
        energy = np.sqrt(np.maximum(out[packed.rows], _ENERGY_POWER_FLOOR))
        out[packed.rows] = np.where(is_frame, energy, pad)


class _StftWriter(Protocol):
    """The interface of the classes that compute spectrograms into the rows of a padded array."""

    def write_rows(self, packed: PackedClips, output: tuple[Floats, float], /) -> None: ...


def _make_writer(settings: SpectrumSettings, postprocessing: Postprocessing) -> _StftWriter:
    """Choose the fastest writer. Mel settings are not read: `postprocessing` describes them."""
    stft = FusedStftWriter if tables.supports_fft_size(settings.n_fft) else _ScipyStftWriter
    if not settings.spectral_subtraction:
        return stft(settings, postprocessing)
    linear = stft(settings, tables.without_log(squared=False, bank=None))
    return _SpectralSubtractionWriter(linear, settings, postprocessing)


class FusedStftWriter:
    """Computes the spectrograms of a whole batch in one call to the native kernel.

    Given two `postprocessings`, it writes two spectrograms from each frame's FFT.
    """

    def __init__(self, settings: SpectrumSettings, *postprocessings: Postprocessing) -> None:
        framing = tables.make_frame_layout(settings)
        fft = tables.make_fft_plan(settings, framing, postprocessings)
        self._stft_tables = framing, fft
        self._mel_tables = [(tables.make_mel_bands(p.bank), p.scaling) for p in postprocessings]
        self._bins = [fft.bins if p.bank is None else len(p.bank) for p in postprocessings]
        self._local = _ThreadStftBuffers(framing, fft, any(p.bank is None for p in postprocessings))

    def write_rows(self, packed: PackedClips, *outputs: tuple[Floats, float]) -> None:
        """Write every clip. Each output is an array [rows, bins, width] and its padding value."""
        targets = []
        for (out, pad), bins, mel in zip(outputs, self._bins, self._mel_tables, strict=True):
            check_row(out, (len(out), bins), 0)
            targets.append((out, pad, *mel))
        write, buffers = _load_kernels().write_spectrograms, self._local.buffers
        packed.run_kernel(write, *self._stft_tables, buffers, targets[0], targets[-1], len(targets))


class _ThreadStftBuffers(threading.local):
    """Gives each thread its own scratch memory for the spectrogram kernel, on its first use."""

    def __init__(self, framing: tables.FrameLayout, fft: tables.FftPlan, is_linear: bool) -> None:
        self.buffers = tables.make_buffers(framing, fft, is_linear)


class _ClipStftWriter(ABC):
    """The base class of the spectrogram writers that work on one clip at a time."""

    def __init__(self, settings: SpectrumSettings) -> None:
        self._framing = tables.make_frame_layout(settings)

    def write_rows(self, packed: PackedClips, output: tuple[Floats, float], /) -> None:
        out, pad = output
        for audio, row in packed.clips():
            frames = tables.count_frames(len(audio), self._framing)
            check_row(out[row], out.shape[1:2], frames)
            self._write(audio, frames, out[row], pad)

    @abstractmethod
    def _write(self, audio: Audio, frames: int, out: Floats, pad: float) -> None: ...


class _ScipyStftWriter(_ClipStftWriter):
    """Computes a spectrogram with scipy.fft, for FFT sizes that the kernel does not support."""

    def __init__(self, settings: SpectrumSettings, postprocessing: Postprocessing) -> None:
        from scipy.fft import rfft  # It is slow to import, and seldom needed.

        super().__init__(settings)
        self._rfft = rfft
        self._settings = settings
        self._window = filters.window(settings).astype(np.float32)
        self._squared, bank, self._scaling = postprocessing
        self._bank = None if bank is None else bank.astype(np.float32)

    def _write(self, audio: Audio, frames: int, out: Floats, pad: float) -> None:
        samples = to_float(audio)
        if frames:
            framed = self._frame(samples)
            for start in range(0, frames, _SCIPY_CHUNK_FRAMES):
                chunk = slice(start, min(start + _SCIPY_CHUNK_FRAMES, frames))
                out[:, chunk] = self._analyse(framed[chunk])
        _load_kernels().finish_rows(out, frames, pad, self._scaling)

    def _frame(self, samples: Floats) -> Floats:
        """Return [frames, n_fft], as a view of the padded clip."""
        settings = self._settings
        samples = np.pad(samples, settings.silence_samples)
        samples = np.pad(
            samples, (settings.edge_samples, settings.end_samples), mode=settings.pad_mode
        )
        return sliding_window_view(samples, settings.n_fft)[:: settings.hop_length]

    def _analyse(self, framed: Floats) -> Floats:
        """Return [bins, frames], before the logarithm."""
        spectrum = self._rfft(framed * self._window).T
        power = spectrum.real**2 + spectrum.imag**2 + self._settings.power_offset
        power = np.maximum(power, self._settings.power_floor)
        values: Floats = power if self._squared else np.sqrt(power)
        return values if self._bank is None else self._bank @ values


class _SpectralSubtractionWriter(_ClipStftWriter):
    """Computes a spectrogram in which a fraction of each bin's mean magnitude is subtracted.

    The mean needs the whole clip's magnitudes first, so this cannot be part of the kernel.
    """

    def __init__(
        self, linear: _StftWriter, settings: SpectrumSettings, postprocessing: Postprocessing
    ) -> None:
        from scipy.sparse import csr_array  # Unlike BLAS, it starts no threads of its own.

        super().__init__(settings)
        self._linear = linear
        self._bins = settings.n_fft // 2 + 1
        self._fraction = settings.spectral_subtraction
        self._squared, bank, self._scaling = postprocessing
        self._bank = None if bank is None else csr_array(bank.astype(np.float32))

    def _write(self, audio: Audio, frames: int, out: Floats, pad: float) -> None:
        values = np.empty((self._bins, frames), np.float32)
        self._linear.write_rows(pack_clip(audio), (values[None], pad))
        if frames:
            values -= self._fraction * values.mean(axis=1, keepdims=True)
            np.maximum(values, 0, out=values)
            if self._squared:
                values *= values
            out[:, :frames] = values if self._bank is None else self._bank @ values
        _load_kernels().finish_rows(out, frames, pad, self._scaling)


class _SpectrogramKernels(NamedTuple):
    """The compiled functions of the spectrogram's kernel.py."""

    write_spectrograms: Callable[..., bool]
    finish_rows: Callable[..., None]


@once
def _load_kernels() -> _SpectrogramKernels:
    """Compile the kernels or read them from the cache. Numba is not imported until now."""
    from feeder._dsp.spectrogram import kernel
    from feeder._jit.compiler import compile_kernel

    return _SpectrogramKernels(
        compile_kernel(kernel.write_spectrograms), compile_kernel(kernel.finish_rows)
    )

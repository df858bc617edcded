"""Linear and mel spectrograms and frame energy, written straight into a batch row."""

import numpy as np

from feeder._dsp import kernel
from feeder._dsp.arrays import Audio, Floats, Packed, check_row
from feeder._dsp.kernel import tables
from feeder._dsp.settings import MelSettings, SpectrumSettings
from feeder._dsp.transforms import FusedTransform, make_transform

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

    def write_rows(self, packed: Packed, out: Floats, *, pad: float = 0.0) -> None:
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

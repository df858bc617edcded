"""Linear and mel spectrograms and frame energy, written straight into a batch row."""

from typing import overload

import numpy as np

from feeder._dsp import kernel
from feeder._dsp.arrays import Audio, Floats, Ints, Packed, check_row
from feeder._dsp.kernel import tables
from feeder._dsp.settings import MelSettings, SpectrumSettings
from feeder._dsp.transforms import FusedTransform, make_transform

_LEAST_POWER = 1e-10


class _Framed:
    """Something that is computed for each frame of an STFT."""

    def __init__(self, settings: SpectrumSettings, reduction: tables.Reduction) -> None:
        self.settings = settings
        # What the ends add to a clip, less what the first frame takes beyond one hop.
        self._extra_samples = (
            (2 * settings.silence_samples + settings.edge_samples + settings.end_samples)
            - (settings.n_fft - settings.hop_length)
            - (settings.hop_length if settings.drop_last_frame else 0)
        )
        self._transform = make_transform(settings, reduction)

    @overload
    def frames(self, samples: int) -> int: ...
    @overload
    def frames(self, samples: Ints) -> Ints: ...
    def frames(self, samples: int | Ints) -> int | Ints:
        """How many frames a clip of this many samples has. An empty clip has none."""
        frames = (samples + self._extra_samples) // self.settings.hop_length
        if self.settings.frame_multiple > 1:
            frames -= frames % self.settings.frame_multiple
        return frames * ((frames > 0) & (samples > 0))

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
        spans = packed.spans(self.frames(packed.lengths), out, (self.bins,))
        if isinstance(self._transform, FusedTransform):
            stacked = out.reshape(len(out) * self.bins, out.shape[2])
            self._transform.write_spans(packed.samples, spans, self.bins, stacked, pad)
            return
        for clip, row in packed.clips():
            self.write(clip, out[row], pad=pad)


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

"""TODO."""

from feeder._core.arrays import Audio, Floats
from feeder._dsp import pitch
from feeder._dsp.settings import SpectrumSettings
from feeder._dsp.spectrogram import Spectrogram
from feeder._features.base import Feature
from feeder._features.kinds.spectrogram import StftFeature


class PitchFeature(StftFeature):
    """In Hz, at the centre of each frame."""

    store_tag = "FramePitch"

    def __init__(
        self,
        samples: Feature,
        spectrum: SpectrumSettings,
        tracking: pitch.PitchSettings,
        fill: bool,
    ) -> None:
        super().__init__(samples, Spectrogram(spectrum))
        self.settings = (spectrum, tracking, fill)
        self._tracking = tracking
        self._fill_unvoiced = fill

    def fill(self, audio: Audio, row: Floats, pad: float) -> None:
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

    def warm_up(self) -> None:
        pitch.warm(self._tracking)

"""TODO."""

import numpy as np

from feeder._core.arrays import Audio, Floats, Ints
from feeder._dsp.arrays import PackedClips
from feeder._dsp.waveform import write_waveform, write_waveforms
from feeder._features.base import Output, SignalFeature
from feeder._features.examples import Example


class WaveformFeature(SignalFeature):
    store_tag = "Waveform"

    def frames(self, samples: Ints) -> Ints:
        return samples

    def fill(self, audio: Audio, row: Floats, pad: float) -> None:
        write_waveform(audio, row, pad=pad)

    def fill_rows(self, packed: PackedClips, output: Output) -> None:
        write_waveforms(packed, *output)

    def get_slice(self, example: Example, start: int, stop: int) -> Floats:
        return self.from_audio(self.samples.get_slice(example, start, stop))

    def preload(self, example: Example, span: tuple[int, int] | None = None) -> None:
        self.samples.preload(example, span)

    def warm_up(self) -> None:
        write_waveform(np.zeros(1, np.int16), np.empty(1, np.float32))

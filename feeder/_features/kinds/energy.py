"""TODO."""

from feeder._dsp.settings import SpectrumSettings
from feeder._dsp.spectrogram import Energy
from feeder._features.base import Feature
from feeder._features.kinds.spectrogram import StftFeature


class EnergyFeature(StftFeature):
    store_tag = "FrameEnergy"

    def __init__(self, samples: Feature, spectrum: SpectrumSettings) -> None:
        super().__init__(samples, Energy(spectrum))

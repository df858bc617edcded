"""The `noise` kind of field."""

from feeder._core.arrays import Floats
from feeder._core.errors import SettingsError
from feeder._dsp import transforms
from feeder._features.base import Feature
from feeder._features.examples import Examples
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.kinds.array import PlaceholderArray
from feeder._features.settings import (
    OutputSettings,
    PaddingSettings,
)
from feeder._features.spec import FingerprintRule


class NoiseSpec(FeatureSpec):
    """A `noise` field holds standard normal noise for Parallel WaveGAN, as float32 `[B, N]`.

    It needs `width_of`, because it has no length of its own.
    """

    kind = "noise"
    groups = (PaddingSettings, OutputSettings)
    fingerprint = FingerprintRule("Noise", (PaddingSettings, OutputSettings))
    has_own_length = False

    def validate(self) -> None:
        padding = self[PaddingSettings]
        if padding.width_of is None:
            raise SettingsError(
                f"{self.place}: noise needs `width_of`. Set it to the name of the field whose "
                "width the noise must have."
            )
        if padding.length_multiple > 1 or not self[OutputSettings].padded:
            raise SettingsError(
                f"{self.place}: noise has no length of its own. Remove `length_multiple` and "
                "`padded`."
            )

    def make_feature(self, graph: FeatureGraph) -> Feature:
        return NoiseFeature(self.name)


class NoiseFeature(PlaceholderArray):
    """Gives Gaussian noise of any shape, since its width is known only for a whole batch."""

    store_tag = "Noise"
    own_dependencies = ()

    def __init__(self, name: str) -> None:
        self._name = name

    def sample(self, examples: Examples, shape: tuple[int, ...]) -> Floats:
        return transforms.normal(examples.seeds(self._name), shape)

    def warm_up(self) -> None:
        transforms.load_kernels()

"""The `windows` kind of field."""

from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import DataError
from feeder._dsp.waveform import reflect_positions
from feeder._features.base import Feature
from feeder._features.examples import Example, Examples
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.settings import (
    OutputSettings,
    PaddingSettings,
    SourceFieldSettings,
)
from feeder._features.spec import FingerprintRule


class WindowSettings(Struct, frozen=True, kw_only=True):
    """The number, size, overlap and position of the windows of a `windows` field."""

    count: Annotated[int, Meta(ge=1, le=4096)] = 5
    """The number of windows for each clip."""
    frames: Annotated[int, Meta(ge=1, le=2**24)] = 64
    """The number of frames in each window."""
    overlap: Annotated[int, Meta(ge=0)] = 32
    """The number of frames that two neighbouring windows share."""
    position: Literal["center", "random"] = "center"
    """Whether the windows lie at the centre of the clip, or at a random position."""
    short_clips: Literal["reflect", "repeat"] = "reflect"
    """What happens to a clip that is too short for the windows. `"reflect"` extends it at both ends
    by reflection. With `"repeat"`, every window holds the start of the clip, followed by zeros."""

    def __post_init__(self) -> None:
        if self.overlap >= self.frames:
            raise ValueError(f"`overlap = {self.overlap}` must be below `frames = {self.frames}`")


class WindowsSpec(FeatureSpec):
    """A `windows` field holds overlapping windows of another field, for GE2E speaker encoders.

    Its shape is `[B * count, ..., frames]`. Window k of clip b is in row `b * count + k`, and the
    lengths have the same rows. The windows come from the whole clip, not from a crop.
    """

    kind = "windows"
    groups = (PaddingSettings, WindowSettings, OutputSettings, SourceFieldSettings)
    fingerprint = FingerprintRule(
        "Windows", (PaddingSettings, WindowSettings), (OutputSettings, SourceFieldSettings)
    )
    defaults: ClassVar = {"of": "mel"}

    @property
    def input_fields(self) -> tuple[str | None]:
        return (self[SourceFieldSettings].of,)

    def make_feature(self, graph: FeatureGraph) -> Feature:
        source = graph.input(self, "of", self[SourceFieldSettings].of)
        return WindowsFeature(self.name, source, self[WindowSettings])


class WindowsFeature(Feature):
    """Cuts overlapping windows from another feature. Its shape is [count, ..., frames]."""

    store_tag = "Windows"
    spreads_rows = True
    settings: WindowSettings

    def __init__(self, name: str, source: Feature, settings: WindowSettings) -> None:
        self.inputs = (source,)
        self.settings = settings
        self.is_random = settings.position == "random"
        self.dtype = source.dtype
        inner = source.inner_shape
        self.inner_shape = None if inner is None else (settings.count, *inner)
        self._name = name
        stride = settings.frames - settings.overlap
        self._indices = stride * np.arange(settings.count)[:, None] + np.arange(settings.frames)

    def lengths(self, examples: Examples) -> Ints:
        given = self.inputs[0].lengths(examples)
        return np.where(given > 0, self.settings.frames, given)

    def compute(self, example: Example) -> NDArray[Any]:
        values, settings = self.inputs[0].get_series(example), self.settings
        length = values.shape[-1]
        if not length:
            raise DataError(f"It is too short for one frame of `{self._name}`.")
        spare = length - int(self._indices[-1, -1]) - 1
        if spare < 0 and settings.short_clips == "repeat":
            windows = np.zeros((settings.count, *values.shape[:-1], settings.frames), values.dtype)
            windows[..., :length] = values[..., : settings.frames]
            return windows
        if spare < 0:
            start = -(-spare // 2)
        elif self.is_random and example.in_epoch:
            start = int(example.generator(self._name).integers(spare + 1))
        else:
            start = spare // 2
        return np.moveaxis(values[..., reflect_positions(self._indices + start, length)], -2, 0)

"""Crops the same span of time from fields of any sample rate and hop length."""

import functools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints, Mask
from feeder._core.errors import SettingsError
from feeder._features.base import Feature
from feeder._features.examples import BatchRng
from feeder._sampling.rng import RngPurpose

ShortClips = Literal["keep", "pad", "reflect", "skip"]


class FieldToCrop(NamedTuple):
    """A field to be cropped: its feature, the source that is cut, and the context to keep."""

    feature: Feature
    source: Feature  # the feature itself, or the samples that it is computed from
    context: int


class Cropper:
    """Chooses a crop for each example that covers the same span of time in all of its fields.

    Crops start and end on a `grid` of samples, on which every field has a frame boundary.
    """

    def __init__(
        self,
        fields: Mapping[str, FieldToCrop],
        samples: int | None,
        frames: tuple[int, int] | None,
        short_clips: ShortClips,
        place: str,
        only_pads: bool,
    ) -> None:
        if not fields:
            raise SettingsError(
                f"{place}: a crop needs a field whose time axis follows the audio, such as a "
                "waveform or a spectrogram, and the stream has none. Add such a field, give an "
                "array its `sample_rate` and `hop_length`, or remove the crop."
            )
        self.short_clips = short_clips
        self._only_pads = only_pads
        self.sample_rate = next(iter(fields.values())).feature.sample_rate or 1
        self.grid = math.lcm(*(self._hop(field.feature).numerator for field in fields.values()))
        if samples and samples % self.grid:
            raise SettingsError(
                f"{place}: `crop_samples = {samples}` is not a whole number of frames. "
                f"Use a multiple of the hop length, {self.grid}."
            )
        self._steps = (
            self._in_steps(frames, fields, place) if frames else ((samples or 0) // self.grid,) * 2
        )
        self.samples = self._steps[1] * self.grid
        # Fields that are cut from one feature are computed once, under the first one's name.
        firsts: dict[tuple[Feature, int], str] = {}
        self._same_as = {
            name: firsts.setdefault((field.source, field.context), name)
            for name, field in fields.items()
        }
        # Each field's number of positions in one step of the grid, and its context.
        self._fields = {
            name: (int(self.grid / self._hop(feature)), context)
            for (feature, context), name in firsts.items()
        }

    def cut(
        self, full_sizes: Mapping[str, Ints], rng: BatchRng | None
    ) -> dict[str, tuple[Ints, Ints]]:
        """The start and the size of the crop in each field, given the fields' full sizes."""
        fewest, most = self._steps
        if self._only_pads:
            return {
                name: (
                    0 * full_sizes[name],
                    np.maximum(full_sizes[name], most * self._fields[other][0]),
                )
                for name, other in self._same_as.items()
                if name in full_sizes
            }
        steps: int | Ints = most
        if rng and fewest < most:
            extra = rng.per_step(RngPurpose.CROP_LENGTH) % (most - fewest + 1)
            steps = fewest + extra.view(np.int64)
        first, last = self._starts(full_sizes, steps)
        choices = np.maximum(last + (1 - first), 1).view(np.uint64)
        offset = (rng.per_row(RngPurpose.CROP_START) % choices).view(np.int64) if rng else 0 * last
        start = first + offset
        if last.min() < first:
            centred = (first + last + 1) // 2
            placed = centred if self.short_clips == "reflect" else np.maximum(centred, 0)
            start = np.where(last < first, placed, start)
        spans = {}
        for name, (stride, _) in self._fields.items():
            lengths = 0 * start + steps * stride
            if self.short_clips == "keep":
                lengths = np.minimum(lengths, full_sizes[name] - start * stride)
            spans[name] = (start * stride, lengths)
        return {name: spans[other] for name, other in self._same_as.items()}

    def seconds(self, whole: NDArray[np.float64]) -> NDArray[np.float64]:
        """The most audio that each clip adds to a batch."""
        most = self.samples / self.sample_rate
        return np.minimum(whole, most) if self.short_clips == "keep" else np.full_like(whole, most)

    def longest(self, name: str) -> int:
        """The size of the longest crop in a field's source."""
        return self._steps[1] * self._fields[self._same_as[name]][0]

    def too_short(self, full_sizes: Mapping[str, Ints]) -> Mask:
        first, last = self._starts(full_sizes, self._steps[1])
        return last < first

    def _in_steps(
        self, frames: tuple[int, int], fields: Mapping[str, FieldToCrop], place: str
    ) -> tuple[int, int]:
        """Convert frames of the first field that has frames to steps of the grid."""
        name = min(fields, key=lambda name: fields[name].feature.hop_length == 1)
        per_step = int(self.grid / self._hop(fields[name].feature))
        fewest, most = -(-frames[0] // per_step), frames[1] // per_step
        if fewest > most:
            raise SettingsError(
                f"{place}: the fields share a frame boundary only every {per_step} frames of "
                f"`{name}`. Make `crop_frames` a multiple of that number."
            )
        return fewest, most

    def _starts(self, full_sizes: Mapping[str, Ints], steps: int | Ints) -> tuple[int, Ints]:
        """The first and the last step at which all fields have room, with their context."""
        first = max(-(-context // stride) for stride, context in self._fields.values())
        ends = [
            (full_sizes[n] - context) // stride for n, (stride, context) in self._fields.items()
        ]
        return first, functools.reduce(np.minimum, ends) - steps

    def _hop(self, feature: Feature) -> Fraction:
        return Fraction(feature.hop_length * self.sample_rate, feature.sample_rate or 1)

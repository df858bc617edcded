"""One stretch of time, cut from fields of any rate and hop."""

import functools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints, Mask
from feeder._core.errors import SettingsError
from feeder._dsp.waveform import reflected
from feeder._features.base import Feature
from feeder._features.examples import BatchRng, Example
from feeder._sampling.rng import Purpose

ShortClips = Literal["keep", "pad", "reflect", "skip"]


class CropInput(NamedTuple):
    """How a field takes part in a crop."""

    feature: Feature
    source: Feature  # the track itself, or the samples that it is computed from
    context: int


class Cropper:
    """Crops start and end on a `grid` of samples, on which every field has a frame boundary."""

    def __init__(
        self,
        fields: Mapping[str, CropInput],
        samples: int | None,
        frames: tuple[int, int] | None,
        short_clips: ShortClips,
        place: str,
        only_lengthens: bool,
    ) -> None:
        if not fields:
            raise SettingsError(
                f"{place}: a crop needs a field that runs along the audio, and the stream has "
                "none. Add one, give an array its `sample_rate` and `hop_length`, or remove the "
                "crop."
            )
        self.short_clips = short_clips
        self._only_lengthens = only_lengthens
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
        # Fields that are cut from one track are worked out once, under the first one's name.
        firsts: dict[tuple[Feature, int], str] = {}
        self._like = {
            name: firsts.setdefault((field.source, field.context), name)
            for name, field in fields.items()
        }
        # Its positions for one step of the grid, and its context.
        self._fields = {
            name: (int(self.grid / self._hop(feature)), context)
            for (feature, context), name in firsts.items()
        }

    def cut(self, wholes: Mapping[str, Ints], rng: BatchRng | None) -> dict[str, tuple[Ints, Ints]]:
        """Each field's starts and lengths, given its whole lengths."""
        fewest, most = self._steps
        if self._only_lengthens:
            return {
                name: (0 * wholes[name], np.maximum(wholes[name], most * self._fields[like][0]))
                for name, like in self._like.items()
                if name in wholes
            }
        steps: int | Ints = most
        if rng and fewest < most:
            steps = fewest + (rng.per_step(Purpose.CROP_LENGTH) % (most - fewest + 1)).view(
                np.int64
            )
        first, last = self._starts(wholes, steps)
        choices = np.maximum(last + (1 - first), 1).view(np.uint64)
        start = first + (
            (rng.per_row(Purpose.CROP_START) % choices).view(np.int64) if rng else 0 * last
        )
        if last.min() < first:
            centred = (first + last + 1) // 2
            placed = centred if self.short_clips == "reflect" else np.maximum(centred, 0)
            start = np.where(last < first, placed, start)
        cuts = {}
        for name, (stride, _) in self._fields.items():
            lengths = 0 * start + steps * stride
            if self.short_clips == "keep":
                lengths = np.minimum(lengths, wholes[name] - start * stride)
            cuts[name] = (start * stride, lengths)
        return {name: cuts[like] for name, like in self._like.items()}

    def seconds(self, whole: NDArray[np.float64]) -> NDArray[np.float64]:
        """The most that each clip adds to a batch."""
        most = self.samples / self.sample_rate
        return np.minimum(whole, most) if self.short_clips == "keep" else np.full_like(whole, most)

    def too_short(self, wholes: Mapping[str, Ints]) -> Mask:
        first, last = self._starts(wholes, self._steps[1])
        return last < first

    def _in_steps(
        self, frames: tuple[int, int], fields: Mapping[str, CropInput], place: str
    ) -> tuple[int, int]:
        """From frames of the first field that has any. Another rate or hop widens the grid."""
        name = min(fields, key=lambda name: fields[name].feature.hop_length == 1)
        per_step = int(self.grid / self._hop(fields[name].feature))
        fewest, most = -(-frames[0] // per_step), frames[1] // per_step
        if fewest > most:
            raise SettingsError(
                f"{place}: the fields share a frame boundary only every {per_step} frames of "
                f"`{name}`. Make `crop_frames` a multiple of that."
            )
        return fewest, most

    def _starts(self, wholes: Mapping[str, Ints], steps: int | Ints) -> tuple[int, Ints]:
        """The first and the last step at which all fields have room, with their context."""
        first = max(-(-context // stride) for stride, context in self._fields.values())
        ends = [(wholes[n] - context) // stride for n, (stride, context) in self._fields.items()]
        return first, functools.reduce(np.minimum, ends) - steps

    def _hop(self, feature: Feature) -> Fraction:
        return Fraction(feature.hop_length * self.sample_rate, feature.sample_rate or 1)


def padded_slice(
    feature: Feature,
    example: Example,
    start: int,
    stop: int,
    length: int,
    fill: float | None,
    dtype: np.dtype[Any] | None = None,
) -> NDArray[Any]:
    """[start, stop) of a track of this `length`: past its ends `fill`, or its mirror image.

    `dtype` is for a `fill` that the track's own type may not hold.
    """
    if start >= 0 and stop <= length:
        return feature.get_slice(example, start, stop)
    whole = feature.get(example)
    if fill is None:
        return whole[..., reflected(np.arange(start, stop), length)]
    values = np.full(
        (*whole.shape[:-1], stop - start), fill, whole.dtype if dtype is None else dtype
    )
    first, last = max(start, 0), min(stop, length)
    values[..., first - start : last - start] = whole[..., first:last]
    return values

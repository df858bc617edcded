"""The transforms that can be applied to a clip's audio before fields are computed from it."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from feeder._core.arrays import Doubles, Mask, UInt64s
from feeder._core.settings import Pair, SettingsTable, only_key
from feeder._dsp import mixing, transforms
from feeder._dsp.arrays import PackedClips, Scratch, pack_clip
from feeder._dsp.resampling import change_speed
from feeder._features.examples import Chunk, blaming
from feeder._features.related import RelatedAudio
from feeder._functions.calls import call_transform
from feeder._functions.function import Call, UserFunction
from feeder._sampling.rng import top_bits

_Size = Annotated[int, Meta(ge=1, le=2**20)]
_Decibels = Annotated[float, Meta(ge=-200, le=200)]
_Factor = Annotated[float, Meta(ge=0.25, le=4)]


class _Draws(NamedTuple):
    """The random numbers of one transform, for each of some clips."""

    seeds: UInt64s
    # Each generator's second number. The first has decided whether the transform is applied.
    fractions: Doubles

    def sample(self, value: float | tuple[float, ...]) -> Doubles:
        """The value itself, or a random one if it is a range."""
        low, high = sorted(value) if isinstance(value, tuple) else (value, value)
        return low + (high - low) * self.fractions


class _TransformSettings(Struct, frozen=True, kw_only=True):
    """The base of the transforms. A setting that is given as a range makes one random."""

    keeps_length: ClassVar[bool] = True

    @property
    def is_random(self) -> bool:
        return any(isinstance(getattr(self, name), tuple) for name in self.__struct_fields__)


class Trim(_TransformSettings, frozen=True, kw_only=True):
    """The `trim` transform cuts silence from both ends of the audio, as librosa does."""

    keeps_length = False
    top_db: Annotated[float, Meta(gt=0)] = 60
    """A frame counts as silence if it is this many decibels below the loudest frame."""
    frame_length: _Size = 2048
    """The number of samples in each frame whose loudness is measured."""
    hop_length: _Size = 512
    """The number of samples from one frame to the next."""

    def apply(self, clips: PackedClips, draws: _Draws, scratch: Scratch) -> list[PackedClips]:
        return [transforms.trim(clips, self.top_db, self.frame_length, self.hop_length)]


class Gain(_TransformSettings, frozen=True, kw_only=True):
    """The `gain` transform changes the level of the audio, or normalises its peak."""

    peak: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    """First scales the audio so that its largest absolute value is this number."""
    scale: Annotated[float, Meta(ge=-1e6, le=1e6)] = 1
    """Multiplies the audio by this number."""
    db: _Decibels | Pair[_Decibels] = 0
    """Changes the level by this many decibels."""

    def apply(self, clips: PackedClips, draws: _Draws, scratch: Scratch) -> list[PackedClips]:
        gains = (self.peak or 1) * self.scale * 10 ** (draws.sample(self.db) / 20)
        transforms.scale(clips, gains, normalises_peak=bool(self.peak))
        return [clips]


class Preemphasis(_TransformSettings, frozen=True, kw_only=True):
    """The `preemphasis` transform boosts high frequencies with a first-order filter."""

    coefficient: Annotated[float, Meta(ge=0, le=1)] = 0.97
    """Each sample becomes `x[n] - coefficient * x[n - 1]`."""

    def apply(self, clips: PackedClips, draws: _Draws, scratch: Scratch) -> list[PackedClips]:
        transforms.preemphasise(clips, self.coefficient)
        return [clips]


class ChangeSpeed(_TransformSettings, frozen=True, kw_only=True):
    """The `speed` transform resamples the audio to change its speed, and so also its pitch."""

    keeps_length = False
    factor: _Factor | Pair[_Factor] = (0.9, 1.1)
    """The speed, where 1 leaves the audio unchanged."""

    def apply(self, clips: PackedClips, draws: _Draws, scratch: Scratch) -> list[PackedClips]:
        factors = zip(clips.clips(), draws.sample(self.factor).tolist(), strict=True)
        return [pack_clip(change_speed(clip, factor), row) for (clip, row), factor in factors]


class AddNoise(_TransformSettings, frozen=True, kw_only=True):
    """The `noise` transform adds white noise."""

    snr_db: _Decibels | Pair[_Decibels]
    """The signal-to-noise ratio in decibels, measured over the whole clip."""

    @property
    def is_random(self) -> bool:
        return True

    def apply(self, clips: PackedClips, draws: _Draws, scratch: Scratch) -> list[PackedClips]:
        ratios = 10 ** (-draws.sample(self.snr_db) / 20)
        used = 2 if isinstance(self.snr_db, tuple) else 1
        transforms.add_noise(clips, ratios, draws.seeds, used, scratch)
        return [clips]


class _RelatedTransform(_TransformSettings, frozen=True, kw_only=True, rename={"related": "from"}):
    """The base of the transforms that use the audio of a related clip."""

    reads_span: ClassVar[bool] = False  # whether it needs only as much of that as the clip lasts
    related: str
    """The name of the [related clip](#related-clips) to use."""

    @property
    def is_random(self) -> bool:
        return True


class MixNoise(_RelatedTransform, frozen=True, kw_only=True):
    """The `mix` transform adds a related clip as background noise.

    It takes a random segment of a longer recording, and repeats a shorter recording.
    """

    reads_span = True
    snr_db: _Decibels | Pair[_Decibels]
    """The signal-to-noise ratio in decibels, measured over the whole clip."""

    def combine(
        self, clips: PackedClips, noise: PackedClips, draws: _Draws, scratch: Scratch
    ) -> PackedClips:
        # Noise that is too short is repeated, from a random start.
        starts = top_bits(draws.seeds, 63) % np.maximum(noise.lengths, 1)
        starts[noise.lengths >= clips.lengths] = 0
        mixing.mix(clips, noise, 10 ** (-draws.sample(self.snr_db) / 20), starts)
        return clips


class Reverberate(_RelatedTransform, frozen=True, kw_only=True):
    """The `reverb` transform convolves the audio with a related clip, which is a room response.

    The result keeps the clip's length and RMS level. It is shifted back by the delay of the
    response's peak, so it stays aligned with the original.
    """

    def combine(
        self, clips: PackedClips, responses: PackedClips, draws: _Draws, scratch: Scratch
    ) -> PackedClips:
        return mixing.reverberate(clips, responses, scratch)


class UserTransform(_TransformSettings, frozen=True, kw_only=True):
    """The `function` transform calls your own function on the audio."""

    keeps_length = False
    function: str
    """The function, as `"module:name"`. It is called as
    `function(samples, sample_rate, generator)`, and returns the new samples."""
    arguments: dict[str, Any] | None = None
    """Additional keyword arguments for the function."""


_OwnAudioTransform = Trim | Gain | Preemphasis | ChangeSpeed | AddNoise
TRANSFORMS: dict[str, type[_OwnAudioTransform | MixNoise | Reverberate | UserTransform]] = {
    "trim": Trim,
    "gain": Gain,
    "preemphasis": Preemphasis,
    "speed": ChangeSpeed,
    "noise": AddNoise,
    "mix": MixNoise,
    "reverb": Reverberate,
    "function": UserTransform,
}


class CommonTransformSettings(Struct, frozen=True, kw_only=True):
    """The settings that every transform has: its kind, and how often it is applied."""

    kind: Literal["trim", "gain", "preemphasis", "speed", "noise", "mix", "reverb", "function"]
    """Which transform to apply."""
    probability: Annotated[float, Meta(ge=0, le=1)] = 1
    """The probability that the transform is applied to a clip."""


class AudioTransform:
    """One parsed entry of `transforms`, which can be applied to the audio of a chunk.

    A random transform is an augmentation, so `fetch` and `infer` skip it.
    """

    def __init__(self, values: object, folder: Path, place: str) -> None:
        kind = TRANSFORMS[
            SettingsTable(only_key(values, "kind"), place, CommonTransformSettings)
            .read(CommonTransformSettings)
            .kind
        ]
        table = SettingsTable(values, place, CommonTransformSettings, kind)
        self._common, self._operation = table.read(CommonTransformSettings), table.read(kind)
        # Part of the keys in the feature store, so its order must never change.
        self.identity = (self._common, self._operation)
        self.keeps_length = kind.keeps_length
        self.changes_speed = kind is ChangeSpeed
        self.can_slow_down = (
            isinstance(self._operation, ChangeSpeed) and np.min(self._operation.factor) < 1
        )
        self.related = self._operation if isinstance(self._operation, _RelatedTransform) else None
        self.code = None
        if isinstance(operation := self._operation, UserTransform):
            self.code = UserFunction(operation.function, operation.arguments, folder, "function")
        self._augments = self._common.probability < 1 or operation.is_random
        self.is_random = self._augments or self.code is not None

    def apply(
        self,
        parts: list[PackedClips],
        sample_rate: int,
        chunk: Chunk,
        purpose: str,
        related: RelatedAudio | None,
    ) -> list[PackedClips]:
        """Transform float32 clips. They may be changed in place."""
        examples, probability = chunk.examples, self._common.probability
        if self._augments and examples.rng is None:
            return parts
        seeds = examples.seeds(purpose)
        numbers = examples.cached((AudioTransform, purpose), lambda: transforms.uniform(seeds, 2))
        results = []
        if probability < 1:
            is_chosen = numbers[:, 0] < probability
            results, parts = _select(parts, ~is_chosen), _select(parts, is_chosen)
        if isinstance(self._operation, UserTransform):
            return results + self._call_function(parts, sample_rate, seeds)
        others = related.read(chunk) if related and parts else None
        for clips in parts:
            draws = _Draws(seeds[clips.rows], numbers[clips.rows, 1])
            if isinstance(self._operation, _RelatedTransform):
                assert others
                own = PackedClips(others.samples, others.spans[clips.rows - chunk.rows.start])
                results.append(self._operation.combine(clips, own, draws, chunk.scratch))
            else:
                results += self._operation.apply(clips, draws, chunk.scratch)
        return results

    def _call_function(
        self, parts: list[PackedClips], sample_rate: int, seeds: UInt64s
    ) -> list[PackedClips]:
        assert self.code is not None
        pairs = [each for clips in parts for each in clips.clips()]
        calls = [Call((clip, sample_rate, seeds.item(row))) for clip, row in pairs]
        results = self.code.run(call_transform, calls, lambda n: blaming(pairs[n][1]))
        return [pack_clip(clip, row) for clip, (_, row) in zip(results, pairs, strict=True)]


def _select(parts: list[PackedClips], rows: Mask) -> list[PackedClips]:
    selected = (clips.select(rows[clips.rows]) for clips in parts)
    return [clips for clips in selected if len(clips.spans)]

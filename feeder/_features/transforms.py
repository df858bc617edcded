"""The transforms that can be applied to a clip's audio before fields are computed from it."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.random import Generator

from feeder._core.arrays import Audio, Floats
from feeder._core.errors import DataError, SettingsError
from feeder._core.settings import Pair, SettingsTable, only_key
from feeder._core.user_code import UserCode
from feeder._dsp.arrays import to_float
from feeder._dsp.resampling import change_speed
from feeder._dsp.waveform import preemphasise, trim_bounds
from feeder._features.examples import Example

_Size = Annotated[int, Meta(ge=1, le=2**20)]
_Decibels = Annotated[float, Meta(ge=-200, le=200)]
_Factor = Annotated[float, Meta(ge=0.25, le=4)]


def _sample(value: float | tuple[float, ...], generator: Generator) -> float:
    """The value itself, or a random one if it is a range."""
    return generator.uniform(min(value), max(value)) if isinstance(value, tuple) else value


class _TransformSettings(Struct, frozen=True, kw_only=True):
    """The base of the transforms. A setting that is given as a range makes one random."""

    keeps_length: ClassVar[bool] = True

    @property
    def is_random(self) -> bool:
        return any(isinstance(getattr(self, name), tuple) for name in self.__struct_fields__)


class Trim(_TransformSettings, frozen=True, kw_only=True):
    """The transform that cuts silence from both ends of the audio."""

    keeps_length = False
    top_db: Annotated[float, Meta(gt=0)] = 60
    frame_length: _Size = 2048
    hop_length: _Size = 512

    def apply(self, audio: Floats, generator: Generator) -> Floats:
        start, stop = trim_bounds(audio, self.top_db, self.frame_length, self.hop_length)
        return audio[start:stop]


class Gain(_TransformSettings, frozen=True, kw_only=True):
    """The transform that scales the audio, or normalises its peak."""

    peak: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    scale: Annotated[float, Meta(ge=-1e6, le=1e6)] = 1
    db: _Decibels | Pair[_Decibels] = 0

    def apply(self, audio: Floats, generator: Generator) -> Floats:
        if self.peak and (peak := np.abs(audio).max(initial=0)):
            audio = audio / peak
        gain = (self.peak or 1) * self.scale * 10 ** (_sample(self.db, generator) / 20)
        return audio * np.float32(gain)


class Preemphasis(_TransformSettings, frozen=True, kw_only=True):
    """The transform that boosts high frequencies with a first-order filter."""

    coefficient: Annotated[float, Meta(ge=0, le=1)] = 0.97

    def apply(self, audio: Floats, generator: Generator) -> Floats:
        return preemphasise(audio, self.coefficient)


class ChangeSpeed(_TransformSettings, frozen=True, kw_only=True):
    """The transform that plays the audio faster or slower, which also changes its pitch."""

    keeps_length = False
    factor: _Factor | Pair[_Factor] = (0.9, 1.1)

    def apply(self, audio: Floats, generator: Generator) -> Floats:
        return change_speed(audio, _sample(self.factor, generator))


class AddNoise(_TransformSettings, frozen=True, kw_only=True):
    """The transform that adds white noise at a signal-to-noise ratio."""

    snr_db: _Decibels | Pair[_Decibels]

    @property
    def is_random(self) -> bool:
        return True

    def apply(self, audio: Floats, generator: Generator) -> Floats:
        ratio = 10 ** (-_sample(self.snr_db, generator) / 20)
        noise = generator.standard_normal(len(audio), np.float32)
        return audio + noise * np.float32(ratio * np.linalg.norm(audio) / np.linalg.norm(noise))


class UserTransform(_TransformSettings, frozen=True, kw_only=True):
    """The settings of the transform that calls a user's function on the audio."""

    keeps_length = False
    function: str
    arguments: dict[str, Any] | None = None


TRANSFORMS: dict[str, type[Trim | Gain | Preemphasis | ChangeSpeed | AddNoise | UserTransform]] = {
    "trim": Trim,
    "gain": Gain,
    "preemphasis": Preemphasis,
    "speed": ChangeSpeed,
    "noise": AddNoise,
    "function": UserTransform,
}


class CommonTransformSettings(Struct, frozen=True, kw_only=True):
    """The settings that every transform has: its kind, and how often it is applied."""

    kind: Literal["trim", "gain", "preemphasis", "speed", "noise", "function"]
    probability: Annotated[float, Meta(ge=0, le=1)] = 1


class AudioTransform:
    """One parsed entry of `transforms`, which can be applied to an example's audio.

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
        self.code = None
        if isinstance(operation := self._operation, UserTransform):
            self.code = UserCode(operation.function, operation.arguments, folder, "function")
        self._augments = self._common.probability < 1 or operation.is_random
        self.is_random = self._augments or self.code is not None

    def apply(self, audio: Audio, sample_rate: int, example: Example, purpose: str) -> Audio:
        if self._augments and not example.in_epoch:
            return audio
        generator = example.generator(purpose)
        if generator.random() >= self._common.probability:
            return audio
        if not isinstance(self._operation, UserTransform):
            return self._operation.apply(to_float(audio), generator)
        assert self.code is not None
        result = np.asarray(self.code.call(np.array(to_float(audio)), sample_rate, generator))
        if result.ndim != 1 or result.dtype.kind != "f":
            raise SettingsError(
                f"{self.code.reference} returned {result.dtype} {list(result.shape)}. "
                "A transform must return float samples in one dimension."
            )
        if not np.isfinite(result).all():
            raise DataError(f"{self.code.reference} returned samples that are not finite.")
        return np.ascontiguousarray(result, np.float32)

"""What can be done to a recording before fields are made from it."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.random import Generator

from feeder._core.arrays import Audio, Floats
from feeder._core.errors import DataError, SettingsError
from feeder._core.settings import Pair, SettingsTable, only
from feeder._core.user_code import UserCode
from feeder._dsp.arrays import to_float
from feeder._dsp.resampling import change_speed
from feeder._dsp.waveform import preemphasise, trim_bounds
from feeder._features.examples import Example

_Size = Annotated[int, Meta(ge=1, le=2**20)]
_Decibels = Annotated[float, Meta(ge=-200, le=200)]
_Factor = Annotated[float, Meta(ge=0.25, le=4)]


def _draw(value: float | tuple[float, ...], generator: Generator) -> float:
    return generator.uniform(min(value), max(value)) if isinstance(value, tuple) else value


class _Step(Struct, frozen=True, kw_only=True):
    keeps_length: ClassVar[bool] = True

    @property
    def is_random(self) -> bool:
        return any(isinstance(getattr(self, name), tuple) for name in self.__struct_fields__)


class Trim(_Step, frozen=True, kw_only=True):
    keeps_length = False
    top_db: Annotated[float, Meta(gt=0)] = 60
    frame_length: _Size = 2048
    hop_length: _Size = 512

    def apply(self, audio: Floats, generator: Generator) -> Floats:
        start, stop = trim_bounds(audio, self.top_db, self.frame_length, self.hop_length)
        return audio[start:stop]


class Gain(_Step, frozen=True, kw_only=True):
    peak: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    scale: Annotated[float, Meta(ge=-1e6, le=1e6)] = 1
    db: _Decibels | Pair[_Decibels] = 0

    def apply(self, audio: Floats, generator: Generator) -> Floats:
        if self.peak and (peak := np.abs(audio).max(initial=0)):
            audio = audio / peak
        gain = (self.peak or 1) * self.scale * 10 ** (_draw(self.db, generator) / 20)
        return audio * np.float32(gain)


class Preemphasis(_Step, frozen=True, kw_only=True):
    coefficient: Annotated[float, Meta(ge=0, le=1)] = 0.97

    def apply(self, audio: Floats, generator: Generator) -> Floats:
        return preemphasise(audio, self.coefficient)


class Speed(_Step, frozen=True, kw_only=True):
    keeps_length = False
    factor: _Factor | Pair[_Factor] = (0.9, 1.1)

    def apply(self, audio: Floats, generator: Generator) -> Floats:
        return change_speed(audio, _draw(self.factor, generator))


class Noise(_Step, frozen=True, kw_only=True):
    snr_db: _Decibels | Pair[_Decibels]

    @property
    def is_random(self) -> bool:
        return True

    def apply(self, audio: Floats, generator: Generator) -> Floats:
        ratio = 10 ** (-_draw(self.snr_db, generator) / 20)
        noise = generator.standard_normal(len(audio), np.float32)
        return audio + noise * np.float32(ratio * np.linalg.norm(audio) / np.linalg.norm(noise))


class Function(_Step, frozen=True, kw_only=True):
    keeps_length = False
    function: str
    arguments: dict[str, Any] | None = None


STEPS: dict[str, type[Trim | Gain | Preemphasis | Speed | Noise | Function]] = {
    "trim": Trim,
    "gain": Gain,
    "preemphasis": Preemphasis,
    "speed": Speed,
    "noise": Noise,
    "function": Function,
}


class Common(Struct, frozen=True, kw_only=True):
    kind: Literal["trim", "gain", "preemphasis", "speed", "noise", "function"]
    probability: Annotated[float, Meta(ge=0, le=1)] = 1


class AudioTransform:
    """One entry of `transforms`. A random one is an augmentation, which only epochs get."""

    def __init__(self, values: object, folder: Path, place: str) -> None:
        block = STEPS[SettingsTable(only(values, "kind"), place, Common).read(Common).kind]
        table = SettingsTable(values, place, Common, block)
        self._common, self._step = table.read(Common), table.read(block)
        self.identity = (self._common, self._step)
        self.keeps_length = block.keeps_length
        self.changes_speed = block is Speed
        self.code = None
        if isinstance(step := self._step, Function):
            self.code = UserCode(step.function, step.arguments, folder, "function")
        self._augments = self._common.probability < 1 or step.is_random
        self.is_random = self._augments or self.code is not None

    def apply(self, audio: Audio, sample_rate: int, example: Example, purpose: str) -> Audio:
        if self._augments and not example.in_epoch:
            return audio
        generator = example.generator(purpose)
        if generator.random() >= self._common.probability:
            return audio
        if not isinstance(self._step, Function):
            return self._step.apply(to_float(audio), generator)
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

"""SpecAugment's masks."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._dsp.resampling import Resampler
from feeder._wire.messages import DtypeName

_MaskCount = Annotated[int, Meta(ge=0, le=2**20)]


class MaskSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    time: _MaskCount = 2
    time_width: _MaskCount = 40
    time_share: Annotated[float, Meta(ge=0, le=1)] = 0.2
    frequency: _MaskCount = 2
    frequency_width: _MaskCount = 15
    value: float | None = None  # None: the clip's mean

    def apply(self, values: NDArray[Any], generator: np.random.Generator) -> None:
        """In place, on one clip's [..., bands, frames]."""
        value = values.mean(dtype=np.float32) if self.value is None else self.value
        widest = min(self.time_width, int(self.time_share * values.shape[-1]))
        axes = [(values, self.time, widest)]
        if values.ndim > 1:
            axes.append((values.swapaxes(-1, -2), self.frequency, self.frequency_width))
        for view, count, most in axes:
            size = view.shape[-1]
            for width in generator.integers(min(most, size) + 1, size=count):
                start = generator.integers(size - width + 1)
                view[..., start : start + width] = value


_Size = Annotated[int, Meta(ge=1, le=2**24)]


_Count = Annotated[int, Meta(ge=0, le=2**24)]


class PaddingSettings(Struct, frozen=True, kw_only=True):
    pad_value: float | str = 0
    pad_multiple: _Size = 1
    pad_extra: _Count = 0
    width_of: str | None = None
    width_scale: Annotated[float, Meta(gt=0, le=2**24)] = 1
    length_multiple: _Size = 1
    context: _Count = 0

    def width(self, longest: Ints) -> Ints:
        """Less the context."""
        width = longest + self.pad_extra
        width += -width % self.pad_multiple
        return (
            width if self.width_scale == 1 else np.rint(width * self.width_scale).astype(np.int64)
        )


class OutputSettings(Struct, frozen=True, kw_only=True):
    dtype: DtypeName | None = None
    lengths_dtype: Literal["int32", "int64"] = "int64"
    time_first: bool = False
    channel_axis: bool = False
    ragged: bool = False
    padded: bool = True
    hidden: bool = False
    crop: Literal["audio", "frames", "none"] | None = None
    min_length: _Size | None = None
    max_length: Annotated[int, Meta(ge=1)] | None = None
    masks: MaskSettings | None = None


class AveragingSettings(Struct, frozen=True, kw_only=True):
    per: str | None = None
    normalise: bool = False


SampleRate = Annotated[int, Meta(ge=1000, le=768_000)]


class AudioSettings(Struct, frozen=True, kw_only=True):
    transforms: tuple[Any, ...] | None = None  # None: the stream's
    resampler: Resampler = "soxr"
    audio_column: str | None = None


class CorpusArraySettings(Struct, frozen=True, kw_only=True):
    array: str | None = None


class SourceFieldSettings(Struct, frozen=True, kw_only=True):
    of: str | None = None


class LengthMatchSettings(Struct, frozen=True, kw_only=True):
    length_of: str | None = None


class StoreSettings(Struct, frozen=True, kw_only=True):
    store: bool = False

"""The groups of settings that several kinds of field share.

Fingerprints hash each group by itself, so a setting must not move to another group.
"""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints, UInt64s
from feeder._dsp.resampling import Resampler
from feeder._dsp.transforms import MaskLimits, apply_masks
from feeder._wire.messages import DtypeName

_MaskCount = Annotated[int, Meta(ge=0, le=2**20)]
_Size = Annotated[int, Meta(ge=1, le=2**24)]
_Count = Annotated[int, Meta(ge=0, le=2**24)]
SampleRate = Annotated[int, Meta(ge=1000, le=768_000)]


class PaddingSettings(Struct, frozen=True, kw_only=True):
    """The settings that decide how wide a field is in a batch, and what pads it."""

    pad_value: float | str = 0
    pad_multiple: _Size = 1
    pad_extra: _Count = 0
    width_of: str | None = None
    width_scale: Annotated[float, Meta(gt=0, le=2**24)] = 1
    length_multiple: _Size = 1
    context: _Count = 0
    pad_side: Literal["right", "left"] = "right"

    def width(self, longest: Ints) -> Ints:
        """The padded width for each longest row, not counting the context."""
        width = longest + self.pad_extra
        width += -width % self.pad_multiple
        return (
            width if self.width_scale == 1 else np.rint(width * self.width_scale).astype(np.int64)
        )


class MaskSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of SpecAugment's time and frequency masks."""

    time: _MaskCount = 2
    time_width: _MaskCount = 40
    time_share: Annotated[float, Meta(ge=0, le=1)] = 0.2
    frequency: _MaskCount = 2
    frequency_width: _MaskCount = 15
    value: float | None = None  # None: the clip's mean

    def apply(self, rows: NDArray[Any], lengths: Ints, seeds: UInt64s) -> None:
        """Mask a batch's values, of shape [rows, ..., bands, frames], in place."""
        time = MaskLimits(self.time, self.time_width, self.time_share)
        frequency = MaskLimits(self.frequency, self.frequency_width)
        apply_masks(rows, lengths, seeds, time, frequency, self.value)


class OutputSettings(Struct, frozen=True, kw_only=True):
    """The settings for how a field appears in a batch: its type, axes, crop and limits."""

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
    """The settings that average a frame-level field over each token, or normalise it."""

    per: str | None = None
    normalise: bool = False


class AudioSettings(Struct, frozen=True, kw_only=True):
    """The settings that choose a field's audio: its file, transforms and resampler."""

    transforms: tuple[Any, ...] | None = None  # None: the stream's
    resampler: Resampler = "soxr"
    audio_column: str | None = None


class CorpusArraySettings(Struct, frozen=True, kw_only=True):
    """The `array` setting, which names an array of the corpus to serve in a field."""

    array: str | None = None


class SourceFieldSettings(Struct, frozen=True, kw_only=True):
    """The `of` setting, which names the field that this field is computed from."""

    of: str | None = None


class LengthMatchSettings(Struct, frozen=True, kw_only=True):
    """The `length_of` setting, which names a field whose length this field must have."""

    length_of: str | None = None


class StoreSettings(Struct, frozen=True, kw_only=True):
    """The `store` setting, which keeps a field's values in the feature store."""

    store: bool = False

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
    """The value of the padding. For tokens, it may be a symbol."""
    pad_multiple: _Size = 1
    """Rounds the padded width up to a multiple of this number. Batches then have fewer different
    shapes, which helps `torch.compile`. `batch_seconds` does not count this padding."""
    pad_extra: _Count = 0
    """Adds this many positions to the longest row's length, before `pad_multiple` rounds it up.
    GPT-SoVITS needs this. `batch_seconds` does not count this padding."""
    width_of: str | None = None
    """Takes the padded width from the longest row of this other field. Rows that are longer than
    the width are cut. Parallel WaveGAN and GPT-SoVITS v3 need this."""
    width_scale: Annotated[float, Meta(gt=0, le=2**24)] = 1
    """Multiplies the padded width by this number, after `pad_extra` and `pad_multiple`. With
    `width_of`, it converts between two frame rates. `batch_seconds` does not count this padding."""
    length_multiple: _Size = 1
    """Cuts the end of each row, so that its length is a multiple of this number. Glow-TTS needs
    this."""
    context: _Count = 0
    """Adds this many frames at both ends of each row, as Parallel WaveGAN needs. Around a crop,
    they are the clip's own frames, and elsewhere they are `pad_value`. The lengths do not count
    them."""
    pad_side: Literal["right", "left"] = "right"
    """`"left"` puts the padding before the values, as a language model needs for generation."""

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
    """The number of time masks."""
    time_width: _MaskCount = 40
    """The largest width of a time mask, in frames."""
    time_share: Annotated[float, Meta(ge=0, le=1)] = 0.2
    """The largest width of a time mask, as a fraction of the clip's length."""
    frequency: _MaskCount = 2
    """The number of frequency masks."""
    frequency_width: _MaskCount = 15
    """The largest width of a frequency mask, in bands."""
    value: float | None = None
    """The value of the masked positions. By default, it is the mean of the clip's values."""

    def apply(self, rows: NDArray[Any], lengths: Ints, seeds: UInt64s) -> None:
        """Mask a batch's values, of shape [rows, ..., bands, frames], in place."""
        time = MaskLimits(self.time, self.time_width, self.time_share)
        frequency = MaskLimits(self.frequency, self.frequency_width)
        apply_masks(rows, lengths, seeds, time, frequency, self.value)


class OutputSettings(Struct, frozen=True, kw_only=True):
    """The settings for how a field appears in a batch: its type, axes, crop and limits."""

    dtype: DtypeName | None = None
    """Converts the values to this type. An integer that does not fit in the type is an error. By
    default, the values keep their type."""
    lengths_dtype: Literal["int32", "int64"] = "int64"
    """The type of the field's `<name>_lengths`."""
    time_first: bool = False
    """Swaps the last two axes, so that `[B, bins, T]` becomes `[B, T, bins]`."""
    channel_axis: bool = False
    """Adds an axis of size 1 after the batch axis."""
    ragged: bool = False
    """Returns a list of unpadded arrays instead of one padded array."""
    padded: bool = True
    """With `false`, the values are stacked without padding, and the field has no lengths. Use it
    for values that have the same shape for all clips, such as embeddings, numbers or strings."""
    hidden: bool = False
    """Keeps the field out of the batch. Other fields can still be computed from it, and its length
    limits still leave out clips. A hidden field is cropped only if another field names it in
    `width_of`."""
    crop: Literal["audio", "frames", "none"] | None = None
    """How the field is cut when the stream has [crops](#crops). `"audio"` computes the field from
    the cropped samples, as HiFi-GAN does. `"frames"` cuts the crop from the frames of the whole
    clip. `"none"` keeps the whole clip. By default, it is `"frames"` for a field with `array` or
    `context`, and otherwise `"audio"`."""
    min_length: _Size | None = None
    """Leaves out the clips whose length in this field is below this number. The length includes
    start, end and blank tokens. It comes from the index, so it is the length before any crop or
    `trim`."""
    max_length: Annotated[int, Meta(ge=1)] | None = None
    """Leaves out the clips whose length in this field is above this number. The length is counted
    as for `min_length`."""
    masks: MaskSettings | None = None
    """Applies [SpecAugment](#specaugment-masks) to the field."""


class AveragingSettings(Struct, frozen=True, kw_only=True):
    """The settings that average a frame-level field over each token, or normalise it."""

    per: str | None = None
    """The name of a field of durations. The values are then averaged over each token's frames, and
    have the shape `[B, L]`. For pitch, frames with the value 0 are not counted."""
    normalise: bool = False
    """Divides the values by the mean of the clip's nonzero values."""


class AudioSettings(Struct, frozen=True, kw_only=True):
    """The settings that choose a field's audio: its file, transforms and resampler."""

    transforms: tuple[Any, ...] | None = None
    """The field's own [transforms](#transforms), which replace those of the stream. For example,
    `[]` gives a clean target beside a noisy input."""
    resampler: Resampler = "soxr"
    """The [resampler](mel-presets.md#resamplers) for audio at another rate. `"soxr"` is soxr's HQ
    mode. `"ffmpeg"` and `"torchaudio"` reproduce the default resamplers of those tools."""
    audio_column: str | None = None
    """Reads the audio from the file that this column names, instead of the clip's own audio. The
    path is relative to the manifest."""


class CorpusArraySettings(Struct, frozen=True, kw_only=True):
    """The `array` setting, which names an array of the corpus to serve in a field."""

    array: str | None = None
    """The name of an [array in the corpus](prepared-data.md). An `array` field returns that array,
    and uses the field's own name by default. The other kinds use the array for clips that have it,
    and compute the field for all other clips. A corpus is rejected if its metadata disagrees with
    the field's settings."""


class SourceFieldSettings(Struct, frozen=True, kw_only=True):
    """The `of` setting, which names the field that this field is computed from."""

    of: str | None = None
    """The field from which this field is computed. A `waveform`, `spectrogram` or `mel` takes its
    samples from a `waveform`, `array` or `function` field, or by default from the clip's audio.
    `pitch`, `energy` and `durations` follow the frames of a spectrogram. `labels` and `mask` take
    their width, padding side, crop and `from` from the named field."""


class LengthMatchSettings(Struct, frozen=True, kw_only=True):
    """The `length_of` setting, which names a field whose length this field must have."""

    length_of: str | None = None
    """Cuts the values, or repeats their last frame, to match the length of this other field. If the
    lengths differ by more than 4 frames, the clip counts as unreadable."""


class StoreSettings(Struct, frozen=True, kw_only=True):
    """The `store` setting, which keeps a field's values in the feature store."""

    store: bool = False
    """Computes the values once, and keeps them in the [feature store](../guides/feature-store.md).
    `pitch` and `energy` store the value of each frame, so new durations do not require computing
    them again."""

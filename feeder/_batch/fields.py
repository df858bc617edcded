"""How a track's values stand in a batch: cropped, padded, laid out and typed."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._batch.crops import Cropped
from feeder._batch.items import Integers
from feeder._batch.masks import Masks
from feeder._batch.tracks.base import FromSamples, Noise, Track
from feeder._batch.tracks.windows import Windows
from feeder._errors import SettingsError
from feeder._wire.arrays import dtype_named
from feeder._wire.messages import DtypeName

_Size = Annotated[int, Meta(ge=1, le=2**24)]
_Count = Annotated[int, Meta(ge=0, le=2**24)]


class Padding(Struct, frozen=True, kw_only=True):
    pad_value: float | str = 0
    pad_multiple: _Size = 1
    pad_extra: _Count = 0
    width_of: str | None = None
    width_scale: Annotated[float, Meta(gt=0, le=2**24)] = 1
    length_multiple: _Size = 1
    context: _Count = 0

    def width(self, longest: Integers) -> Integers:
        """Less the context."""
        width = longest + self.pad_extra
        width += -width % self.pad_multiple
        return (
            width if self.width_scale == 1 else np.rint(width * self.width_scale).astype(np.int64)
        )


class Form(Struct, frozen=True, kw_only=True):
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
    masks: Masks | None = None


class PaddedField:
    """A track, padded along its last axis and served with `<name>_lengths`."""

    def __init__(
        self,
        name: str,
        track: Track,
        padding: Padding,
        form: Form,
        pad: float,
        by_audio: bool,
        joins_crop: bool,
    ) -> None:
        """With `by_audio`, the values are computed from a crop of the samples."""
        self.name = name
        self.track = track
        self.is_noise = isinstance(track, Noise)
        self.spreads_rows = isinstance(track, Windows)
        self.padding = padding
        self.form = form
        self.dtype = dtype_named(form.dtype) if form.dtype else track.dtype
        self.sample_rate, self.hop_length = track.sample_rate, track.hop_length
        self.pad = pad
        self._joins_crop = joins_crop
        self.computed = track if by_audio and isinstance(track, FromSamples) else None
        self.cut_from = self.computed.samples if self.computed else track
        # Whether the track's values can be made straight in the batch.
        self.is_direct = (
            self.dtype == track.dtype
            and not (form.time_first and track.inner_shape)
            and (padding.context, padding.length_multiple, padding.width_of) == (0, 1, None)
            and padding.width_scale == 1
            and not form.masks
        )

    @property
    def cropped(self) -> Cropped | None:
        if self.sample_rate is None or not self._joins_crop:
            return None
        return Cropped(self.track, self.cut_from, self.padding.context)

    def lengths(self, spans: Integers) -> Integers:
        lengths = self.computed.frames(spans) if self.computed else spans
        multiple = self.padding.length_multiple
        return lengths if multiple == 1 else lengths - lengths % multiple

    def shape(self, rows: Any, inner: tuple[int, ...], width: Any) -> tuple[Any, ...]:
        """The shape that a trainer gets, before any rows are spread."""
        outer, inner = (rows, *inner[: self.spreads_rows]), inner[self.spreads_rows :]
        *leading, time = (1, *inner, width) if self.form.channel_axis else (*inner, width)
        if self.form.time_first and leading:
            return (*outer, *leading[:-1], time, leading[-1])
        return (*outer, *leading, time)

    def time_last(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view of a batch's array as [rows, *inner, width]."""
        if self.form.time_first and array.ndim > 2 + self.spreads_rows:
            array = array.swapaxes(-1, -2)
        return array.squeeze(1 + self.spreads_rows) if self.form.channel_axis else array

    def served(
        self, array: NDArray[Any], lengths: Integers
    ) -> tuple[NDArray[Any] | list[NDArray[Any]], NDArray[Any]]:
        """The values and the lengths as a trainer gets them."""
        if self.spreads_rows:
            lengths = lengths.repeat(array.shape[1])
            array = array.reshape(len(lengths), *array.shape[2:])
        lengths = lengths.astype(self.form.lengths_dtype, copy=False)
        if not self.form.ragged:
            return array, lengths
        rows = zip(array, (lengths + 2 * self.padding.context).tolist(), strict=True)
        if self.form.time_first and array.ndim > 2:
            return [row[..., :end, :] for row, end in rows], lengths
        return [row[..., :end] for row, end in rows], lengths

    def check_pad(self, dtype: np.dtype[Any], place: str) -> None:
        if dtype.kind in "iu":
            limits, pad = np.iinfo(dtype), self.pad
            if not max(limits.min, -(2**53)) <= pad <= min(limits.max, 2**53) or pad % 1:
                raise SettingsError(
                    f"{place}: `pad_value` must be a whole number that fits {dtype}."
                )

    def check_like(self, values: NDArray[Any], first: NDArray[Any]) -> None:
        if not values.ndim or values.dtype.kind == "U":
            raise SettingsError(
                f"`{self.name}` is one number or string, with no axis to pad. Set `padded = false`."
            )
        # Without a `dtype` the first row's is the batch's, and another's values might not fit it.
        is_retyped = self.dtype is None and values.dtype != first.dtype
        if values.shape[:-1] != first.shape[:-1] or is_retyped:
            raise SettingsError(
                f"`{self.name}` is {values.dtype} {list(values.shape)}, and for an earlier clip "
                f"{first.dtype} {list(first.shape)}. Only the last axis may differ: put time "
                "there, and return one type or set `dtype`."
            )


class StackedField:
    """A track whose values have one shape for all clips: stacked, with no lengths."""

    def __init__(self, name: str, track: Track, form: Form) -> None:
        self.name = name
        self.track = track
        self.form = form
        self.dtype = dtype_named(form.dtype) if form.dtype else track.dtype

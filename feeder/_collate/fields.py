"""How a track's values stand in a batch: cropped, padded, laid out and typed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._collate.crops import CropInput
from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._features.base import Feature, SignalFeature
from feeder._features.kinds.noise import NoiseFeature
from feeder._features.kinds.windows import WindowsFeature
from feeder._features.settings import OutputSettings, PaddingSettings
from feeder._wire.frames import dtype_named


class PaddedField:
    """A track, padded along its last axis and served with `<name>_lengths`."""

    def __init__(
        self,
        name: str,
        feature: Feature,
        padding: PaddingSettings,
        form: OutputSettings,
        pad: float,
        by_audio: bool,
        joins_crop: bool,
    ) -> None:
        """With `by_audio`, the values are computed from a crop of the samples."""
        self.name = name
        self.feature = feature
        self.is_noise = isinstance(feature, NoiseFeature)
        self.spreads_rows = isinstance(feature, WindowsFeature)
        self.padding = padding
        self.output = form
        self.dtype = dtype_named(form.dtype) if form.dtype else feature.dtype
        self.sample_rate, self.hop_length = feature.sample_rate, feature.hop_length
        self.pad = pad
        self._joins_crop = joins_crop
        self.computed = feature if by_audio and isinstance(feature, SignalFeature) else None
        self.crop_source = self.computed.samples if self.computed else feature
        # Whether the track's values can be made straight in the batch.
        self.is_direct = (
            self.dtype == feature.dtype
            and not (form.time_first and feature.inner_shape)
            and (padding.context, padding.length_multiple, padding.width_of) == (0, 1, None)
            and padding.width_scale == 1
            and not form.masks
        )

    @property
    def cropped(self) -> CropInput | None:
        if self.sample_rate is None or not self._joins_crop:
            return None
        return CropInput(self.feature, self.crop_source, self.padding.context)

    def lengths(self, spans: Ints) -> Ints:
        lengths = self.computed.frames(spans) if self.computed else spans
        multiple = self.padding.length_multiple
        return lengths if multiple == 1 else lengths - lengths % multiple

    def shape(self, rows: Any, inner: tuple[int, ...], width: Any) -> tuple[Any, ...]:
        """The shape that a trainer gets, before any rows are spread."""
        outer, inner = (rows, *inner[: self.spreads_rows]), inner[self.spreads_rows :]
        *leading, time = (1, *inner, width) if self.output.channel_axis else (*inner, width)
        if self.output.time_first and leading:
            return (*outer, *leading[:-1], time, leading[-1])
        return (*outer, *leading, time)

    def time_last(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view of a batch's array as [rows, *inner, width]."""
        if self.output.time_first and array.ndim > 2 + self.spreads_rows:
            array = array.swapaxes(-1, -2)
        return array.squeeze(1 + self.spreads_rows) if self.output.channel_axis else array

    def served(
        self, array: NDArray[Any], lengths: Ints
    ) -> tuple[NDArray[Any] | list[NDArray[Any]], NDArray[Any]]:
        """The values and the lengths as a trainer gets them."""
        if self.spreads_rows:
            lengths = lengths.repeat(array.shape[1])
            array = array.reshape(len(lengths), *array.shape[2:])
        lengths = lengths.astype(self.output.lengths_dtype, copy=False)
        if not self.output.ragged:
            return array, lengths
        rows = zip(array, (lengths + 2 * self.padding.context).tolist(), strict=True)
        if self.output.time_first and array.ndim > 2:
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

    def __init__(self, name: str, feature: Feature, form: OutputSettings) -> None:
        self.name = name
        self.feature = feature
        self.output = form
        self.dtype = dtype_named(form.dtype) if form.dtype else feature.dtype

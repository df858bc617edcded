"""Describes how a feature appears in a batch: cropped, padded, transposed and cast."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._collate.crops import FieldToCrop
from feeder._core.arrays import Ints
from feeder._core.errors import SettingsError
from feeder._features.base import Feature, SignalFeature
from feeder._features.examples import ClipTable, Examples
from feeder._features.kinds.noise import NoiseFeature
from feeder._features.settings import OutputSettings, PaddingSettings
from feeder._wire.frames import dtype_named


class FieldSpans(NamedTuple):
    """Which part of one field each example contributes to a batch."""

    # Counted in positions of the field's `crop_source`, which may be audio samples.
    full_sizes: Ints
    starts: Ints
    sizes: Ints
    lengths: Ints  # as the batch reports them


class PaddedField:
    """A field that is padded to a common length in a batch, and served with `<name>_lengths`."""

    def __init__(
        self,
        name: str,
        feature: Feature,
        padding: PaddingSettings,
        output: OutputSettings,
        pad: float,
        from_audio: bool,
        joins_crop: bool,
    ) -> None:
        """With `from_audio`, the values are computed from a crop of the samples."""
        self.name = name
        self.feature = feature
        self.is_noise = isinstance(feature, NoiseFeature)
        self.spreads_rows = feature.spreads_rows
        self.padding = padding
        self.output = output
        self.dtype = dtype_named(output.dtype) if output.dtype else feature.dtype
        self.sample_rate, self.hop_length = feature.sample_rate, feature.hop_length
        self.pad = pad
        self._joins_crop = joins_crop
        self.computed = feature if from_audio and isinstance(feature, SignalFeature) else None
        self.crop_source = self.computed.samples if self.computed else feature
        # Whether a row holds exactly the feature's values, followed by padding.
        self.keeps_length = (
            padding.context, padding.length_multiple, padding.width_of, padding.width_scale
        ) == (0, 1, None, 1)  # fmt: skip

    @property
    def cropped(self) -> FieldToCrop | None:
        if self.sample_rate is None or not self._joins_crop:
            return None
        return FieldToCrop(self.feature, self.crop_source, self.padding.context)

    def lengths(self, sizes: Ints) -> Ints:
        """The lengths in the batch, for spans of these sizes of `crop_source`."""
        lengths = self.computed.frames(sizes) if self.computed else sizes
        multiple = self.padding.length_multiple
        return lengths if multiple == 1 else lengths - lengths % multiple

    def shape(self, rows: Any, inner: tuple[int, ...], width: Any) -> tuple[Any, ...]:
        """The shape that a trainer gets, before any windows are turned into rows."""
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

    def move_padding_left(self, rows: NDArray[Any], lengths: Ints) -> None:
        """Shift each row of a `time_last` array to its right end."""
        gaps = rows.shape[-1] - 2 * self.padding.context - lengths
        for row, gap in zip(rows, gaps.tolist(), strict=True):
            if gap:
                row[..., gap:] = row[..., :-gap]
                row[..., :gap] = self.pad

    def to_output(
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

    def check_dtype(self, table: ClipTable | None, place: str) -> None:
        """Refuse an integer `dtype` that cannot hold the values or the padding."""
        if self.dtype is not None and self.dtype.kind in "iu":
            self.check_pad(self.dtype, place)
            self.feature.check_integer_dtype(self.dtype, table, place)

    def check_pad(self, dtype: np.dtype[Any], place: str) -> None:
        if dtype.kind in "iu":
            limits, pad = np.iinfo(dtype), self.pad
            if not max(limits.min, -(2**53)) <= pad <= min(limits.max, 2**53) or pad % 1:
                raise SettingsError(
                    f"{place}: `pad_value` must be a whole number that fits {dtype}."
                )

    def check_range(self, values: NDArray[Any]) -> None:
        _check_range(self.name, values, self.dtype)

    def check_same_shape(self, values: NDArray[Any], first: NDArray[Any]) -> None:
        if not values.ndim or values.dtype.kind == "U":
            raise SettingsError(
                f"`{self.name}` is one number or string, with no axis to pad. Set `padded = false`."
            )
        # Without a `dtype` the first row's is the batch's, and another's values might not fit it.
        is_retyped = self.dtype is None and values.dtype != first.dtype
        if values.shape[:-1] != first.shape[:-1] or is_retyped:
            raise SettingsError(
                f"`{self.name}` is {values.dtype} {list(values.shape)}, but for an earlier clip "
                f"it was {first.dtype} {list(first.shape)}. Only the last axis may differ. Put "
                "time on the last axis, and always return the same type or set `dtype`."
            )


class StackedField:
    """A field that has one shape for all clips, so it is stacked without padding or lengths."""

    def __init__(self, name: str, feature: Feature, output: OutputSettings) -> None:
        self.name = name
        self.feature = feature
        self.output = output
        self.dtype = dtype_named(output.dtype) if output.dtype else feature.dtype

    def stack(self, rows: list[NDArray[Any]], examples: Examples) -> NDArray[Any] | list[str]:
        if all(row.dtype.kind == "U" and not row.ndim for row in rows):
            return [str(row) for row in rows]
        for clip, row in zip(examples.clips.tolist(), rows, strict=True):
            if row.shape != rows[0].shape or row.dtype.kind == "U":
                raise SettingsError(
                    f"With `padded = false`, `{self.name}` needs one string for each clip, or "
                    f"numbers of the same shape. The clip {examples.table.id(clip)!r} gives "
                    f"{row.dtype} {list(row.shape)}, but the first clip gives {rows[0].dtype} "
                    f"{list(rows[0].shape)}."
                )
        stacked = np.stack(rows)[:, None] if self.output.channel_axis else np.stack(rows)
        if self.output.time_first and stacked.ndim > 2:
            stacked = stacked.swapaxes(-1, -2)
        _check_range(self.name, stacked, self.dtype)
        return np.ascontiguousarray(stacked, self.dtype)


def _check_range(name: str, values: NDArray[Any], dtype: np.dtype[Any] | None) -> None:
    """Refuse integers that a cast to a narrower type would silently turn into other ones."""
    if dtype is None or dtype.kind not in "iu" or values.dtype.kind not in "iu":
        return
    if values.size and not np.can_cast(values.dtype, dtype):
        limits = np.iinfo(dtype)
        for value in (int(values.max()), int(values.min())):
            if not limits.min <= value <= limits.max:
                raise SettingsError(
                    f"`{name}` has the value {value}, which {dtype} cannot hold. Use a wider "
                    "`dtype`."
                )

"""Puts a feature's values into a batch's array: cropped, padded, transposed and cast."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._collate.crops import Cropper, FieldToCrop, padded_slice
from feeder._core.arrays import Audio, Ints
from feeder._core.errors import SettingsError
from feeder._dsp.waveform import copy_frames
from feeder._features.base import Feature, SignalFeature
from feeder._features.examples import ClipTable, Example, Examples
from feeder._features.kinds.noise import NoiseFeature
from feeder._features.settings import OutputSettings, PaddingSettings
from feeder._sampling.rng import RngPurpose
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
        # Whether the values can be computed directly in the batch's array, with no copy.
        self.is_direct = (
            self.dtype == feature.dtype
            and not (output.time_first and feature.inner_shape)
            and (padding.context, padding.length_multiple, padding.width_of) == (0, 1, None)
            and padding.width_scale == 1
            and not output.masks
        )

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

    def check_same_shape(self, values: NDArray[Any], first: NDArray[Any]) -> None:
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
                    f"numbers of one shape; the clip {examples.table.id(clip)!r} gives {row.dtype} "
                    f"{list(row.shape)}, and the first {rows[0].dtype} {list(rows[0].shape)}."
                )
        stacked = np.stack(rows)[:, None] if self.output.channel_axis else np.stack(rows)
        if self.output.time_first and stacked.ndim > 2:
            stacked = stacked.swapaxes(-1, -2)
        return np.ascontiguousarray(stacked, self.dtype)


class RowWriter:
    """Writes one padded field into the rows of a batch, one example at a time."""

    def __init__(
        self, field: PaddedField, array: NDArray[Any], spans: FieldSpans, crop: Cropper | None
    ) -> None:
        self._field = field
        self._rows = field.time_last(array)
        self._full_sizes, self._starts, self._sizes, self._lengths = map(np.ndarray.tolist, spans)
        self._is_cropped = crop is not None
        self._reflects = crop is not None and crop.short_clips == "reflect"

    def write(self, example: Example, position: int) -> None:
        field, row, length = self._field, self._rows[position], self._lengths[example.row]
        context = lead = field.padding.context
        if field.computed:
            values = field.computed.from_audio(self._audio(example))[..., :length]
        elif self._is_cropped:
            start, lead = self._starts[example.row], 0
            values = self._slice(example, start - context, start + length + context, field.pad)
        else:
            values = field.feature.get(example)[..., :length]
        end = lead + values.shape[-1]
        row[..., :lead] = field.pad
        copy_frames(values, row, lead)
        row[..., end:] = field.pad
        if field.output.masks and example.in_epoch:
            generator = example.generator(RngPurpose.MASKS.format(field=field.name))
            field.output.masks.apply(row[..., context : context + length], generator)

    def preload(self, example: Example) -> None:
        """Read, but do not compute, what `write` will need."""
        field, row = self._field, example.row
        context = 0 if field.computed else field.padding.context
        start = self._starts[row] - context
        stop = start + 2 * context + (self._sizes if field.computed else self._lengths)[row]
        is_inside = self._is_cropped and start >= 0 and stop <= self._full_sizes[row]
        field.crop_source.preload(example, (start, stop) if is_inside else None)

    def _audio(self, example: Example) -> Audio:
        if not self._is_cropped:
            return self._field.crop_source.get(example)
        start = self._starts[example.row]
        return self._slice(example, start, start + self._sizes[example.row], 0)

    def _slice(self, example: Example, start: int, stop: int, fill: float) -> NDArray[Any]:
        field, full_size = self._field, self._full_sizes[example.row]
        dtype = None if field.computed else self._rows.dtype
        return padded_slice(
            field.crop_source,
            example,
            start,
            stop,
            full_size,
            None if self._reflects else fill,
            dtype,
        )


class _InPlaceWriter(RowWriter):
    """Computes each row directly in the batch, while its audio is still in the CPU's cache."""

    def write(self, example: Example, position: int) -> None:
        field = self._field
        assert field.computed is not None
        field.computed.fill(self._audio(example), self._rows[position], field.pad)


class _NoiseWriter(RowWriter):
    """Fills each row of a `noise` field with Gaussian noise."""

    def write(self, example: Example, position: int) -> None:
        noise = self._field.feature
        assert isinstance(noise, NoiseFeature)
        self._rows[position] = noise.sample(example, self._rows.shape[1:])


def make_writer(
    field: PaddedField, array: NDArray[Any], spans: FieldSpans, crop: Cropper | None
) -> RowWriter:
    """The fastest writer for a field. `array` may be uninitialised."""
    crop = crop if field.cropped else None
    kind = RowWriter
    if field.is_noise:
        kind = _NoiseWriter
    elif field.computed and field.is_direct:
        kind = _InPlaceWriter
    return kind(field, array, spans, crop)

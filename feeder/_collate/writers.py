"""Filling one padded field of one batch, whose array arrives uninitialised."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._collate.crops import Cropper, padded_slice
from feeder._collate.fields import PaddedField
from feeder._collate.planner import FieldSpans
from feeder._core.arrays import Audio
from feeder._dsp.waveform import copy_frames
from feeder._features.examples import Example
from feeder._sampling.rng import Purpose


class Writer:
    """Copies each item's values into its row. Its subclasses are shortcuts."""

    def __init__(
        self, field: PaddedField, array: NDArray[Any], cuts: FieldSpans, crop: Cropper | None
    ) -> None:
        self._field = field
        self._rows = field.time_last(array)
        self._wholes, self._starts, self._spans, self._lengths = (c.tolist() for c in cuts)
        self._is_cropped = crop is not None
        self._mirrors = crop is not None and crop.short_clips == "reflect"

    def write(self, example: Example, place: int) -> None:
        field, row, length = self._field, self._rows[place], self._lengths[example.row]
        context = lead = field.padding.context
        if field.computed:
            values = field.computed.from_audio(self._audio(example))[..., :length]
        elif self._is_cropped:
            start, lead = self._starts[example.row], 0
            values = self._stretch(example, start - context, start + length + context, field.pad)
        else:
            values = field.feature.get(example)[..., :length]
        end = lead + values.shape[-1]
        row[..., :lead] = field.pad
        copy_frames(values, row, lead)
        row[..., end:] = field.pad
        if field.output.masks and example.in_epoch:
            generator = example.generator(Purpose.MASKS.format(field=field.name))
            field.output.masks.apply(row[..., context : context + length], generator)

    def load(self, example: Example) -> None:
        """Only the reading that `write` will need."""
        field, row = self._field, example.row
        context = 0 if field.computed else field.padding.context
        start = self._starts[row] - context
        stop = start + 2 * context + (self._spans if field.computed else self._lengths)[row]
        is_part = self._is_cropped and start >= 0 and stop <= self._wholes[row]
        field.crop_source.preload(example, (start, stop) if is_part else None)

    def _audio(self, example: Example) -> Audio:
        if not self._is_cropped:
            return self._field.crop_source.get(example)
        start = self._starts[example.row]
        return self._stretch(example, start, start + self._spans[example.row], 0)

    def _stretch(self, example: Example, start: int, stop: int, fill: float) -> NDArray[Any]:
        field, whole = self._field, self._wholes[example.row]
        dtype = None if field.computed else self._rows.dtype
        return padded_slice(
            field.crop_source, example, start, stop, whole, None if self._mirrors else fill, dtype
        )


class _Direct(Writer):
    """Computes each row in place, while its audio is still in the processor's cache."""

    def write(self, example: Example, place: int) -> None:
        field = self._field
        assert field.computed is not None
        field.computed.fill(self._audio(example), self._rows[place], field.pad)


class _Noise(Writer):
    def write(self, example: Example, place: int) -> None:
        generator = example.generator(self._field.name)
        self._rows[place] = generator.standard_normal(self._rows.shape[1:], np.float32)


def writer_for(
    field: PaddedField, array: NDArray[Any], cuts: FieldSpans, crop: Cropper | None
) -> Writer:
    crop = crop if field.cropped else None
    kind = Writer
    if field.is_noise:
        kind = _Noise
    elif field.computed and field.is_direct:
        kind = _Direct
    return kind(field, array, cuts, crop)

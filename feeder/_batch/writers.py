"""Filling one padded field of one batch, whose array arrives uninitialised."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._batch.crops import Crop, stretch
from feeder._batch.fields import PaddedField
from feeder._batch.items import Audio, Item
from feeder._batch.sketch import Cuts
from feeder._dsp import copy_frames
from feeder._plan.chance import Purpose


class Writer:
    """Copies each item's values into its row. Its subclasses are shortcuts."""

    def __init__(
        self, field: PaddedField, array: NDArray[Any], cuts: Cuts, crop: Crop | None
    ) -> None:
        self._field = field
        self._rows = field.time_last(array)
        self._wholes, self._starts, self._spans, self._lengths = (c.tolist() for c in cuts)
        self._is_cropped = crop is not None
        self._mirrors = crop is not None and crop.short_clips == "reflect"

    def write(self, item: Item, place: int) -> None:
        field, row, length = self._field, self._rows[place], self._lengths[item.row]
        context = lead = field.padding.context
        if field.computed:
            values = field.computed.compute(self._audio(item))[..., :length]
        elif self._is_cropped:
            start, lead = self._starts[item.row], 0
            values = self._stretch(item, start - context, start + length + context, field.pad)
        else:
            values = field.track.whole(item)[..., :length]
        end = lead + values.shape[-1]
        row[..., :lead] = field.pad
        copy_frames(values, row, lead)
        row[..., end:] = field.pad
        if field.form.masks and item.is_drawn:
            generator = item.generator(Purpose.MASKS.format(field=field.name))
            field.form.masks.apply(row[..., context : context + length], generator)

    def load(self, item: Item) -> None:
        """Only the reading that `write` will need."""
        field, row = self._field, item.row
        context = 0 if field.computed else field.padding.context
        start = self._starts[row] - context
        stop = start + 2 * context + (self._spans if field.computed else self._lengths)[row]
        is_part = self._is_cropped and start >= 0 and stop <= self._wholes[row]
        field.cut_from.load(item, (start, stop) if is_part else None)

    def _audio(self, item: Item) -> Audio:
        if not self._is_cropped:
            return self._field.cut_from.whole(item)
        start = self._starts[item.row]
        return self._stretch(item, start, start + self._spans[item.row], 0)

    def _stretch(self, item: Item, start: int, stop: int, fill: float) -> NDArray[Any]:
        field, whole = self._field, self._wholes[item.row]
        dtype = None if field.computed else self._rows.dtype
        return stretch(
            field.cut_from, item, start, stop, whole, None if self._mirrors else fill, dtype
        )


class _Direct(Writer):
    """Computes each row in place, while its audio is still in the processor's cache."""

    def write(self, item: Item, place: int) -> None:
        field = self._field
        assert field.computed is not None
        field.computed.fill(self._audio(item), self._rows[place], field.pad)


class _Noise(Writer):
    def write(self, item: Item, place: int) -> None:
        generator = item.generator(self._field.name)
        self._rows[place] = generator.standard_normal(self._rows.shape[1:], np.float32)


def writer_for(field: PaddedField, array: NDArray[Any], cuts: Cuts, crop: Crop | None) -> Writer:
    crop = crop if field.cropped else None
    kind = Writer
    if field.is_noise:
        kind = _Noise
    elif field.computed and field.is_direct:
        kind = _Direct
    return kind(field, array, cuts, crop)

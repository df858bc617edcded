"""Fixes a batch's shapes from the index, then fills it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._batch.fields import Field, PaddedField, ValueField
from feeder._batch.items import Clips, Crop, Integers, Items
from feeder._errors import DataError, FeederError, SettingsError
from feeder._stopwatch import Stopwatch

Values = dict[str, NDArray[Any] | list[str]]
Allocator = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


class UnreadableClipError(DataError):
    def __init__(self, row: int, id: str, cause: str) -> None:
        super().__init__(f"Cannot read the clip {id!r}: {cause}")
        self.row = row
        self.cause = cause


@dataclass(frozen=True)
class Sketch:
    """A batch's rows and shapes, known before anything is read."""

    items: Items
    lengths: dict[str, Integers]
    shapes: dict[str, tuple[int, ...]]
    nbytes: int


class Builder:
    def __init__(self, fields: Mapping[str, Field], crop_samples: int | None, place: str) -> None:
        self.fields = fields
        self.padded = {name: f for name, f in fields.items() if isinstance(f, PaddedField)}
        self.crop = self._make_crop(crop_samples, place) if crop_samples else None

    def has(self, kind: type[Field]) -> bool:
        return any(isinstance(field, kind) for field in self.fields.values())

    def only(self, wanted: Callable[[Field], bool]) -> "Builder":
        """A builder of some of the fields, without a crop."""
        return Builder({name: f for name, f in self.fields.items() if wanted(f)}, None, "")

    def whole_lengths(self, name: str, table: Clips) -> Integers:
        """The length of a padded field for each of a table's clips, before any crop."""
        return self.padded[name].lengths(Items(table, np.arange(len(table.frames))))

    def lacking(self, table: Clips) -> NDArray[np.bool_]:
        """The clips without a stored array that some field needs."""
        return np.zeros(len(table.frames), dtype=bool)

    def sketch(self, items: Items, at_least: Sketch | None = None) -> Sketch:
        lengths, shapes = {}, {}
        nbytes = 8 * len(items) * len(self.fields)
        for name, field in self.padded.items():
            lengths[name] = field.lengths(items)
            width = max(int(lengths[name].max()), at_least.shapes[name][-1] if at_least else 0)
            width += -width % field.padding.pad_multiple
            shapes[name] = (len(items), *field.inner_shape, width)
            nbytes += math.prod(shapes[name]) * field.dtype.itemsize
        return Sketch(items, lengths, shapes, nbytes)

    def build(self, sketch: Sketch, stopwatch: Stopwatch, allocate: Allocator) -> Values:
        items = sketch.items
        arrays = {name: allocate(sketch.shapes[name], f.dtype) for name, f in self.padded.items()}
        writers = [(field.write, arrays[name]) for name, field in self.padded.items()]
        for row, item in enumerate(items.each(stopwatch)):
            try:
                for write, array in writers:
                    write(item, array[row])
            except DataError as error:
                raise UnreadableClipError(row, items.table.id(item.clip), str(error)) from None
            except Exception as error:
                id = items.table.id(item.clip)
                raise FeederError(f"Building the clip {id!r} failed: {error!r}") from error

        values: Values = {}
        for name, field in self.fields.items():
            if isinstance(field, ValueField):
                values[name] = field.values(items)
            else:
                values[name] = arrays[name]
                values[f"{name}_lengths"] = sketch.lengths[name]
        stopwatch.lap("features")
        return values

    def describe(self) -> dict[str, dict[str, Any]]:
        """Each field's type and shape, with None for the axes that vary."""
        described: dict[str, dict[str, Any]] = {}
        for name, field in self.fields.items():
            dtype = "string" if field.dtype is None else field.dtype.name
            described[name] = {"dtype": dtype, "shape": [None]}
            if isinstance(field, PaddedField):
                described[name]["shape"] = [None, *field.inner_shape, None]
                described[f"{name}_lengths"] = {"dtype": "int64", "shape": [None]}
                if field.sample_rate:
                    described[name] |= {"sample_rate": field.sample_rate}
                    described[name] |= {"hop_length": field.hop_length}
        return described

    def _make_crop(self, samples: int, place: str) -> Crop:
        rates = {field.sample_rate for field in self.padded.values() if field.sample_rate}
        if len(rates) != 1:
            raise SettingsError(
                f"{place}: `crop_samples` needs audio fields that share one sample rate, and the "
                f"stream has {sorted(rates) or 'none'}. Change the fields, or remove the crop."
            )
        grid = math.lcm(*(field.hop_length for field in self.padded.values()))
        if samples % grid:
            raise SettingsError(
                f"{place}: `crop_samples = {samples}` is not a whole number of frames. "
                f"Use a multiple of the hop length, {grid}."
            )
        return Crop(samples, grid, rates.pop())

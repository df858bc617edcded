"""A batch's shapes: from the index where that knows them, and else from its rows."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._batch.blame import blaming
from feeder._batch.crops import Crop
from feeder._batch.fields import PaddedField, StackedField
from feeder._batch.items import Integers, Item, Items
from feeder._batch.writers import Cuts
from feeder._errors import DataError


@dataclass(frozen=True)
class Sketch:
    """A batch's rows and widths before anything is read; estimates, where lengths are not known."""

    items: Items
    cuts: dict[str, Cuts]
    widths: dict[str, int]  # less the context
    nbytes: int
    least_widths: Mapping[str, int]

    def lengths(self, name: str) -> Integers:
        return self.cuts[name].lengths


class Sizer:
    def __init__(
        self,
        padded: Mapping[str, PaddedField],
        served: Mapping[str, object],
        crop: Crop | None,
        sort_by: str | None,
    ) -> None:
        self._crop = crop
        self._served = len(served)
        self._written = {name: field for name, field in padded.items() if name in served}
        # A function's guessed length is that of its input, which says nothing of an embedding.
        self._stacked = [
            f for f in served.values() if isinstance(f, StackedField) and f.track.is_sized
        ]
        wanted = {sort_by, *served, *(f.padding.width_of for f in self._written.values())}
        self._laid_out = {name: field for name, field in padded.items() if name in wanted}
        self._sources = {field.cut_from for field in self._laid_out.values()}
        # The fields whose rows must be made before the batch can be laid out.
        self.late = {
            name: field
            for name, field in self._laid_out.items()
            if not field.track.is_sized or None in (field.dtype, field.track.inner_shape)
        }

    def sketch(self, items: Items, at_least: Sketch | None) -> Sketch:
        lengths = {track: track.lengths(items) for track in self._sources}
        wholes = {name: lengths[field.cut_from] for name, field in self._laid_out.items()}
        # An estimate is no width to keep to.
        least = at_least.widths if at_least and not self.late else {}
        return self._lay_out(items, wholes, least)

    def load(self, item: Item) -> None:
        """Only the reading that `measure` will need."""
        for field in self.late.values():
            field.cut_from.load(item)

    def measure(
        self, sketch: Sketch, rows: Iterable[Item]
    ) -> tuple[Sketch, dict[str, NDArray[Any]]]:
        """The true lengths, and a row's values of the fields that have no known shape or type."""
        wholes = {name: cut.wholes.copy() for name, cut in sketch.cuts.items()}
        examples: dict[str, NDArray[Any]] = {}
        for item in rows:
            with blaming(lambda item=item: item):  # type: ignore[misc]
                for name, field in self.late.items():
                    if None in (field.dtype, field.track.inner_shape):
                        values = field.track.whole(item)
                        field.check_like(values, examples.setdefault(name, values))
                    wholes[name][item.row] = field.cut_from.measure(item)
                    if not field.lengths(wholes[name][item.row : item.row + 1]).all():
                        raise DataError(f"It is too short for one frame of `{name}`.")
        return self._lay_out(sketch.items, wholes, sketch.least_widths), examples

    def shape_and_dtype(
        self, field: PaddedField, rows: int, sketch: Sketch, example: NDArray[Any] | None
    ) -> tuple[tuple[int, ...], np.dtype[Any]]:
        inner, dtype = field.track.inner_shape, field.dtype
        if example is not None:
            inner, dtype = example.shape[:-1], example.dtype if dtype is None else dtype
            field.check_pad(dtype, f"The field `{field.name}`")
        assert inner is not None
        assert dtype is not None
        width = sketch.widths[field.name] + 2 * field.padding.context
        return field.shape(rows, inner, width), dtype

    def _lay_out(
        self, items: Items, wholes: Mapping[str, Integers], least: Mapping[str, int]
    ) -> Sketch:
        crops = self._crop.cut(wholes, items.chance) if self._crop else {}
        zeros = np.zeros(len(items), np.int64)
        cuts, widths = {}, {}
        for name, field in self._laid_out.items():
            starts, spans = crops.get(name) or (zeros, wholes[name])
            cuts[name] = Cuts(wholes[name], starts, spans, field.lengths(spans))
        longest = {name: max(cut.lengths.tolist()) for name, cut in cuts.items()}
        nbytes = 8 * len(items) * self._served
        for name, field in self._written.items():
            width = field.padding.width(longest[field.padding.width_of or name])
            width = widths[name] = max(width, least.get(name, 0))
            if field.is_noise:
                cuts[name] = cuts[name]._replace(lengths=zeros + width)
            elif longest[name] > width:
                cuts[name] = cuts[name]._replace(lengths=np.minimum(cuts[name].lengths, width))
            copies = 2 if field.form.ragged else 1  # its rows are joined for sending
            frames = len(items) * (width + 2 * field.padding.context)
            nbytes += copies * frames * _frame_bytes(field)
        for stacked in self._stacked:
            nbytes += _frame_bytes(stacked) * int(stacked.track.lengths(items).sum())
        return Sketch(items, cuts, widths, nbytes, least)


def _frame_bytes(field: PaddedField | StackedField) -> int:
    """What a function gives is taken to be float32, and shaped like its first input."""
    shapes = (track.inner_shape for track in field.track.walk())
    shape = next((shape for shape in shapes if shape is not None), ())
    return math.prod(shape) * (4 if field.dtype is None else field.dtype.itemsize)

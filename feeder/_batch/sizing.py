"""A batch's shapes: from the index where that knows them, and else from its rows."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._batch.blame import blaming
from feeder._batch.crops import Crop
from feeder._batch.fields import PaddedField, StackedField
from feeder._batch.items import Integers, Item, Items
from feeder._batch.sketch import Cuts, Sheet, Sketch
from feeder._errors import DataError


class Sizer:
    def __init__(
        self,
        padded: Mapping[str, PaddedField],
        served: Mapping[str, object],
        crop: Crop | None,
        sort_by: str | None,
    ) -> None:
        self._crop = crop
        self._sort_by = sort_by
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

    def sketches(
        self, items: Items, edges: list[int], at_least: Sketch | None = None
    ) -> list[Sketch]:
        lengths = {track: track.lengths(items) for track in self._sources}
        wholes = {name: lengths[field.cut_from] for name, field in self._laid_out.items()}
        # An estimate is no width to keep to.
        least = at_least.widths if at_least and not self.late else {}
        return self._lay_out(items, edges, wholes, least)

    def load(self, item: Item) -> None:
        """Only the reading that `measure` will need."""
        for field in self.late.values():
            field.cut_from.load(item)

    def measure(
        self, sketch: Sketch, rows: Iterable[Item]
    ) -> tuple[Sketch, dict[str, NDArray[Any]]]:
        """The true lengths, and a row's values of the fields that have no known shape or type."""
        wholes = {name: sketch.cuts(name).wholes.copy() for name in self._laid_out}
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
        edges = [0, len(sketch.items)]
        return self._lay_out(sketch.items, edges, wholes, sketch.least_widths)[0], examples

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
        self,
        items: Items,
        edges: list[int],
        wholes: Mapping[str, Integers],
        least: Mapping[str, int],
    ) -> list[Sketch]:
        firsts, sizes = np.array(edges[:-1]), np.diff(edges)
        crops = self._crop.cut(wholes, items.chance) if self._crop else {}
        zeros = np.zeros(len(items), np.int64)
        cuts, widths = {}, {}
        for name, field in self._laid_out.items():
            starts, spans = crops.get(name) or (zeros, wholes[name])
            cuts[name] = Cuts(wholes[name], starts, spans, field.lengths(spans))
        longest = {name: np.maximum.reduceat(cut.lengths, firsts) for name, cut in cuts.items()}
        nbytes = 8 * sizes * self._served
        for name, field in self._written.items():
            width = field.padding.width(longest[field.padding.width_of or name])
            width = np.maximum(width, least.get(name, 0))
            widths[name], most = width.tolist(), width.repeat(sizes)
            lengths = most if field.is_noise else np.minimum(cuts[name].lengths, most)
            cuts[name] = cuts[name]._replace(lengths=lengths)
            copies = 2 if field.form.ragged else 1  # its rows are joined for sending
            # As floats, since absurd settings must be refused for their size, and not overflow.
            frames = sizes * (width + 2.0 * field.padding.context)
            nbytes = nbytes + copies * frames * _frame_bytes(field)
        for stacked in self._stacked:
            frames = np.add.reduceat(stacked.track.lengths(items), firsts)
            nbytes = nbytes + _frame_bytes(stacked) * frames
        sheet = Sheet(items, edges, cuts, *self._sort(cuts, firsts.repeat(sizes)))
        sketches = []
        for number, (ends, size) in enumerate(zip(pairwise(edges), nbytes.tolist(), strict=True)):
            rows, own = slice(*ends), {name: width[number] for name, width in widths.items()}
            sketches.append(Sketch(sheet, number, rows, items.part(rows), own, least, int(size)))
        return sketches

    def _sort(self, cuts: Mapping[str, Cuts], firsts: Integers) -> tuple[Integers, Integers]:
        """A sheet's `order` and `places`, given where each item's batch starts."""
        order = places = np.arange(len(firsts))
        if self._sort_by:
            order = np.lexsort((-cuts[self._sort_by].lengths, firsts))
            places = np.argsort(order)
        return order - firsts, places - firsts


def _frame_bytes(field: PaddedField | StackedField) -> int:
    """What a function gives is taken to be float32, and shaped like its first input."""
    shapes = (track.inner_shape for track in field.track.walk())
    shape = next((shape for shape in shapes if shape is not None), ())
    return math.prod(shape) * (4 if field.dtype is None else field.dtype.itemsize)

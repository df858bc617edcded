"""Fixes a batch's shapes from the index where it can, then fills the batch."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._batch.crops import Crop
from feeder._batch.fields import PaddedField, StackedField
from feeder._batch.finishing import Values, finish, rows_of, stack
from feeder._batch.items import Clips, Integers, Item, Items, Mask
from feeder._batch.read_ahead import ReadAhead
from feeder._batch.shortcuts import PlainAudio, fill_text
from feeder._batch.tracks.arrays import Fitted
from feeder._batch.tracks.base import LACKING, Track
from feeder._batch.tracks.kept import Kept
from feeder._batch.user_code import UserCode
from feeder._batch.values import ValueField
from feeder._batch.writers import Cuts, Writer, writer_for
from feeder._corpus.audio import bulk
from feeder._errors import DataError, FeederError
from feeder._stopwatch import Stopwatch

Field = PaddedField | StackedField | ValueField
Allocator = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


class UnreadableClipError(DataError):
    def __init__(self, row: int, id: str, cause: str) -> None:
        super().__init__(f"Cannot read the clip {id!r}: {cause}")
        self.row = row
        self.cause = cause


@dataclass(frozen=True)
class Arrangement:
    """What concerns a batch as a whole."""

    crop: Crop | None
    sort_by: str | None
    function: UserCode | None
    order: tuple[str | bool, ...] | None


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


class Builder:
    def __init__(
        self,
        fields: Mapping[str, Field],
        arrangement: Arrangement,
        kept: Sequence[Kept] = (),
        losses: Mapping[str, Kept] | None = None,
    ) -> None:
        self.all_fields = fields
        self.fields = {
            name: field
            for name, field in fields.items()
            if isinstance(field, ValueField) or not field.form.hidden
        }
        self.tracks = {n: f.track for n, f in fields.items() if not isinstance(f, ValueField)}
        # Hidden fields have lengths too, for others to be sorted or padded by.
        self.padded = {name: f for name, f in fields.items() if isinstance(f, PaddedField)}
        self.crop = arrangement.crop
        self.order = arrangement.order
        self.kept = kept
        self.losses = losses or {}
        self._arrangement = arrangement
        self._written = {name: f for name, f in self.padded.items() if name in self.fields}
        self._stacked = {n: f for n, f in self.fields.items() if isinstance(f, StackedField)}
        wanted = {arrangement.sort_by, *(f.padding.width_of for f in self._written.values())}
        self._laid_out = {n: f for n, f in self.padded.items() if n in wanted or n in self.fields}
        self._late = {
            name: field
            for name, field in self._laid_out.items()
            if not field.track.is_sized or None in (field.dtype, field.track.inner_shape)
        }
        # Where another field reads the audio too, a shortcut would have it read twice.
        self._plain = PlainAudio(self._written)
        others = (n for n in (*self._written, *self._stacked) if n not in self._plain.fields)
        if any(_reads_audio(self.tracks[name]) for name in others):
            self._plain = PlainAudio({})
        self._read_ahead = ReadAhead()

    def only(self, wanted: Callable[[Field], bool]) -> "Builder":
        """A builder of some of the fields, less those that take their width from another."""
        fields = {name: field for name, field in self.all_fields.items() if wanted(field)}
        fields = {
            name: field
            for name, field in fields.items()
            if not isinstance(field, PaddedField) or field.padding.width_of in (None, *fields)
        }
        sort_by = self._arrangement.sort_by if self._arrangement.sort_by in fields else None
        return Builder(fields, replace(self._arrangement, sort_by=sort_by))

    def whole_lengths(self, name: str, table: Clips) -> Integers:
        """The length of a padded field for each of a table's clips, before any crop."""
        return self.tracks[name].lengths(Items(table, np.arange(len(table.frames))))

    def lacking(self, table: Clips) -> Mask:
        """The clips without the audio or the array that some field needs."""
        lacking = np.zeros(len(table.frames), dtype=bool)
        for name in self.tracks:
            lacking |= self.whole_lengths(name, table) == LACKING
        return lacking

    def warm(self) -> None:
        for field in self.tracks.values():
            _warm(field)
        if self._plain.fields:
            bulk.load()

    def sketch(self, items: Items, at_least: Sketch | None = None) -> Sketch:
        wholes = {name: field.cut_from.lengths(items) for name, field in self._laid_out.items()}
        # An estimate is no width to keep to.
        least = at_least.widths if at_least and not self._late else {}
        return self._lay_out(items, wholes, least)

    def build(
        self, sketch: Sketch, stopwatch: Stopwatch, allocate: Allocator
    ) -> tuple[Values, Integers]:
        """The batch, and for each of its rows the item that it holds."""
        items, sort_by = sketch.items, self._arrangement.sort_by
        disk_seconds, is_slow = stopwatch.seconds["disk"], self._read_ahead.is_on
        rows: Iterable[Item] = items.each(stopwatch)
        examples: dict[str, NDArray[Any]] = {}
        if self._late:
            rows = list(rows)
            ready = self._read_ahead.loaded(rows, self._load_late) if is_slow else rows
            sketch, examples = self._measure(sketch, ready)
        order = places = np.arange(len(items))
        if sort_by:
            order = np.argsort(-sketch.lengths(sort_by), kind="stable")
            places = np.argsort(order)
        arrays = {
            name: allocate(*self._shape_and_dtype(field, len(items), sketch, examples.get(name)))
            for name, field in self._written.items()
        }
        left = {n: f for n, f in self._written.items() if not fill_text(f, items, order, arrays[n])}
        if not is_slow and self._plain.fill(items, sketch.cuts, arrays, places, stopwatch):
            left = {name: field for name, field in left.items() if name not in self._plain.fields}
        writers = [writer_for(f, arrays[n], sketch.cuts[n], self.crop) for n, f in left.items()]
        if is_slow and not self._late:
            rows = self._read_ahead.loaded(rows, partial(self._load, writers))
        stacked = self._fill(rows, writers, places.tolist()) if writers or self._stacked else {}
        if not is_slow:
            self._read_ahead.note(stopwatch.seconds["disk"] - disk_seconds, len(items))

        values: Values = {}
        for name, field in self.fields.items():
            if isinstance(field, ValueField):
                values[name] = rows_of(field.values(items), order)
            elif isinstance(field, StackedField):
                values[name] = rows_of(stack(field, stacked[name], items), order)
            else:
                lengths = sketch.lengths(name)[order]
                values[name] = field.served(arrays[name], lengths)
                values[f"{name}_lengths"] = lengths.astype(field.form.lengths_dtype, copy=False)
        if self._arrangement.function:
            values = finish(self._arrangement.function, values, items)
        stopwatch.lap("features")
        return values, order

    def _lay_out(
        self, items: Items, wholes: Mapping[str, Integers], least: Mapping[str, int]
    ) -> Sketch:
        crops = self.crop.cut(wholes, items.chance) if self.crop else {}
        zeros = np.zeros(len(items), np.int64)
        cuts, widths = {}, {}
        for name, field in self._laid_out.items():
            starts, spans = crops.get(name) or (zeros, wholes[name])
            cuts[name] = Cuts(wholes[name], starts, spans, field.lengths(spans))
        longest = {name: int(cut.lengths.max()) for name, cut in cuts.items()}
        nbytes = 8 * len(items) * len(self.fields)
        for name, field in self._written.items():
            width = field.padding.width(longest[field.padding.width_of or name])
            width = widths[name] = max(width, least.get(name, 0))
            if field.is_noise:
                cuts[name] = cuts[name]._replace(lengths=zeros + width)
            elif longest[name] > width:
                cuts[name] = cuts[name]._replace(lengths=np.minimum(cuts[name].lengths, width))
            frame = math.prod(field.guessed_inner_shape) * getattr(field.dtype, "itemsize", 4)
            nbytes += len(items) * frame * (width + 2 * field.padding.context)
        return Sketch(items, cuts, widths, nbytes, least)

    def _measure(
        self, sketch: Sketch, rows: Iterable[Item]
    ) -> tuple[Sketch, dict[str, NDArray[Any]]]:
        """The true lengths, and a row's values of the fields that have no known shape or type."""
        wholes = {name: cut.wholes.copy() for name, cut in sketch.cuts.items()}
        examples: dict[str, NDArray[Any]] = {}
        for item in rows:
            with _blaming(lambda item=item: item):  # type: ignore[misc]
                for name, field in self._late.items():
                    if None in (field.dtype, field.track.inner_shape):
                        values = field.track.whole(item)
                        field.check_like(values, examples.setdefault(name, values))
                    wholes[name][item.row] = field.cut_from.measure(item)
                    if not field.lengths(wholes[name][item.row : item.row + 1]).all():
                        raise DataError(f"It is too short for one frame of `{name}`.")
        return self._lay_out(sketch.items, wholes, sketch.least_widths), examples

    def _shape_and_dtype(
        self, field: PaddedField, rows: int, sketch: Sketch, example: NDArray[Any] | None
    ) -> tuple[tuple[int, ...], np.dtype[Any]]:
        inner, dtype = field.track.inner_shape, field.dtype
        if example is not None:
            inner, dtype = example.shape[:-1], example.dtype if dtype is None else dtype
        assert inner is not None
        assert dtype is not None
        width = sketch.widths[field.name] + 2 * field.padding.context
        return field.shape(rows, inner, width), dtype

    def _load_late(self, item: Item) -> None:
        for field in self._late.values():
            field.cut_from.load(item)

    def _load(self, writers: list[Writer], item: Item) -> None:
        for writer in writers:
            writer.load(item)
        for field in self._stacked.values():
            field.track.load(item)

    def _fill(
        self, rows: Iterable[Item], writers: list[Writer], places: list[int]
    ) -> dict[str, list[NDArray[Any]]]:
        """Write the padded fields, and gather the stacked ones."""
        stacked: dict[str, list[NDArray[Any]]] = {name: [] for name in self._stacked}
        with _blaming(lambda: item):
            for item in rows:
                for writer in writers:
                    writer.write(item, places[item.row])
                for name, field in self._stacked.items():
                    stacked[name].append(field.track.whole(item))
                item.made.clear()
        return stacked


@contextmanager
def _blaming(current: Callable[[], Item]) -> Iterator[None]:
    """Names the clip in an error."""
    try:
        yield
    except Exception as error:
        item = current()
        id = item.table.id(item.clip)
        if isinstance(error, DataError):
            raise UnreadableClipError(item.row, id, str(error)) from None
        if isinstance(error, FeederError):
            raise type(error)(f"Building the clip {id!r} failed: {error}") from error
        raise FeederError(f"Building the clip {id!r} failed: {error!r}") from error


def _reads_audio(track: Track) -> bool:
    if isinstance(track, Kept | Fitted):
        return isinstance(track, Fitted) and _reads_audio(track.inputs[0])
    return "audio" in track.own_uses or any(map(_reads_audio, track.inputs))


def _warm(track: Track) -> None:
    """A model's inputs are not needed once it is prepared."""
    track.warm()
    if not (isinstance(track, Kept) and track.is_model):
        for source in track.inputs:
            _warm(source)

"""Fills a batch, by the quickest way that its fields and clips allow."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._batch.blame import blaming
from feeder._batch.crops import Crop
from feeder._batch.fields import PaddedField, StackedField
from feeder._batch.finishing import Values, finish, rows_of, stack
from feeder._batch.items import Clips, Integers, Item, Items, Mask
from feeder._batch.read_ahead import ReadAhead
from feeder._batch.shortcuts import PlainAudio, PlainText
from feeder._batch.sizing import Sizer
from feeder._batch.sketch import Sketch
from feeder._batch.tracks.arrays import Fitted
from feeder._batch.tracks.base import LACKING, Track
from feeder._batch.tracks.kept import Kept
from feeder._batch.user_code import UserCode
from feeder._batch.values import ValueField
from feeder._batch.writers import Writer, writer_for
from feeder._corpus.audio import bulk
from feeder._stopwatch import Stopwatch

Field = PaddedField | StackedField | ValueField
Allocator = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Arrangement:
    """What concerns a batch as a whole."""

    crop: Crop | None
    sort_by: str | None
    function: UserCode | None
    order: tuple[str | bool, ...] | None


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
        self._sizer = Sizer(self.padded, self.fields, arrangement.crop, arrangement.sort_by)
        self._text = PlainText(self._written)
        # Where another field reads the audio too, a shortcut would have it read twice.
        self._plain = PlainAudio(self._written, crops=self.crop is not None)
        others = (n for n in (*self._written, *self._stacked) if n not in self._plain.fields)
        if any(_reads_audio(self.tracks[name]) for name in others):
            self._plain = PlainAudio({}, crops=False)
        self._read_ahead = ReadAhead()

    def only(self, wanted: Callable[[Field], bool]) -> "Builder":
        """A builder of some of the fields, less those that take their width from another."""
        fields = {name: field for name, field in self.all_fields.items() if wanted(field)}
        while stranded := [
            name
            for name, field in self.padded.items()
            if name in fields and field.padding.width_of not in (None, *fields)
        ]:
            del fields[stranded[0]]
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
        return self._sizer.sketches(items, [0, len(items)], at_least)[0]

    def sketches(self, items: Items, edges: list[int]) -> list[Sketch]:
        """Of the batches that `edges` cut the items into."""
        return self._sizer.sketches(items, edges)

    def build(
        self, sketch: Sketch, stopwatch: Stopwatch, allocate: Allocator
    ) -> tuple[Values, Integers]:
        """The batch, and for each of its rows the item that it holds."""
        items, sizer = sketch.items, self._sizer
        disk_seconds, is_slow = stopwatch.seconds["disk"], self._read_ahead.is_on
        rows: Iterable[Item] = items.each(stopwatch)
        examples: dict[str, NDArray[Any]] = {}
        if sizer.late:
            rows = list(rows)
            ready = self._read_ahead.loaded(rows, sizer.load) if is_slow else rows
            sketch, examples = sizer.measure(sketch, ready)
        order = sketch.sheet.order[sketch.rows]
        arrays = {
            name: allocate(*sizer.shape_and_dtype(field, len(items), sketch, examples.get(name)))
            for name, field in self._written.items()
        }
        filled = self._text.fill(items, order, arrays)
        if not is_slow:
            filled += self._plain.fill(sketch, arrays, stopwatch)
        left = (field for name, field in self._written.items() if name not in filled)
        writers = [writer_for(f, arrays[f.name], sketch.cuts(f.name), self.crop) for f in left]
        if is_slow and not sizer.late:
            rows = self._read_ahead.loaded(rows, partial(self._load, writers))
        stacked = self._fill(rows, writers, sketch) if writers or self._stacked else {}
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
                values[name], values[f"{name}_lengths"] = field.served(arrays[name], lengths)
        if self._arrangement.function:
            values = finish(self._arrangement.function, values, items)
        stopwatch.lap("features")
        return values, order

    def _load(self, writers: list[Writer], item: Item) -> None:
        for writer in writers:
            writer.load(item)
        for field in self._stacked.values():
            field.track.load(item)

    def _fill(
        self, rows: Iterable[Item], writers: list[Writer], sketch: Sketch
    ) -> dict[str, list[NDArray[Any]]]:
        """Write the padded fields, and gather the stacked ones."""
        stacked: dict[str, list[NDArray[Any]]] = {name: [] for name in self._stacked}
        places = sketch.sheet.places[sketch.rows].tolist()
        with blaming(lambda: item):
            for item in rows:
                for writer in writers:
                    writer.write(item, places[item.row])
                for name, field in self._stacked.items():
                    stacked[name].append(field.track.whole(item))
                item.made.clear()
        return stacked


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

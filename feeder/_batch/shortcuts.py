"""Filling whole fields with little or no Python for each row, since that is what holds the GIL."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from feeder._batch.fields import PaddedField
from feeder._batch.items import Integers, Items
from feeder._batch.loads import LoadError, plan_loads
from feeder._batch.sketch import Sketch
from feeder._batch.tracks.base import FromSamples
from feeder._batch.tracks.samples import Recording
from feeder._batch.tracks.signals import Spectral
from feeder._batch.tracks.tokens import Tokens
from feeder._stopwatch import Stopwatch

Arrays = Mapping[str, NDArray[Any]]

_LONGEST_PAUSE = 63  # in batches


class PlainText:
    """The fields of the index's own tokens."""

    def __init__(self, fields: Mapping[str, PaddedField]) -> None:
        self._fields = {
            name: (field, field.track)
            for name, field in fields.items()
            if field.is_direct and isinstance(field.track, Tokens) and field.track.is_text
        }

    def fill(self, items: Items, order: Integers, arrays: Arrays) -> list[str]:
        """Gives the fields that it has filled."""
        for name, (field, track) in self._fields.items():
            rows = field.time_last(arrays[name])
            track.fill_all(items.table, items.clips[order], rows, field.pad)
        return list(self._fields)


class PlainAudio:
    """The fields that are computed straight from the recordings, all at one rate and one cut."""

    def __init__(self, fields: Mapping[str, PaddedField], crops: bool) -> None:
        self.fields: dict[str, PaddedField] = {}
        self._heard: tuple[Recording, bool] | None = None  # and whether it is cropped
        for name, field in fields.items():
            source = field.cut_from
            if field.computed and field.is_direct and isinstance(source, Recording):
                heard = source, crops and bool(field.cropped)
                if not source.column and self._heard in (None, heard):
                    self._heard = heard
                    self.fields[name] = field
        self._passes = list(_passes(list(self.fields.values())))
        # A load that fails was read in vain, and with MP3 or 24-bit FLAC every one does.
        self._pause = self._next_pause = 0

    def fill(self, sketch: Sketch, arrays: Arrays, stopwatch: Stopwatch) -> list[str]:
        """Gives the fields that it has filled: all, or none where the clips do not allow it."""
        if not self._heard:
            return []
        if self._pause > 0:
            self._pause -= 1
            return []
        sheet, names, (source, is_cropped) = sketch.sheet, list(self.fields), self._heard
        if self not in sheet.made:
            sheet.made[self] = plan_loads(
                sheet, sheet.cuts[names[0]], source.sample_rate, is_cropped
            )
        if not (loads := sheet.made[self].get(sketch.number)):
            return []
        passes = [
            (write, [(field.time_last(arrays[field.name]), field.pad) for field in fields])
            for write, fields in self._passes
        ]
        try:
            for load in loads:
                for packed in load.read(source, stopwatch):
                    for write, outputs in passes:
                        write(packed, *outputs)
        except LoadError:
            self._pause = self._next_pause
            self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
            return []
        self._next_pause = 0
        return names


def _passes(fields: list[PaddedField]) -> Iterator[tuple[Callable[..., None], list[PaddedField]]]:
    """Each way through the samples, and the fields that it writes: two, if they share an FFT."""
    while fields:
        field = fields.pop(0)
        track = field.track
        assert isinstance(track, FromSamples)
        for other in fields:
            if isinstance(track, Spectral) and (both := track.paired_with(other.track)):
                fields.remove(other)
                yield both, [field, other]
                break
        else:
            yield track.fill_rows, [field]

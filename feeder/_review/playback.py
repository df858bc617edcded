"""The audio that each row of a batch was made from."""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from feeder._batch.crops import stretch
from feeder._batch.items import Integers, Item, Items
from feeder._batch.tracks.base import LACKING, FromSamples, Track
from feeder._batch.tracks.samples import Recording
from feeder._dsp import to_float
from feeder._errors import DataError
from feeder._review.pictures import Floats
from feeder._review.preview import Preview
from feeder._stopwatch import Stopwatch


class Sound(NamedTuple):
    samples: Floats
    sample_rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate


def sounds(preview: Preview) -> Iterator[Sound | DataError | None]:
    """None for a clip without audio; an error where it is damaged, but no field reads it."""
    spans = _crops(preview)
    for row in range(len(preview.batch.ids)):
        item = preview.item(row)
        try:
            yield _sound(preview, item, spans[item.row] if spans else None)
        except DataError as error:
            yield error


def _sound(preview: Preview, item: Item, span: tuple[Fraction, Fraction] | None) -> Sound | None:
    alone = Items(item.table, np.array([item.clip]))
    tracks = (t for t in _sample_tracks(preview, item) if t.lengths(alone)[0] != LACKING)
    if (track := next(tracks, None)) is None:
        return None
    rate, crop = track.sample_rate, preview.builder.crop
    assert rate is not None
    if crop is None or span is None:
        return Sound(to_float(track.whole(item)), rate)
    length = int(track.lengths(alone)[0]) if track.is_sized else track.measure(item)
    start, stop = (round(time * rate) for time in span)
    fill = None if crop.short_clips == "reflect" else 0
    return Sound(to_float(stretch(track, item, start, stop, length, fill)), rate)


def _sample_tracks(preview: Preview, item: Item) -> Iterator[Track]:
    """What the fields are computed from, transforms included; then the plain recording."""
    builder = preview.builder

    def rank(name: str) -> tuple[bool, bool]:
        # A function's input says less of what a trainer gets than a spectrogram's does.
        return preview.specs[name].kind == "function", name not in builder.fields

    for name in sorted(builder.tracks, key=rank):
        if preview.specs[name].kind == "waveform":
            yield builder.tracks[name]
        else:
            yield from (
                t.samples for t in builder.tracks[name].walk() if isinstance(t, FromSamples)
            )
    yield Recording(int(item.table.sample_rates[item.clip]), "soxr", None)


def _crops(preview: Preview) -> list[tuple[Fraction, Fraction]] | None:
    """The second at which each item's crop starts, and that at which it ends."""
    crop, items = preview.builder.crop, preview.items
    if crop is None:
        return None
    tracks = {name: f.cut_from for name, f in preview.builder.padded.items() if f.cropped}
    cuts = crop.cut({name: _lengths(track, items) for name, track in tracks.items()}, items.chance)
    name = next(iter(tracks))
    step = Fraction(tracks[name].hop_length, tracks[name].sample_rate)
    starts, spans = (column.tolist() for column in cuts[name])
    return [
        (start * step, (start + span) * step) for start, span in zip(starts, spans, strict=True)
    ]


def _lengths(track: Track, items: Items) -> Integers:
    if track.is_sized:
        return track.lengths(items)
    return np.array([track.measure(item) for item in items.each(Stopwatch())], np.int64)

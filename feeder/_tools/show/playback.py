"""The audio that each row of a batch was made from."""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from feeder._collate.crops import padded_slice
from feeder._core.arrays import Floats, Ints
from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._dsp.arrays import to_float
from feeder._features.audio import ClipAudio
from feeder._features.base import MISSING, Feature, SignalFeature
from feeder._features.examples import Example, Examples
from feeder._tools.show.preview import Preview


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


def _sound(preview: Preview, item: Example, span: tuple[Fraction, Fraction] | None) -> Sound | None:
    alone = Examples(item.table, np.array([item.clip]))
    features = (t for t in _sample_features(preview, item) if t.lengths(alone)[0] != MISSING)
    if (feature := next(features, None)) is None:
        return None
    rate, crop = feature.sample_rate, preview.builder.crop
    assert rate is not None
    if crop is None or span is None:
        return Sound(to_float(feature.get(item)), rate)
    length = (
        int(feature.lengths(alone)[0]) if feature.has_known_length else feature.exact_length(item)
    )
    start, stop = (round(time * rate) for time in span)
    fill = None if crop.short_clips == "reflect" else 0
    return Sound(to_float(padded_slice(feature, item, start, stop, length, fill)), rate)


def _sample_features(preview: Preview, item: Example) -> Iterator[Feature]:
    """What the fields are computed from, transforms included; then the plain recording."""
    builder = preview.builder

    def rank(name: str) -> tuple[bool, bool]:
        # A function's input says less of what a trainer gets than a spectrogram's does.
        return preview.specs[name].kind == "function", name not in builder.fields

    for name in sorted(builder.features, key=rank):
        if preview.specs[name].kind == "waveform":
            yield builder.features[name]
        else:
            yield from (
                t.samples for t in builder.features[name].walk() if isinstance(t, SignalFeature)
            )
    yield ClipAudio(int(item.table.sample_rates[item.clip]), "soxr", None)


def _crops(preview: Preview) -> list[tuple[Fraction, Fraction]] | None:
    """The second at which each item's crop starts, and that at which it ends."""
    crop, items = preview.builder.crop, preview.items
    if crop is None:
        return None
    features = {name: f.crop_source for name, f in preview.builder.padded.items() if f.cropped}
    cuts = crop.cut(
        {name: _lengths(feature, items) for name, feature in features.items()}, items.rng
    )
    name = next(iter(features))
    step = Fraction(features[name].hop_length, features[name].sample_rate)
    starts, spans = (column.tolist() for column in cuts[name])
    return [
        (start * step, (start + span) * step) for start, span in zip(starts, spans, strict=True)
    ]


def _lengths(feature: Feature, items: Examples) -> Ints:
    if feature.has_known_length:
        return feature.lengths(items)
    return np.array([feature.exact_length(item) for item in items.iterate(Stopwatch())], np.int64)

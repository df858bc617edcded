"""Recovers the audio that each row of a batch was made from, so that the page can play it."""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from feeder._core.arrays import Floats, Ints
from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._dsp.arrays import to_float
from feeder._features.audio import ClipAudio
from feeder._features.base import MISSING, Feature, SignalFeature
from feeder._features.examples import Example, Examples
from feeder._tools.show.preview import BatchPreview


class RowAudio(NamedTuple):
    """The audio that `feeder show` plays for one row of a batch, with its crop and transforms."""

    samples: Floats
    sample_rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate


def row_audio(preview: BatchPreview) -> Iterator[RowAudio | DataError | None]:
    """Yields each row's audio, or None if its clip has none.

    Damaged audio yields an error. That happens only if no field of the batch reads the audio.
    """
    spans = _crop_times(preview)
    for row in range(len(preview.batch.ids)):
        example = preview.example(row)
        try:
            yield _audio_of(preview, example, spans[example.row] if spans else None)
        except DataError as error:
            yield error


def _audio_of(
    preview: BatchPreview, example: Example, span: tuple[Fraction, Fraction] | None
) -> RowAudio | None:
    single = Examples(example.table, np.array([example.clip]))
    features = (
        each for each in _audio_sources(preview, example) if each.lengths(single)[0] != MISSING
    )
    if (feature := next(features, None)) is None:
        return None
    rate, crop = feature.sample_rate, preview.builder.crop
    assert rate is not None
    if crop is None or span is None:
        return RowAudio(to_float(feature.get(example)), rate)
    length = (
        int(feature.lengths(single)[0])
        if feature.has_known_length
        else feature.exact_length(example)
    )
    start, stop = (round(time * rate) for time in span)
    fill = None if crop.short_clips == "reflect" else 0
    return RowAudio(to_float(feature.get_padded_slice(example, (start, stop), length, fill)), rate)


def _audio_sources(preview: BatchPreview, example: Example) -> Iterator[Feature]:
    """Yields the audio that the fields are computed from, best first, and last the plain clip."""
    builder = preview.builder

    def priority(name: str) -> tuple[bool, bool]:
        # A spectrogram's input is closer to what the trainer gets than a function's input is.
        return preview.specs[name].kind == "function", name not in builder.fields

    for name in sorted(builder.features, key=priority):
        if preview.specs[name].kind == "waveform":
            yield builder.features[name]
        else:
            yield from (
                each.samples
                for each in builder.features[name].walk()
                if isinstance(each, SignalFeature)
            )
    yield ClipAudio(int(example.table.sample_rates[example.clip]), "soxr", None)


def _crop_times(preview: BatchPreview) -> list[tuple[Fraction, Fraction]] | None:
    """Returns the start and the end of each example's crop in seconds, or None without crops."""
    crop, examples = preview.builder.crop, preview.examples
    if crop is None:
        return None
    features = {name: f.crop_source for name, f in preview.builder.padded.items() if f.cropped}
    crops = crop.cut(
        {name: _lengths(feature, examples) for name, feature in features.items()}, examples.rng
    )
    name = next(iter(features))
    hop_seconds = Fraction(features[name].hop_length, features[name].sample_rate)
    starts, sizes = (column.tolist() for column in crops[name])
    return [
        (start * hop_seconds, (start + size) * hop_seconds)
        for start, size in zip(starts, sizes, strict=True)
    ]


def _lengths(feature: Feature, examples: Examples) -> Ints:
    if feature.has_known_length:
        return feature.lengths(examples)
    return np.array(
        [feature.exact_length(example) for example in examples.iterate(Stopwatch())], np.int64
    )

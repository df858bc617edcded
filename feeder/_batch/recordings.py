"""The recording as each field hears it: at the field's rate, and through its transforms."""

from collections.abc import Mapping
from typing import Any

from feeder._batch.specs import AudioSettings, FieldSpec
from feeder._batch.tools import Tools
from feeder._batch.tracks.base import Track
from feeder._batch.tracks.samples import Recording, Resampled, Transformed
from feeder._batch.transforms import Transform
from feeder._dsp import MelSettings, faintest_noise
from feeder._settings import digest

_SEE_SAMPLES = ("waveform", "pitch", "durations")
_QUICK_ROUNDING = 2e-6  # how far the quick resampler's samples may be from soxr's


class Recordings:
    def __init__(
        self,
        specs: Mapping[str, FieldSpec],
        transforms: tuple[Any, ...],
        resample_crops: bool,
        tools: Tools,
    ) -> None:
        # Transforms run once, at the highest rate, so that fields of all rates hear the same.
        self._highest = max((spec.sample_rate or 0 for spec in specs.values()), default=0)
        self._is_exact = any(map(_shows_rounding, specs.values()))
        self._transforms = transforms
        self._resample_crops = resample_crops
        self._tools = tools
        self._transformed: dict[str, Transformed] = {}

    def heard_by(self, spec: FieldSpec, rate: int) -> Track:
        audio = spec[AudioSettings]
        steps = self._transforms if audio.transforms is None else audio.transforms
        if not steps:
            return Recording(
                rate, audio.resampler, audio.audio_column, self._resample_crops, self._is_exact
            )
        recording = Recording(self._highest, audio.resampler, audio.audio_column)
        transforms = [self._transform(spec, place, step) for place, step in enumerate(steps)]
        key = digest(audio.audio_column, steps)
        track = self._transformed.setdefault(key, Transformed(recording, transforms))
        return track if rate == self._highest else Resampled(track, rate, audio.resampler)

    def _transform(self, spec: FieldSpec, number: int, values: object) -> Transform:
        owner = spec.place if spec[AudioSettings].transforms else spec.stream_place
        place = f"{owner}, transform {number + 1}"
        return self._tools.get(
            lambda: Transform(values, self._tools.folder, place), "transform", values
        )


def _shows_rounding(spec: FieldSpec) -> bool:
    """Whether the field could tell the quick resampler from soxr.

    Upsampled audio has bands with nothing but rounding in them, which a low floor lays bare.
    """
    if spec.kind == "mel":
        return faintest_noise(spec[MelSettings]) < _QUICK_ROUNDING
    return spec.kind in _SEE_SAMPLES

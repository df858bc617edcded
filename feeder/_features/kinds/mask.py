"""The `mask` kind of field."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from feeder._core.arrays import Ints, Mask
from feeder._core.errors import SettingsError
from feeder._dsp.arrays import PackedClips, Scratch
from feeder._features.base import Feature, Output, SignalFeature
from feeder._features.examples import Chunk, Example
from feeder._features.graph import FeatureGraph
from feeder._features.kinds.ids import check_integers, exact_lengths, known_dtype
from feeder._features.kinds.labels import AlignedFeature, AlignedSettings, AlignedSpec
from feeder._features.settings import CorpusArraySettings, OutputSettings, SourceFieldSettings
from feeder._features.spec import FieldSpec, FingerprintRule


class MaskSpec(AlignedSpec):
    """A `mask` field is 1 where another field has values and 0 on its padding, as `[B, T]`."""

    kind = "mask"
    groups = (SourceFieldSettings, AlignedSettings)
    fingerprint = FingerprintRule("Mask", groups)

    def __init__(
        self, name: str, values: object, place: str, folder: Path, others: Mapping[str, FieldSpec]
    ) -> None:
        super().__init__(name, values, place, folder, others)
        output = self[OutputSettings]
        # A field with `array` is cut by frames, even if no clip has that array.
        crop = output.crop or ("frames" if self.source[CorpusArraySettings].array else None)
        self._settings[OutputSettings] = replace(
            output, crop=crop, time_first=False, channel_axis=False
        )

    def make_feature(self, graph: FeatureGraph) -> Feature:
        source = graph.feature(self.source.name)
        if ignored := self._ignored_ids(graph):
            check_integers(known_dtype(source), self.source.name, f"{self.place}: `ignore`")
            return IdMaskFeature(self, source, ignored)
        if isinstance(source, SignalFeature):
            return SignalMaskFeature(source, OnesFeature(self, source.samples, ()))
        return OnesFeature(self, source, ())


class OnesFeature(AlignedFeature):
    """Gives a 1 for each position of another feature, which is read only to learn its length."""

    store_tag = "Ones"
    dtype = np.dtype(np.int16)  # so that it can stand for audio samples too

    @property
    def required_inputs(self) -> tuple[Feature, ...]:
        return () if self.has_known_length else self.inputs

    def compute(self, example: Example) -> NDArray[Any]:
        return np.ones(self.exact_length(example), self.dtype)

    def compute_joined(self, chunk: Chunk) -> NDArray[Any]:
        return np.ones(exact_lengths(self, chunk).sum(), self.dtype)

    def exact_length(self, example: Example) -> int:
        if not self.has_known_length:
            return super().exact_length(example)
        return int(exact_lengths(self, example.chunk)[example.row - example.chunk.rows.start])

    def get_slice(self, example: Example, start: int, stop: int) -> NDArray[Any]:
        return np.ones(stop - start, self.dtype)


class IdMaskFeature(AlignedFeature):
    """Gives a 1 for each id of another feature, except for the ignored ids."""

    store_tag = "IdMask"
    dtype = np.dtype(np.bool_)

    def __init__(self, spec: AlignedSpec, ids: Feature, ignored: tuple[int, ...]) -> None:
        super().__init__(spec, ids, ignored)
        self.settings = ignored

    def compute_joined(self, chunk: Chunk) -> Mask:
        ids = self._joined_ids(chunk)
        if ids.ndim > 1:
            raise SettingsError(
                f"{self._place}: `ignore` needs one id at each position, and `{self._source_name}` "
                f"has frames of shape {list(ids.shape[:-1])}. Remove `ignore`."
            )
        return ~np.isin(ids, self._ignored)


class SignalMaskFeature(SignalFeature):
    """Frames a signal of ones as a waveform or a spectrogram frames the audio.

    So it is cropped as they are, and is 0 where a short clip was lengthened with silence.
    """

    store_tag = "SignalMask"

    def __init__(self, signal: SignalFeature, ones: Feature) -> None:
        super().__init__(ones)
        self.hop_length = signal.hop_length
        self.settings = (signal.store_tag, signal.settings)
        self._signal = signal

    def frames(self, samples: Ints) -> Ints:
        return self._signal.frames(samples)

    def fill_rows(self, clips: PackedClips, output: Output, scratch: Scratch) -> None:
        out, pad = output
        counts = self.frames(clips.lengths).tolist()
        for (ones, row), count in zip(clips.clips(), counts, strict=True):
            firsts = ones[:: self.hop_length][:count]
            out[row, : len(firsts)] = firsts
            # A centred spectrogram may have a frame that begins after the last sample.
            out[row, len(firsts) : count] = ones[-1]
            out[row, count:] = pad

"""The `durations` kind of field."""

import threading
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import DataError, FeederError, SettingsError
from feeder._core.user_code import UserCode, is_reference
from feeder._dsp import alignment
from feeder._dsp.arrays import to_float
from feeder._dsp.resampling import resample
from feeder._features import ctc_model
from feeder._features.base import MISSING, Feature, SignalFeature
from feeder._features.examples import Example, Examples
from feeder._features.graph import FeatureGraph, FeatureSpec
from feeder._features.kinds.energy import EnergyFeature
from feeder._features.kinds.spectrogram import stft_input
from feeder._features.settings import (
    OutputSettings,
    PaddingSettings,
    SourceFieldSettings,
)
from feeder._features.spec import FingerprintRule
from feeder._features.stored import StoredFeature
from feeder._functions.calls import as_array


class DurationSettings(Struct, frozen=True, kw_only=True):
    """The settings that choose the aligner and the tokens of a `durations` field."""

    aligner: str = "facebook/wav2vec2-base-960h"
    """The CTC model that aligns the tokens with the audio. Give the folder of a Hugging Face model,
    or its name with an optional `@revision`. Such a model needs the `align` extra, and runs on a
    GPU if there is one. You can also name your own aligner as `"module:name"`."""
    arguments: dict[str, Any] | None = None
    """Keyword arguments for your own aligner."""
    tokens: str = "tokens"
    """The name of the `tokens` field to align."""
    zero: tuple[str, ...] = ()
    """The symbols that get no frames, such as `[" "]`. Every other symbol gets at least one
    frame."""
    score: alignment.Score = "spikes"
    """How frames are assigned to tokens. With `"spikes"`, a frame goes to the token with the
    nearest spike on the best CTC path, and a pause goes to a space or a punctuation mark.
    `"shifted"` is the score that IMS-Toucan uses with its own aligner."""


class OutlierSettings(Struct, frozen=True, kw_only=True):
    """The settings that leave out the clips whose alignment loss is far above the mean."""

    outlier_deviations: Annotated[float, Meta(gt=0)] = 3.5
    """A clip is left out and reported if its CTC loss is more than this many standard deviations
    above the stream's mean."""
    outlier_min_clips: Annotated[int, Meta(ge=1)] = 300
    """Outliers are left out only if the stream has more clips than this. For a smaller stream,
    `feeder prepare --worst N` lists the clips with the highest loss."""

    def threshold(self, losses: NDArray[np.floating]) -> float:
        losses = losses[np.isfinite(losses)].astype(np.float64)
        if len(losses) <= self.outlier_min_clips:
            return np.inf
        return float(losses.mean() + self.outlier_deviations * losses.std(ddof=1))


class DurationsSpec(FeatureSpec):
    """A `durations` field holds each token's number of spectrogram frames, as int64 `[B, L]`.

    It is always kept in the feature store.
    """

    kind = "durations"
    groups = (
        PaddingSettings,
        DurationSettings,
        OutputSettings,
        OutlierSettings,
        SourceFieldSettings,
    )
    fingerprint = FingerprintRule(
        "Durations",
        (PaddingSettings, DurationSettings),
        (OutputSettings, OutlierSettings, SourceFieldSettings),
    )
    defaults: ClassVar = {"of": "mel"}

    @property
    def is_stored(self) -> bool:
        return True

    @property
    def needs_exact_resampling(self) -> bool:
        return True

    def make_feature(self, graph: FeatureGraph) -> Feature:
        settings = self[DurationSettings]
        key = ("aligner", settings.aligner, settings.arguments)
        aligner = graph.user_code.get(lambda: Aligner(settings, self.folder), *key)
        ids = graph.input(self, "tokens", settings.tokens, kinds=("tokens",))
        frames = EnergyFeature(*stft_input(graph, self))
        durations = DurationsFeature(ids, frames, aligner, settings)
        stored = graph.with_store(self, durations, is_model=True)
        loss = graph.with_store(self, AlignmentLoss(durations), is_model=True, suffix=" loss")
        if isinstance(loss, StoredFeature):
            graph.losses[self.name] = loss
        return stored


class Aligner:
    """Gets CTC logits for a clip from a Hugging Face model, or from a user's function."""

    def __init__(self, settings: DurationSettings, folder: Path) -> None:
        name = settings.aligner
        self.code = None
        if is_reference(name):
            self.code = UserCode(name, settings.arguments, folder, "aligner")
        elif settings.arguments:
            raise SettingsError(
                f'`arguments` are for an aligner of your own, and "{name}" names a model. '
                "Remove them."
            )
        self._name = str(folder / name) if not self.code and (folder / name).is_dir() else name
        self._thread_local = threading.local()

    def version(self) -> str:
        return self.code.source_version if self.code else ctc_model.model_identity(self._name)

    def __call__(self, audio: NDArray[np.float32], sample_rate: int, symbols: list[str]) -> Any:
        if self.code:
            return self.code.call(audio, sample_rate, symbols)
        if not hasattr(self._thread_local, "model"):
            self._thread_local.model = ctc_model.CtcModel(self._name)
        model = self._thread_local.model
        try:
            return model(resample(audio, sample_rate, model.sample_rate), symbols)
        except ValueError as error:
            raise DataError(f"It cannot be aligned: {error}") from None


class DurationsFeature(Feature):
    """Aligns a clip's tokens with its audio, and gives the number of frames of each token."""

    store_tag = "Alignment"
    dtype = np.dtype(np.int64)
    settings: DurationSettings

    def __init__(
        self, tokens: Feature, frames: SignalFeature, aligner: Aligner, settings: DurationSettings
    ) -> None:
        self.inputs = (tokens, frames)
        self.settings = settings
        self._frames = frames
        self._aligner = aligner

    def lengths(self, examples: Examples) -> Ints:
        tokens, frames = (feature.lengths(examples) for feature in self.inputs)
        return np.where(frames == MISSING, MISSING, tokens)

    def compute(self, example: Example) -> Ints:
        return self._cached_alignment(example)[0]

    def loss(self, example: Example) -> float:
        return self._cached_alignment(example)[1]

    def version(self) -> str:
        return f"{alignment.VERSION} {self._aligner.version()}"

    def _cached_alignment(self, example: Example) -> tuple[Ints, float]:
        if (key := (self, "alignment")) not in example.cache:
            try:
                example.cache[key] = self._align(example)
            except FeederError as error:
                example.cache[key] = error  # or the loss would run the model again
        if isinstance(example.cache[key], FeederError):
            raise example.cache[key]
        return example.cache[key]  # type: ignore[no-any-return]

    def _align(self, example: Example) -> tuple[Ints, float]:
        symbols = [example.table.symbols[id] for id in self.inputs[0].get(example).tolist()]
        logits, classes, blank = self._run_aligner(example, symbols)
        try:
            return alignment.align(
                logits,
                classes,
                blank=blank,
                frames=self._frames.exact_length(example),
                zero=np.array([symbol in self.settings.zero for symbol in symbols]),
                pauses=alignment.find_unspoken(symbols),
                score=self.settings.score,
            )
        except ValueError as error:
            raise DataError(f"It cannot be aligned: {error}") from None

    def _run_aligner(self, example: Example, symbols: list[str]) -> tuple[NDArray[Any], Ints, int]:
        audio = np.array(to_float(self._frames.samples.get(example)))
        assert self._frames.sample_rate is not None
        name = self.settings.aligner
        match self._aligner(audio, self._frames.sample_rate, symbols):
            case (logits, classes, blank) if len(classes) == len(symbols):
                return as_array(logits, name), as_array(classes, name).astype(np.int64), int(blank)
        raise SettingsError(
            f"The aligner {name} must return (logits, classes, blank), with one class for each "
            "symbol."
        )


class AlignmentLoss(Feature):
    """Gives the CTC loss of a clip's alignment, which is high if its text is wrong."""

    store_tag = "AlignmentLoss"

    def __init__(self, source: DurationsFeature) -> None:
        self.inputs = (source,)
        self._source = source

    def lengths(self, examples: Examples) -> Ints:
        return np.minimum(self._source.lengths(examples), 1)

    def compute(self, example: Example) -> NDArray[np.float32]:
        return np.array(self._source.loss(example), np.float32)

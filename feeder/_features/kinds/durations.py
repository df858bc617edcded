"""Each token's frames, and values averaged over them."""

import threading
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._core.arrays import Ints
from feeder._core.errors import DataError, FeederError, SettingsError
from feeder._core.user_code import UserCode, is_reference
from feeder._dsp import alignment, prosody
from feeder._dsp.arrays import to_float
from feeder._dsp.resampling import resample
from feeder._features import ctc_model
from feeder._features.base import MISSING, Feature, SignalFeature
from feeder._features.examples import Example, Examples
from feeder._features.kinds.function import as_array


class DurationSettings(Struct, frozen=True, kw_only=True):
    aligner: str = "facebook/wav2vec2-base-960h"
    arguments: dict[str, Any] | None = None
    tokens: str = "tokens"
    zero: tuple[str, ...] = ()
    score: alignment.Score = "spikes"


class OutlierSettings(Struct, frozen=True, kw_only=True):
    outlier_deviations: Annotated[float, Meta(gt=0)] = 3.5
    outlier_min_clips: Annotated[int, Meta(ge=1)] = 300

    def threshold(self, losses: NDArray[np.floating]) -> float:
        losses = losses[np.isfinite(losses)].astype(np.float64)
        if len(losses) <= self.outlier_min_clips:
            return np.inf
        return float(losses.mean() + self.outlier_deviations * losses.std(ddof=1))


class Aligner:
    """A Hugging Face CTC model, or a user's function that gives what such a model does."""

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
        self._of_thread = threading.local()

    def version(self) -> str:
        return self.code.source_version if self.code else ctc_model.model_identity(self._name)

    def __call__(self, audio: NDArray[np.float32], sample_rate: int, symbols: list[str]) -> Any:
        if self.code:
            return self.code.call(audio, sample_rate, symbols)
        if not hasattr(self._of_thread, "model"):
            self._of_thread.model = ctc_model.CtcModel(self._name)
        model = self._of_thread.model
        try:
            return model(resample(audio, sample_rate, model.sample_rate), symbols)
        except ValueError as error:
            raise DataError(f"It cannot be aligned: {error}") from None


class DurationsFeature(Feature):
    """The durations. The same search gives the CTC loss."""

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
        return self._search(example)[0]

    def loss(self, example: Example) -> float:
        return self._search(example)[1]

    def version(self) -> str:
        return f"{alignment.VERSION} {self._aligner.version()}"

    def _search(self, example: Example) -> tuple[Ints, float]:
        if (key := (self, "search")) not in example.cache:
            try:
                example.cache[key] = self._align(example)
            except FeederError as error:
                example.cache[key] = error  # or the loss would run the model again, to the same end
        if isinstance(example.cache[key], FeederError):
            raise example.cache[key]
        return example.cache[key]  # type: ignore[no-any-return]

    def _align(self, example: Example) -> tuple[Ints, float]:
        symbols = [example.table.symbols[id] for id in self.inputs[0].get(example).tolist()]
        logits, classes, blank = self._listen(example, symbols)
        try:
            return alignment.align(
                logits,
                classes,
                blank=blank,
                frames=self._frames.exact_length(example),
                zero=np.array([symbol in self.settings.zero for symbol in symbols]),
                pauses=alignment.soundless(symbols),
                score=self.settings.score,
            )
        except ValueError as error:
            raise DataError(f"It cannot be aligned: {error}") from None

    def _listen(self, example: Example, symbols: list[str]) -> tuple[NDArray[Any], Ints, int]:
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
    store_tag = "AlignmentLoss"

    def __init__(self, source: DurationsFeature) -> None:
        self.inputs = (source,)
        self._source = source

    def lengths(self, examples: Examples) -> Ints:
        return np.minimum(self._source.lengths(examples), 1)

    def compute(self, example: Example) -> NDArray[np.float32]:
        return np.array(self._source.loss(example), np.float32)


class AveragedFeature(Feature):
    """Frame values averaged over each token's frames, or divided by their mean, or both."""

    store_tag = "Averaged"

    def __init__(
        self, frames: Feature, durations: Feature | None, normalise: bool, skip_zeros: bool
    ) -> None:
        self.inputs = (frames, durations) if durations else (frames,)
        self.settings = (normalise, skip_zeros)
        self._durations, self._normalise, self._skip_zeros = durations, normalise, skip_zeros
        if not durations:
            self._take_after(frames)

    def lengths(self, examples: Examples) -> Ints:
        return self.inputs[-1].lengths(examples)

    def compute(self, example: Example) -> NDArray[np.float32]:
        values = self.inputs[0].get(example)
        if self._durations:
            durations = self._durations.get(example)
            try:
                values = prosody.average_per_token(values, durations, skip_zeros=self._skip_zeros)
            except ValueError as error:
                raise DataError(f"Its durations do not fit its frames: {error}") from None
        return prosody.divide_by_mean(values) if self._normalise else values

"""Each token's frames, and values averaged over them."""

import threading
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from feeder._batch import ctc_model
from feeder._batch.items import Integers, Item, Items
from feeder._batch.tracks.base import LACKING, FromSamples, Track
from feeder._batch.tracks.functions import as_array
from feeder._batch.user_code import UserCode, is_reference
from feeder._dsp import alignment, prosody, resample, to_float
from feeder._errors import DataError, FeederError, SettingsError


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


class Alignment(Track):
    """The durations. The same search gives the CTC loss."""

    store_tag = "Alignment"
    dtype = np.dtype(np.int64)
    settings: DurationSettings

    def __init__(
        self, tokens: Track, frames: FromSamples, aligner: Aligner, settings: DurationSettings
    ) -> None:
        self.inputs = (tokens, frames)
        self.settings = settings
        self._frames = frames
        self._aligner = aligner

    def lengths(self, items: Items) -> Integers:
        tokens, frames = (track.lengths(items) for track in self.inputs)
        return np.where(frames == LACKING, LACKING, tokens)

    def make(self, item: Item) -> Integers:
        return self._search(item)[0]

    def loss(self, item: Item) -> float:
        return self._search(item)[1]

    def version(self) -> str:
        return f"{alignment.VERSION} {self._aligner.version()}"

    def _search(self, item: Item) -> tuple[Integers, float]:
        if (key := (self, "search")) not in item.made:
            try:
                item.made[key] = self._align(item)
            except FeederError as error:
                item.made[key] = error  # or the loss would run the model again, to the same end
        if isinstance(item.made[key], FeederError):
            raise item.made[key]
        return item.made[key]  # type: ignore[no-any-return]

    def _align(self, item: Item) -> tuple[Integers, float]:
        symbols = [item.table.symbols[id] for id in self.inputs[0].whole(item).tolist()]
        logits, classes, blank = self._listen(item, symbols)
        try:
            return alignment.align(
                logits,
                classes,
                blank=blank,
                frames=self._frames.measure(item),
                zero=np.array([symbol in self.settings.zero for symbol in symbols]),
                pauses=alignment.soundless(symbols),
                score=self.settings.score,
            )
        except ValueError as error:
            raise DataError(f"It cannot be aligned: {error}") from None

    def _listen(self, item: Item, symbols: list[str]) -> tuple[NDArray[Any], Integers, int]:
        audio = np.array(to_float(self._frames.samples.whole(item)))
        assert self._frames.sample_rate is not None
        name = self.settings.aligner
        match self._aligner(audio, self._frames.sample_rate, symbols):
            case (logits, classes, blank) if len(classes) == len(symbols):
                return as_array(logits, name), as_array(classes, name).astype(np.int64), int(blank)
        raise SettingsError(
            f"The aligner {name} must return (logits, classes, blank), with one class for each "
            "symbol."
        )


class AlignmentLoss(Track):
    store_tag = "AlignmentLoss"

    def __init__(self, source: Alignment) -> None:
        self.inputs = (source,)
        self._source = source

    def lengths(self, items: Items) -> Integers:
        return np.minimum(self._source.lengths(items), 1)

    def make(self, item: Item) -> NDArray[np.float32]:
        return np.array(self._source.loss(item), np.float32)


class Averaging(Struct, frozen=True, kw_only=True):
    per: str | None = None
    normalise: bool = False


class Averaged(Track):
    """Frame values averaged over each token's frames, or divided by their mean, or both."""

    store_tag = "Averaged"

    def __init__(
        self, frames: Track, durations: Track | None, normalise: bool, skip_zeros: bool
    ) -> None:
        self.inputs = (frames, durations) if durations else (frames,)
        self.settings = (normalise, skip_zeros)
        self._durations, self._normalise, self._skip_zeros = durations, normalise, skip_zeros
        if not durations:
            self._take_after(frames)

    def lengths(self, items: Items) -> Integers:
        return self.inputs[-1].lengths(items)

    def make(self, item: Item) -> NDArray[np.float32]:
        values = self.inputs[0].whole(item)
        if self._durations:
            durations = self._durations.whole(item)
            try:
                values = prosody.average_per_token(values, durations, skip_zeros=self._skip_zeros)
            except ValueError as error:
                raise DataError(f"Its durations do not fit its frames: {error}") from None
        return prosody.divide_by_mean(values) if self._normalise else values

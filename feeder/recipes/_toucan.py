"""The steps between a user's models that make IMS-Toucan's batches from recordings."""

import numpy as np
from numpy.typing import NDArray

from feeder._core.errors import DataError, SettingsError
from feeder._features.clip import Clip

_MARGIN = 2000  # samples of silence at each end
_CODEBOOKS, _CODEC_HOP, _MEL_HOP = 24, 320, 256


def trim(clip: Clip, generator: np.random.Generator) -> NDArray[np.float32]:
    """From the first span of `voice` to the last, with silence between them and around."""
    audio, spans = clip["recording"].copy(), clip["voice"]
    if spans.size and (spans.ndim != 2 or len(spans) != 2 or spans.dtype.kind not in "iu"):
        raise SettingsError(
            f"`voice` is {spans.dtype} {list(spans.shape)}. Its function must return two lists of "
            "whole samples at 16 kHz: the starts of the speech, and its ends."
        )
    starts, ends = spans.reshape(2, -1).astype(np.int64)
    if (starts > ends).any() or (starts[1:] < starts[:-1]).any():
        raise SettingsError(
            f"The spans in `voice` must be in time order, but they are {spans.tolist()}."
        )
    is_speech = np.zeros(len(audio), bool)
    for start, end in zip(starts.clip(0), ends.clip(0), strict=True):
        is_speech[start:end] = True
    if not len(places := np.flatnonzero(is_speech)):
        raise DataError("No speech was found in it.")
    audio[~is_speech] = 0
    return np.pad(audio[places[0] : places[-1] + 1], _MARGIN)


def frames(clip: Clip, generator: np.random.Generator) -> np.int64:
    return np.int64(clip["durations"].sum())


def check(clip: Clip, generator: np.random.Generator) -> bool:
    """Refuses the clips that the trainer would crash on, or get a NaN loss from."""
    text, codes, durations = clip["text"], clip["codes"], clip["durations"]
    if codes.ndim != 2 or len(codes) != _CODEBOOKS:
        raise SettingsError(
            f"`codes` has the shape {list(codes.shape)}. Its function must return "
            f"[{_CODEBOOKS}, frames]."
        )
    if text.shape[-1] != len(durations):
        raise DataError(
            f"Its `text` has the shape {list(text.shape)}, for {len(durations)} phones. The last "
            "axis must hold one vector for each symbol that the `text_function` gives."
        )
    if durations.sum() != (wanted := 1 + _CODEC_HOP * codes.shape[1] // _MEL_HOP):
        raise DataError(
            f"Its durations add up to {durations.sum()}, not to the {wanted} frames of its codes. "
            f"The decoder must give {_CODEC_HOP} samples for each column of codes."
        )
    if not clip["pitch"].any():
        raise DataError("It has no voiced frame, so its pitch cannot be normalised.")
    if not np.isfinite(clip["speaker_embedding"]).all():
        raise DataError("Its `speaker_embedding` holds NaN or infinity.")
    return True

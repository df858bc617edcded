"""PVCGAN's mixup, and its inference batch.

`choose` alone has arguments and draws at random, so the fields that follow it cannot disagree.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from feeder._core.errors import SettingsError
from feeder._dsp.waveform import reflect_positions
from feeder._features.clip import Clip

_WEIGHTS = (0.3, 0.7)


class _Mixup(NamedTuple):
    """Two spans of a song to mix, in frames. A `weight` of 1 leaves the first as it is."""

    first: int
    second: int
    frames: int
    hop_length: int
    weight: float

    @classmethod
    def of(cls, clip: Clip) -> "_Mixup":
        first, second, frames, hop_length, weight = clip["mixup"].tolist()
        return cls(int(first), int(second), int(frames), int(hop_length), weight)


def choose(clip: Clip, generator: Generator, share: float, frames: int, hop_length: int) -> _Mixup:
    if not 0 <= share <= 1 or frames < 1 or hop_length < 1:
        raise SettingsError(
            "The `arguments` of the field `mixup` need a `share` from 0 to 1, and positive "
            "`frames` and `hop_length`."
        )
    room = clip.length("stored_wav") // hop_length - frames
    if room < 0:
        return _Mixup(0, 0, frames, hop_length, 1)
    first, second = generator.integers(room + 1, size=2).tolist()
    # A back-translated clip's mel is another singer's, and cannot be made from its audio.
    is_original = clip.column("speaker_id") == clip.column("mel_speaker_id")
    is_mixed = is_original and clip.is_drawn and generator.random() < share
    weight = generator.uniform(*_WEIGHTS) if is_mixed else 1
    return _Mixup(first, second, frames, hop_length, weight)


def mix(clip: Clip, generator: Generator) -> dict[str, NDArray[Any]]:
    choice = _Mixup.of(clip)

    def mixed(name: str, per_frame: int) -> NDArray[Any]:
        def stretch(start: int) -> NDArray[Any]:
            return clip.part(name, start * per_frame, (start + choice.frames) * per_frame)

        values = stretch(choice.first)
        if choice.weight < 1:
            values = choice.weight * values + (1 - choice.weight) * stretch(choice.second)
        return values

    return {"wav": mixed("stored_wav", choice.hop_length), "pitch": mixed("stored_pitch", 1)}


def mel(clip: Clip, generator: Generator) -> NDArray[Any]:
    choice = _Mixup.of(clip)
    if choice.weight < 1:
        return clip["mixed_mel"]
    # Frames are centred, so there is one more than there are hops.
    return clip.part("stored_mel", choice.first, choice.first + choice.frames + 1)


def centre(batch: dict[str, Any], generator: Generator) -> None:
    """Move each row to the middle, and replace padding and context with its mirror image."""
    width = batch["pitch"].shape[-1]
    starts = (batch["pitch_lengths"] - width + 1) // 2
    for name, per_frame, context in (
        ("wav", batch["wav"].shape[-1] // width, 0),
        ("mel", 1, (batch["mel"].shape[-1] - width) // 2),
        ("pitch", 1, 0),
    ):
        for row, start, length in zip(batch[name], starts, batch[f"{name}_lengths"], strict=True):
            positions = np.arange(row.shape[-1]) + start * per_frame - context
            row[...] = row[..., context + reflect_positions(positions, length)]

"""The function of the recipes that fine-tune a vocoder."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feeder._core.errors import DataError, SettingsError
from feeder._features.clip import Clip

# An id may have no suffix and still hold a dot, so only these are removed.
_AUDIO_SUFFIX = re.compile(r"\.(wav|flac|mp3|ogg|opus|m4a|webm|aiff?|sph)$", re.IGNORECASE)


def mel_from_file(
    clip: Clip, generator: np.random.Generator, folder: str, n_mels: int
) -> NDArray[np.float32]:
    """Read the mel [n_mels, T] that has the name of the clip's recording."""
    name = _AUDIO_SUFFIX.sub("", re.split(r"[/\\]", clip.column("id"))[-1])
    path = Path(folder, f"{name}.npy").absolute()
    try:
        with path.open("rb") as file:
            mel = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        if not path.parent.is_dir():
            raise SettingsError(
                f"There is no folder {path.parent}. Set `fields.mel.arguments.folder` to the "
                "folder of the acoustic model's mels."
            ) from None
        raise DataError(f"Cannot read the mel {path}: {error}") from None
    if mel.dtype.kind != "f" or mel.shape[:-1] not in ((n_mels,), (1, n_mels)):
        raise DataError(
            f"{path} holds {mel.dtype} of shape {list(mel.shape)}. "
            f"Save floats of shape [{n_mels}, T] or [1, {n_mels}, T]."
        )
    return np.asarray(mel.reshape(n_mels, mel.shape[-1]), np.float32)

"""The text function and the batch function of the Matcha-TTS recipe."""

import re
from typing import Any

import numpy as np

from feeder._core.errors import DataError
from feeder._features.clip import Clip


def cleaned_text(clip: Clip, generator: np.random.Generator) -> str:
    return "".join(clip.symbols("phonemes"))


def number_speakers(batch: dict[str, Any], generator: np.random.Generator) -> None:
    """Turn `spks` into the list's own speaker numbers, or remove it for a single speaker."""
    names = batch.get("spks")
    if not isinstance(names, list):
        return  # the stream has made `spks` another kind of field
    others = [name for name in names if not re.fullmatch("[0-9]{1,18}", name)]
    if not others:
        batch["spks"] = np.array([int(name) for name in names], np.int64)
    elif len(others) == len(names) and len(set(names)) == 1:
        del batch["spks"]
    else:
        raise DataError(
            "Matcha's file lists give each speaker as a number, but this corpus has the speaker "
            f"{others[0]!r}. Use numbers for all speakers, take ids from the speaker table with "
            '`fields.spks = { kind = "speaker" }`, or set `fields.spks = false` for a model of '
            "one speaker."
        )

"""multi_speaker_tts's symbols, its text filter and its inference batch."""

import re
from string import ascii_uppercase
from typing import Any

import numpy as np

from feeder._core.errors import DataError

SYMBOLS = ("<S>", "<E>", *" !\"'(),-.:;?", *ascii_uppercase, "[", "]")

_REPLACEMENTS = (('"', ""), (")", ""), (" ?", "?"), ("  ", " "), (" ,", ","), (" !", "!"))


def filtered(text: str) -> str:
    """As the patterns' texts were, but foreign characters stay, so that they get reported."""
    text = re.sub(r"\s", " ", text).upper().strip()
    for old, new in _REPLACEMENTS:
        text = text.replace(old, new)
    text = text.strip()
    # The trainer takes a leading apostrophe for a quotation mark, and does without such clips.
    return "" if text.startswith("'") else text


def upper(text: str) -> str:
    """Not `str.upper` itself: streams that name one function share one table of symbols."""
    return text.upper()


def add_empty_mel(batch: dict[str, Any], generator: np.random.Generator) -> None:
    """The decoder's first input, which the model's graph wants to be fed."""
    if not {"tokens", "windows"} <= batch.keys():
        raise DataError("Give each item a `text` to say, and the `audio` of a voice to say it in.")
    rows, bins = len(batch["tokens"]), batch["windows"].shape[-1]
    batch["mel"] = np.zeros((rows, 1, bins), np.float32)
    batch["mel_lengths"] = np.zeros(rows, np.int32)

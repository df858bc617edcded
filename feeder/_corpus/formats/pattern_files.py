"""One pattern: a pickled dict of an utterance's arrays and labels."""

from typing import Any

import msgspec
import numpy as np

from feeder._corpus.audio import Unreadable
from feeder._corpus.formats.hangul import split_score
from feeder._corpus.stored.pickles import as_unreadable, load_pickle
from feeder._corpus.stored.refs import AUDIO, ArrayRef
from feeder._corpus.stored.views import peek

_MAX_SYMBOL_CHARACTERS = 16
# Our name, and the number of axes.
_ARRAYS = {
    "Audio": (AUDIO, 1),
    "Signal": (AUDIO, 1),
    "Token": ("tokens", 1),
    "Mel": ("mel", 2),
    "Spectrogram": ("spectrogram", 2),
    "Pitch": ("pitch", 1),
    "Silence": ("silence", 1),
}


class Pattern(msgspec.Struct, array_like=True):
    arrays: dict[str, ArrayRef]
    """With their axes as stored."""
    text: str
    speaker: str
    speaker_id: str
    dataset: str
    score_length: int
    """Notes and rests before any are split."""


def load_pattern(path: str) -> Pattern:
    """Raises `Unreadable`."""
    with as_unreadable():
        stored = load_pickle(path)
    if not isinstance(stored, dict) or not stored.keys() & _ARRAYS.keys():
        raise Unreadable("not a pattern: it holds no dict with a `Mel` or an `Audio`")
    arrays = {
        name: _array(key, stored[key], axes)
        for key, (name, axes) in _ARRAYS.items()
        if key in stored
    }
    if AUDIO in arrays and arrays[AUDIO].dtype[1] != "f":
        raise Unreadable("its audio is not of floats")
    if "tokens" in arrays:
        if arrays["tokens"].dtype[1] not in "iu":
            raise Unreadable("its tokens are not of integers")
        arrays["tokens"] = ArrayRef.inline(peek(arrays["tokens"]))
    text, score = _score(stored) if "Note" in stored else (_label(stored, "Text"), {})
    return Pattern(
        arrays=arrays | score,
        text=text,
        speaker=_label(stored, "Speaker") or _label(stored, "Singer"),
        speaker_id=_label(stored, "Speaker_ID") or _label(stored, "Singer_ID"),
        dataset=_label(stored, "Dataset"),
        score_length=len(stored["Note"]) if score else 0,
    )


def _array(key: str, value: Any, axes: int) -> ArrayRef:
    if not isinstance(value, ArrayRef):
        raise Unreadable(f"`{key}` is not an array")
    if len(value.shape) != axes or 0 in value.shape:
        raise Unreadable(f"`{key}` has the shape {list(value.shape)}")
    return value


def _label(stored: dict[Any, Any], key: str) -> str:
    value = stored.get(key)
    if not isinstance(value, str | int | None):
        raise Unreadable(f"`{key}` is neither text nor an integer")
    return "" if value is None else str(value)


def _score(stored: dict[Any, Any]) -> tuple[str, dict[str, ArrayRef]]:
    """The symbols joined by spaces, and a note and a duration for each."""
    try:
        symbols = msgspec.convert(stored.get("Text"), list[str])
        durations, notes = (msgspec.convert(stored.get(k), list[int]) for k in ("Duration", "Note"))
    except (msgspec.ValidationError, UnicodeError):
        raise Unreadable("`Text`, `Duration` and `Note` are not symbols and integers") from None
    if not 0 < len(symbols) == len(durations) == len(notes):
        raise Unreadable(f"{len(symbols)} symbols, {len(durations)} durations, {len(notes)} notes")
    if not all(0 <= each < 1 << 31 for each in durations + notes):
        raise Unreadable("a duration or a note is negative or huge")
    if not all(0 < len(each) <= _MAX_SYMBOL_CHARACTERS and " " not in each for each in symbols):
        raise Unreadable("a symbol of `Text` is empty, too long, or holds a space")
    if "Mel" not in stored:  # the variant with a mel has split its syllables already
        try:
            symbols, durations, notes = split_score(durations, symbols, notes)
        except ValueError as error:
            raise Unreadable(str(error)) from None
    values = {"durations": durations, "notes": notes}
    arrays = {name: ArrayRef.inline(np.array(each, np.int64)) for name, each in values.items()}
    return " ".join(symbols), arrays

"""Loads the files of a pattern folder: `METADATA.PICKLE`, and one "pattern" for each utterance.

A pattern is a pickled dict of arrays and labels. Several trainers write variants of these files. No
file names its variant, so that is inferred from the keys.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from feeder._codecs.array_refs import AUDIO, ArrayRef, read_values
from feeder._codecs.audio_info import MAX_SAMPLE_RATE
from feeder._codecs.pickles import as_bad_data, load_pickle
from feeder._core.errors import DataError
from feeder._corpus.formats.trainers.hangul import split_score
from feeder._io.source import BadDataError

_CONVERSION_HOP = 256
_MAX_SYMBOL_CHARACTERS = 16
# For each key of a pattern: the array's name in Feeder, and its number of axes.
_ARRAYS = {
    "Audio": (AUDIO, 1),
    "Signal": (AUDIO, 1),
    "Token": ("tokens", 1),
    "Mel": ("mel", 2),
    "Spectrogram": ("spectrogram", 2),
    "Pitch": ("pitch", 1),
    "Silence": ("silence", 1),
}

_Size = Annotated[int, Meta(gt=0, le=1 << 20)]
_Amount = Annotated[float, Meta(ge=0, le=1 << 20)]
_Lengths = dict[str, Annotated[int, Meta(ge=0)]]


def _stored_key(name: str) -> str:
    return name.title().replace("_Id_", "_ID_").replace("_By_", "_by_").replace("Fft", "FFT")


class PatternMetadata(msgspec.Struct, rename=_stored_key):
    """The contents of `METADATA.PICKLE`: a pattern folder's file list and feature settings."""

    sample_rate: Annotated[int, Meta(gt=0, le=MAX_SAMPLE_RATE)]
    spectrogram_dim: _Size | None = None
    n_fft: _Size | None = None
    mel_dim: _Size | None = None
    frame_shift: _Amount | None = None
    frame_length: _Amount | None = None
    mel_f_min: _Amount | None = None
    mel_f_max: _Amount | None = None
    max_abs_mel: _Amount | msgspec.UnsetType | None = msgspec.UNSET
    file_list: list[str] | None = None
    speaker_file_list_dict: dict[str, Any] = {}
    file_list_by_speaker_dict: dict[Any, Any] = {}
    dataset_dict: dict[str, str] = {}
    speaker_id_dict: dict[str, int] | None = None
    token_index_dict: dict[str, int] | None = None
    keyword_index_dict: dict[str, int] | None = None
    audio_length_dict: _Lengths = {}
    sig_length_dict: _Lengths = {}
    mel_length_dict: _Lengths = {}
    spectrogram_length_dict: _Lengths = {}
    pitch_length_dict: _Lengths = {}
    token_length_dict: _Lengths = {}
    text_length_dict: _Lengths = {}
    music_length_dict: _Lengths = {}

    @property
    def uses_milliseconds(self) -> bool:
        """Whether frame sizes are in milliseconds, as in the three Tacotron variants.

        All later variants count samples, under the same keys.
        """
        return self.spectrogram_dim is not None and self.max_abs_mel is msgspec.UNSET

    @property
    def has_time_last(self) -> bool:
        """Only the speaker encoder of 2024 stores its mels as [D, T]."""
        return bool(self.n_fft and self.mel_dim) and self.speaker_id_dict is None

    @property
    def lists_bare_names(self) -> bool:
        """The speaker encoder of June 2020 leaves out the dataset's folder."""
        return isinstance(next(iter(self.file_list_by_speaker_dict), None), tuple)

    @property
    def recipe(self) -> str | None:
        """The recipe for the trainer that writes this variant, if only one trainer does."""
        if self.token_index_dict:
            return "tacotron"
        if self.text_length_dict:
            return "glow-tts"
        if self.music_length_dict:
            return "singing" if self.spectrogram_length_dict else None
        has_speakers = self.speaker_file_list_dict or self.file_list_by_speaker_dict
        return "ge2e" if has_speakers and not self.audio_length_dict else None

    @property
    def hop_length(self) -> int:
        if self.frame_shift is not None:
            return self._samples(self.frame_shift)
        # Singing conversion states no hop, but T = 1 + N // hop bounds it.
        pairs = [
            (n, self.pitch_length_dict.get(name, 0)) for name, n in self.sig_length_dict.items()
        ]
        samples, frames = max(pairs, default=(0, 0))
        if frames < 2 or frames == 1 + samples // _CONVERSION_HOP:
            return _CONVERSION_HOP
        return samples // (frames - 1)

    def names(self) -> Iterator[Any]:
        """Yields the listed file names, which are not validated yet."""
        if self.file_list is not None:
            yield from self.file_list
        else:
            # A pickle can repeat a long list in two bytes, so each list is read only once.
            for group in {id(each): each for each in self.speaker_file_list_dict.values()}.values():
                yield from group if isinstance(group, list) else [group]

    def lengths(self) -> dict[str, dict[str, int]]:
        """Maps each kind of array or text to its stated length in each pattern."""
        return {
            "audio": self.audio_length_dict or self.sig_length_dict,
            "mel": self.mel_length_dict,
            "spectrogram": self.spectrogram_length_dict,
            "pitch": self.pitch_length_dict,
            "tokens": self.token_length_dict,
            "text": self.text_length_dict,
            "score": self.music_length_dict,
        }

    def spectrogram_settings(self) -> dict[str, float]:
        """Returns the settings that the file states, under Feeder's names."""
        settings = {
            "sample_rate": self.sample_rate,
            "n_fft": self.n_fft or (self.spectrogram_dim and 2 * (self.spectrogram_dim - 1)),
            "hop_length": self.frame_shift and self.hop_length,
            "win_length": self.frame_length and self._samples(self.frame_length),
        }
        return {name: value for name, value in settings.items() if value}

    def mel_settings(self) -> dict[str, float]:
        settings = {"n_mels": self.mel_dim, "fmin": self.mel_f_min, "fmax": self.mel_f_max}
        if isinstance(self.max_abs_mel, float):
            settings |= {"min_value": -self.max_abs_mel, "max_value": self.max_abs_mel}
        stated = {name: value for name, value in settings.items() if value is not None}
        return self.spectrogram_settings() | stated

    def _samples(self, amount: float) -> int:
        return int(amount / 1000 * self.sample_rate if self.uses_milliseconds else amount)


class Pattern(msgspec.Struct, array_like=True):
    """One utterance's arrays and labels, from the pickle file that trainers call a "pattern"."""

    arrays: dict[str, ArrayRef]
    """The arrays, with their axes in the stored order."""
    text: str
    speaker: str
    speaker_id: str
    dataset: str
    score_length: int
    """The number of notes and rests, before syllables are split."""


def load_metadata(file: Path) -> PatternMetadata:
    try:
        metadata = msgspec.convert(load_pickle(file), PatternMetadata)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _metadata_error(file, str(error)) from None
    if metadata.file_list is None and not metadata.speaker_file_list_dict:
        raise _metadata_error(file, "it has no `File_List`")
    if not 0 < metadata.hop_length <= 1 << 20:
        raise _metadata_error(file, f"its frames are {metadata.hop_length:,} samples apart")
    return metadata


def _metadata_error(file: Path, cause: str) -> DataError:
    return DataError(f"{file} is not the index of a pattern folder: {cause}. Generate it again.")


def load_pattern(path: str) -> Pattern:
    """Raises `BadDataError` if the file is not a valid pattern."""
    with as_bad_data():
        stored = load_pickle(path)
    if not isinstance(stored, dict) or not stored.keys() & _ARRAYS.keys():
        raise BadDataError("not a pattern: it holds no dict with a `Mel` or an `Audio`")
    arrays = {
        name: _array(key, stored[key], axes)
        for key, (name, axes) in _ARRAYS.items()
        if key in stored
    }
    if AUDIO in arrays and arrays[AUDIO].dtype[1] != "f":
        raise BadDataError("its audio is not an array of floats")
    if "tokens" in arrays:
        if arrays["tokens"].dtype[1] not in "iu":
            raise BadDataError("its tokens are not integers")
        arrays["tokens"] = ArrayRef.inline(read_values(arrays["tokens"]))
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
        raise BadDataError(f"`{key}` is not an array")
    if len(value.shape) != axes or 0 in value.shape:
        raise BadDataError(f"`{key}` has the shape {list(value.shape)}")
    return value


def _label(stored: dict[Any, Any], key: str) -> str:
    value = stored.get(key)
    if not isinstance(value, str | int | None):
        raise BadDataError(f"`{key}` is neither text nor an integer")
    return "" if value is None else str(value)


def _score(stored: dict[Any, Any]) -> tuple[str, dict[str, ArrayRef]]:
    """Returns a song's symbols joined by spaces, and arrays with their notes and durations."""
    try:
        symbols = msgspec.convert(stored.get("Text"), list[str])
        durations, notes = (msgspec.convert(stored.get(k), list[int]) for k in ("Duration", "Note"))
    except (msgspec.ValidationError, UnicodeError):
        raise BadDataError("`Text`, `Duration` and `Note` are not symbols and integers") from None
    if not 0 < len(symbols) == len(durations) == len(notes):
        raise BadDataError(
            f"{len(symbols)} symbols, {len(durations)} durations, {len(notes)} notes"
        )
    if not all(0 <= each < 1 << 31 for each in durations + notes):
        raise BadDataError("a duration or a note is negative or huge")
    if not all(0 < len(each) <= _MAX_SYMBOL_CHARACTERS and " " not in each for each in symbols):
        raise BadDataError("a symbol of `Text` is empty, too long, or holds a space")
    if "Mel" not in stored:  # the variant with a mel has split its syllables already
        try:
            symbols, durations, notes = split_score(durations, symbols, notes)
        except ValueError as error:
            raise BadDataError(str(error)) from None
    values = {"durations": durations, "notes": notes}
    arrays = {name: ArrayRef.inline(np.array(each, np.int64)) for name, each in values.items()}
    return " ".join(symbols), arrays

"""A pattern folder's `METADATA.PICKLE`. It names no variant, so its keys must tell."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from feeder._corpus.audio.layout import MAX_SAMPLE_RATE
from feeder._corpus.stored.pickles import load_pickle
from feeder._corpus.text import read_lines
from feeder._errors import DataError

_CONVERSION_HOP = 256
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_YAML_ENTRY = re.compile(
    r"""(?:'((?:[^']|'')*)'|("(?:[^"\\]|\\.)*")|([^'"].*?)) *: +(\d{1,9})(?: +#.*)?"""
)

_Size = Annotated[int, Meta(gt=0, le=1 << 20)]
_Amount = Annotated[float, Meta(ge=0, le=1 << 20)]
_Lengths = dict[str, Annotated[int, Meta(ge=0)]]


def _stored_key(name: str) -> str:
    return name.title().replace("_Id_", "_ID_").replace("_By_", "_by_").replace("Fft", "FFT")


class Metadata(msgspec.Struct, rename=_stored_key):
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
    def counts_milliseconds(self) -> bool:
        """The three Tacotron variants do. All later ones count samples, under the same keys."""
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
        """That of the trainer which writes this variant, where only one does."""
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
        # Singing conversion states none, but T = 1 + N // hop bounds it.
        pairs = [
            (n, self.pitch_length_dict.get(name, 0)) for name, n in self.sig_length_dict.items()
        ]
        samples, frames = max(pairs, default=(0, 0))
        if frames < 2 or frames == 1 + samples // _CONVERSION_HOP:
            return _CONVERSION_HOP
        return samples // (frames - 1)

    def names(self) -> Iterator[Any]:
        if self.file_list is not None:
            yield from self.file_list
        else:
            # A pickle can repeat a long list in two bytes.
            for group in {id(each): each for each in self.speaker_file_list_dict.values()}.values():
                yield from group if isinstance(group, list) else [group]

    def lengths(self) -> dict[str, dict[str, int]]:
        """For each thing that has a length, that length in each pattern."""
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
        """Those that are stated, under Feeder's names."""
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
        return int(amount / 1000 * self.sample_rate if self.counts_milliseconds else amount)


def load_metadata(file: Path) -> Metadata:
    try:
        metadata = msgspec.convert(load_pickle(file), Metadata)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _no_index(file, str(error)) from None
    if metadata.file_list is None and not metadata.speaker_file_list_dict:
        raise _no_index(file, "it has no `File_List`")
    if not 0 < metadata.hop_length <= 1 << 20:
        raise _no_index(file, f"its frames are {metadata.hop_length:,} samples apart")
    return metadata


def _no_index(file: Path, cause: str) -> DataError:
    return DataError(f"{file} is not the index of a pattern folder: {cause}. Generate it again.")


def in_id_order(table: dict[str, int], file: Path) -> list[str]:
    if sorted(table.values()) != list(range(len(table))):
        raise DataError(
            f"The token table in {file} must use each id from 0 to {len(table) - 1} once."
        )
    if broken := next(filter(_SURROGATE.search, table), None):
        raise DataError(
            f"The token table in {file} holds {broken!a}, which is no Unicode. Mend it."
        )
    return sorted(table, key=table.__getitem__)


def read_token_yaml(file: Path) -> list[str]:
    """The one flat map that the trainers write, which is not worth a YAML library."""
    table = {}
    for number, line in read_lines(file, None):
        if line.startswith(("#", "---", "...")):
            continue
        try:
            if not (match := _YAML_ENTRY.fullmatch(line.strip())):
                raise ValueError
            single, double, bare, position = match.groups()
            if double:
                bare = json.loads(re.sub(r"(?<!\\)\\x", r"\\u00", double))
        except ValueError:
            raise DataError(f"{file}, line {number} is not like `'A': 4`. Correct it.") from None
        table[bare if single is None else single.replace("''", "'")] = int(position)
    if not table:
        raise DataError(f"{file} holds no tokens. Copy it again.")
    return in_id_order(table, file)

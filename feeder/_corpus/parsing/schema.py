"""Maps the names of columns and JSON keys to their roles, such as audio, text or speaker."""

import math
import re
import unicodedata
from collections.abc import Container, Sequence
from copy import copy
from functools import lru_cache

from feeder._core.errors import SettingsError
from feeder._corpus.entry import ClipEntry, SkippedClip
from feeder._corpus.parsing.folders import one_line

IGNORED = "-"

# The names that columns of each role may have. If two columns have the same role, the name that
# comes first here wins, and the other column becomes an extra.
_NAMES_BY_ROLE = {
    "audio": "audio audio_filepath audio_file audio_path audio_filename wav_path wav_filename "
    "wav_file wav file_name filename file_path filepath path file audiofile audiopath clip",
    "id": "id utt_id utterance_id clip_id audio_id uid key",
    "text": "text transcript transcription sentence caption txt raw_text utterance",
    "normalized_text": "normalized_text normalised_text text_normalized normalized_transcription "
    "normalized normalised",
    "speaker": "speaker speaker_name speaker_id spk spk_id spkid client_id",
    "language": "language lang locale language_id lang_id",
    "start": "offset start start_time begin begin_time",
    "end": "end end_time stop",
    "duration": "duration",
}
_MEANINGS = {
    name.replace("_", ""): (role, rank)
    for role, names in _NAMES_BY_ROLE.items()
    for rank, name in enumerate(names.split())
}
_TIME_WITH_UNIT = re.compile(r"(.+?)(?:in)?(ms|milliseconds|s|secs?|seconds)")
_TIMES = ("start", "end", "duration")
_AUDIO_ROLES = ("audio", *_TIMES)
_LONGEST_TIME = 1e12  # keeps out infinity, and whatever would overflow as a sample number


class ColumnSchema:
    """Knows which column holds the audio, the text and so on, and converts rows to clip entries.

    A column in `flags` is an extra, whichever role its name suggests, unless it is renamed.
    """

    def __init__(
        self,
        names: Sequence[str],
        renames: dict[str, str] | None = None,
        flags: Container[str] = (),
    ) -> None:
        self.has_audio = True
        self._names = names
        self.roles: dict[str, int] = {}
        self.extras: dict[str, int] = {}
        self._units: dict[str, float] = {}
        candidates = []
        for position, own_name in enumerate(names):
            name = (renames or {}).get(own_name.lower(), own_name)
            role, rank, unit = _meaning(name) or ("", 0, 1.0)
            if name in flags and own_name.lower() not in (renames or {}):
                role = ""
            if name and name != IGNORED:
                candidates.append((name == own_name, rank, position, name, role, unit))
        for *_, position, name, role, unit in sorted(candidates):
            if role and role not in self.roles:
                self.roles[role] = position
                self._units[role] = unit
            else:
                self.extras.setdefault(name, position)

    def without_audio(self) -> "ColumnSchema":
        """Returns a schema for rows that have no audio. Paths and times are then extra columns."""
        schema = copy(self)
        schema.has_audio = False
        schema.roles = {role: at for role, at in self.roles.items() if role not in _AUDIO_ROLES}
        moved = (at for role, at in self.roles.items() if role in _AUDIO_ROLES)
        schema.extras = {self._names[at]: at for at in moved} | self.extras
        return schema

    def entry(self, cells: Sequence[str], file: str, line: int) -> ClipEntry | SkippedClip:
        values = {role: cells[position].strip() for role, position in self.roles.items()}
        get = values.get
        audio = get("audio", get("id", "")) if self.has_audio else ""
        if self.has_audio and not audio:
            cause = "no audio path" if values else "no audio path, text or list of numbers"
            return SkippedClip(file, line, cause)
        entry = ClipEntry(
            file=file,
            line=line,
            audio=audio,
            id=get("id", ""),
            text=one_line(get("normalized_text") or get("text", "")),
            speaker=get("speaker", ""),
            language=get("language", ""),
            extras={name: cells[position].strip() for name, position in self.extras.items()},
        )
        times = {role: parse_time(values[role]) * self._units[role] for role in _TIMES if get(role)}
        entry.duration = times.get("duration")
        if get("start") or get("end"):
            for role, seconds in times.items():
                if math.isnan(seconds):
                    return SkippedClip(file, line, f'the {role} "{values[role]}" is not a time')
            entry.start = times.get("start", 0.0)
            if "end" in times:
                entry.duration = times["end"] - entry.start
        return entry


def role_of(name: str) -> str | None:
    meaning = _meaning(name)
    return meaning[0] if meaning else None


@lru_cache(maxsize=1024)
def _meaning(name: str) -> tuple[str, int, float] | None:
    """Returns a name's role, rank and seconds per unit, ignoring case, spaces and punctuation."""
    plain = re.sub(r"[\W_]", "", name.lower())
    if plain in _MEANINGS:
        return (*_MEANINGS[plain], 1.0)
    match = _TIME_WITH_UNIT.fullmatch(plain)
    if match and match[1] in _MEANINGS and _MEANINGS[match[1]][0] in _TIMES:
        return (*_MEANINGS[match[1]], 0.001 if match[2].startswith("m") else 1.0)
    return None


def parse_columns_setting(columns: Sequence[str] | None) -> tuple[list[str], dict[str, str]]:
    """Splits the `columns` setting into names by position, and a map from old to new names."""
    pairs = [column.partition("=") for column in columns or ()]
    renames = {old.strip().lower(): new.strip() for new, equals, old in pairs if equals}
    names = [name.strip() for name, equals, _ in pairs if not equals]
    if names and renames:
        raise SettingsError(
            '`columns` takes a name for every column, or pairs such as "text=caption"; not both.'
        )
    if names and not {"audio", "id"} & set(map(role_of, names)):
        raise SettingsError(f'`columns` must name an "audio" column, but is {names}.')
    return names, renames


def parse_time(text: str) -> float:
    """Parses seconds such as "1.5", "1,5", "1,234.5" or "01:02.5". Returns NaN for other text."""
    text = unicodedata.normalize("NFKC", text)
    if "," in text:
        decimal_comma = text.rfind(",") > text.rfind(".")
        text = text.replace(".", "").replace(",", ".") if decimal_comma else text.replace(",", "")
    try:
        seconds = 0.0
        for part in text.split(":"):
            seconds = 60 * seconds + float(part)
    except ValueError:
        return math.nan
    return seconds if abs(seconds) < _LONGEST_TIME else math.nan

"""What the columns of a table, or the keys of a record, mean."""

import math
import re
import unicodedata
from collections.abc import Container, Sequence
from functools import lru_cache

from feeder._core.errors import SettingsError
from feeder._corpus.entry import ClipEntry, SkippedClip
from feeder._corpus.parsing.folders import one_line

IGNORED = "-"

# Where two columns could play one role, the earlier name here does; the other is an extra.
_NAMES = {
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
    for role, names in _NAMES.items()
    for rank, name in enumerate(names.split())
}
_TIME_WITH_UNIT = re.compile(r"(.+?)(?:in)?(ms|milliseconds|s|secs?|seconds)")
_TIMES = ("start", "end", "duration")
_LONGEST_TIME = 1e12  # keeps out infinity, and whatever would overflow as a sample number


def role_of(name: str) -> str | None:
    meaning = _meaning(name)
    return meaning[0] if meaning else None


@lru_cache(maxsize=1024)
def _meaning(name: str) -> tuple[str, int, float] | None:
    """Role, rank and seconds per unit. Letter case, spaces and punctuation do not count."""
    plain = re.sub(r"[\W_]", "", name.lower())
    if plain in _MEANINGS:
        return (*_MEANINGS[plain], 1.0)
    match = _TIME_WITH_UNIT.fullmatch(plain)
    if match and match[1] in _MEANINGS and _MEANINGS[match[1]][0] in _TIMES:
        return (*_MEANINGS[match[1]], 0.001 if match[2].startswith("m") else 1.0)
    return None


def split_setting(columns: Sequence[str] | None) -> tuple[list[str], dict[str, str]]:
    """The `columns` setting: names by position, and new names by a column's own name."""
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


class Schema:
    """Makes entries of rows whose cells have the given `names`.

    A column in `flags` is an extra, whichever role its name suggests, unless it is renamed.
    """

    def __init__(
        self,
        names: Sequence[str],
        renames: dict[str, str] | None = None,
        flags: Container[str] = (),
    ) -> None:
        self.roles: dict[str, int] = {}
        self.extras: dict[str, int] = {}
        self._units: dict[str, float] = {}
        claims = []
        for place, own_name in enumerate(names):
            name = (renames or {}).get(own_name.lower(), own_name)
            role, rank, unit = _meaning(name) or ("", 0, 1.0)
            if name in flags and own_name.lower() not in (renames or {}):
                role = ""
            if name and name != IGNORED:
                claims.append((name == own_name, rank, place, name, role, unit))
        for *_, place, name, role, unit in sorted(claims):
            if role and role not in self.roles:
                self.roles[role] = place
                self._units[role] = unit
            else:
                self.extras.setdefault(name, place)

    def entry(self, cells: Sequence[str], file: str, line: int) -> ClipEntry | SkippedClip:
        values = {role: cells[place].strip() for role, place in self.roles.items()}
        get = values.get
        audio = get("audio", get("id"))
        if not audio:
            return SkippedClip(file, line, "no audio path")
        entry = ClipEntry(
            file=file,
            line=line,
            audio=audio,
            id=get("id", ""),
            text=one_line(get("normalized_text") or get("text", "")),
            speaker=get("speaker", ""),
            language=get("language", ""),
            extras={name: cells[place].strip() for name, place in self.extras.items()},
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


def parse_time(text: str) -> float:
    """Such as "1.5", "1,5", "1,234.5" or "01:02.5"; NaN for anything else."""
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

"""Maps the names of columns and JSON keys to their roles, such as audio, text or speaker."""

import json
import math
import re
import unicodedata
from collections.abc import Container, Mapping, Sequence
from copy import copy
from functools import lru_cache

from feeder._core.errors import SettingsError
from feeder._corpus.entry import ClipEntry, ColumnUse, RowEntry, SkippedClip
from feeder._corpus.numbers import parse_time
from feeder._corpus.parsing.folders import one_line
from feeder._corpus.parsing.infer_roles import (
    CHANNEL_LETTERS,
    EMPTY_CELLS,
    FROM_1,
    MILLISECONDS,
    SAMPLES,
    SECONDS,
    Column,
    holds_text_files,
    infer_roles,
    plain_name,
)

IGNORED = "-"
TIMES = ("start", "end", "duration")
TEXT_ROLES = frozenset({"text", "normalized_text", "text_file"})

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
_THOUSANDS = re.compile(r"[,\s](?=\d{3}\b)")
_AUDIO_ROLES = ("audio", "channel", *TIMES)
_MAX_EXAMPLE_CHARACTERS = 60


class ColumnSchema:
    """Knows which column holds the audio, the text and so on, and converts rows to clip entries.

    A column in `flags` is an extra, whichever role its name suggests, unless it is renamed.
    With a `sample` of each column's cells, less usual names get roles too.
    """

    def __init__(
        self,
        names: Sequence[str],
        renames: dict[str, str] | None = None,
        flags: Container[str] = (),
        sample: Sequence[Column] | None = None,
    ) -> None:
        self.has_audio = True
        self._names = names
        self._sample = sample or [()] * len(names)
        self.roles: dict[str, int] = {}
        self.extras: dict[str, int] = {}
        self.inferred: set[str] = set()
        """The roles that come from names which could also mean something else."""
        self._units: dict[str, str] = {}
        candidates = []
        for position, own_name in enumerate(names):
            name = (renames or {}).get(own_name.lower(), own_name)
            role, rank, unit = _meaning(name) or ("", 0, "")
            if name in flags and own_name.lower() not in (renames or {}):
                role = ""
            if name and name != IGNORED:
                candidates.append((name == own_name, rank, position, name, role, unit))
        new_names = {}
        for *_, position, name, role, unit in sorted(candidates):
            new_names[position] = name
            if role and role not in self.roles:
                self.roles[role] = position
                self._units[role] = unit
            else:
                self.extras.setdefault(name, position)
        if sample is not None:
            renamed = {at for at, name in enumerate(names) if name.lower() in (renames or {})}
            # Renaming a column to its own name says that it is to be read as it stands.
            kept = {at for at in renamed if new_names.get(at, "").lower() == names[at].lower()}
            free = {at: x for at, x in new_names.items() if at not in kept and x not in flags}
            self._infer(free, renamed)

    def _infer(self, names: dict[int, str], renamed: set[int]) -> None:
        def move(old: str, new: str) -> None:
            self.roles[new], self._units[new] = self.roles.pop(old), self._units[old]

        others = {at: (names[at], self._sample[at]) for at in self.extras.values() if at in names}
        start = plain_name(names.get(self.roles.get("start", -1), ""))
        if start.startswith("offset") and "end" not in self.roles:
            onsets = {at: each for at, each in others.items() if "onset" in each[0].lower()}
            if infer_roles({"end"}, onsets):  # an offset ends whatever has an onset
                move("start", "end")
        if self.roles.get("text") in names and holds_text_files(self._sample[self.roles["text"]]):
            move("text", "text_file")
        for role, (position, unit) in infer_roles(self.roles.keys(), others).items():
            if role not in self.roles:
                self.roles[role], self._units[role] = position, unit
                if position not in renamed:
                    self.inferred.add(role)

    def uses(self, labels: Sequence[str] = ()) -> dict[str, ColumnUse]:
        """Says how each column is read. `labels` name the columns of a file without a header."""
        roles = dict.fromkeys(self.extras.values(), "extra")
        roles |= {position: role for role, position in self.roles.items()}
        if self.has_audio and "audio" not in self.roles and "id" in self.roles:
            roles[self.roles["id"]] = "audio"
        uses = {}
        for position, name in enumerate(labels or self._names):
            role = roles.get(position, "ignored")
            example = next(filter(None, self._sample[position]), "")[:_MAX_EXAMPLE_CHARACTERS]
            if name.isprintable() and (name.strip(IGNORED) or example):
                unit, is_inferred = self._units.get(role, ""), role in self.inferred
                uses[name or f"column {position + 1}"] = ColumnUse(role, unit, is_inferred, example)
        return uses

    def without_audio(self) -> "ColumnSchema":
        """Returns a schema for rows that have no audio. Paths and times are then extra columns."""
        schema = copy(self)
        schema.has_audio = False
        schema.roles = {role: at for role, at in self.roles.items() if role not in _AUDIO_ROLES}
        roles = (role for role in self.roles if role in _AUDIO_ROLES)
        moved = {self.roles[role] for role in roles} - set(self.extras.values())
        schema.extras = {self._names[at]: at for at in sorted(moved)} | self.extras
        return schema

    def entry(self, cells: Sequence[str], file: str, line: int) -> ClipEntry | SkippedClip:
        values = {role: cells[position].strip() for role, position in self.roles.items()}
        get = values.get
        audio = get("audio", get("id", "")) if self.has_audio else ""
        if self.has_audio and not audio:
            missing = "audio path" if values else "audio path, text or list of numbers"
            return SkippedClip(file, line, f"no {missing}")
        entry = RowEntry(
            file=file,
            line=line,
            audio=audio,
            id=get("id", ""),
            text=one_line(get("normalized_text") or get("text", "")),
            speaker=get("speaker", ""),
            language=get("language", ""),
            extras={name: cells[position].strip() for name, position in self.extras.items()},
        )
        if not entry.text and get("text_file"):
            entry.text, entry.text_is_path = values["text_file"], True
        if cause := self._set_span(entry, values) or self._set_channel(entry, get("channel", "")):
            return SkippedClip(file, line, cause)
        return entry

    def _set_span(self, entry: RowEntry, cells: dict[str, str]) -> str | None:
        """Returns the cause if a cell is unusable."""
        seconds, samples = {}, dict.fromkeys(TIMES, 0.0)
        for role in TIMES:
            if (cell := cells.get(role)) and not (role == "start" and cell.lower() in EMPTY_CELLS):
                unit = self._units[role]
                time = parse_time(_THOUSANDS.sub("", cell) if unit == SAMPLES else cell)
                if unit == SAMPLES and not math.isnan(time):
                    time, samples[role] = 0.0, time
                seconds[role] = time * 0.001 if unit == MILLISECONDS else time
        entry.duration = seconds.get("duration")
        if "start" in seconds or "end" in seconds:
            for role, time in seconds.items():
                if math.isnan(time):
                    return f'the {role} "{cells[role]}" is not a time'
            entry.start = seconds.get("start", 0.0)
            if "end" in seconds:
                entry.duration = seconds["end"] - entry.start
                samples["duration"] = samples["end"] - samples["start"]
        entry.span_samples = samples["start"], samples["duration"]
        return None

    def _set_channel(self, entry: ClipEntry, cell: str) -> str | None:
        """Returns the cause if the cell is unusable."""
        if not cell or (name := unicodedata.normalize("NFKC", cell).lower().strip("[]")) in (
            *EMPTY_CELLS,
            "average",
        ):
            return None
        first = int(self._units["channel"] == FROM_1)
        if name in CHANNEL_LETTERS:
            entry.channel = CHANNEL_LETTERS[name]
        elif (number := re.fullmatch(r"(\d{1,3})(\.0)?", name)) and int(number[1]) >= first:
            entry.channel = int(number[1]) - first
        elif name != "-1":
            return f'the channel "{cell}" is not the number of one channel'
        return None


def role_of(name: str) -> str | None:
    meaning = _meaning(name)
    return meaning[0] if meaning else None


@lru_cache(maxsize=1024)
def _meaning(name: str) -> tuple[str, int, str] | None:
    """Returns a name's role, rank and unit, ignoring case, spaces and punctuation."""
    plain = plain_name(name)
    if plain in _MEANINGS:
        return (*_MEANINGS[plain], "")
    match = _TIME_WITH_UNIT.fullmatch(plain)
    if match and match[1] in _MEANINGS and _MEANINGS[match[1]][0] in TIMES:
        return (*_MEANINGS[match[1]], MILLISECONDS if match[2].startswith("m") else SECONDS)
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


def columns_setting(columns: Sequence[str] | None, new_names: Mapping[str, str]) -> str:
    """Writes the `columns` setting that a user can paste: their own, with some columns renamed."""
    names, renames = parse_columns_setting(columns)
    if names:
        cells = [new_names.get(name, name) for name in names]
    else:
        replaced = {old.lower() for old in new_names}
        kept = {old: new for old, new in renames.items() if old not in replaced}
        cells = [f"{new}={old}" for old, new in (kept | dict(new_names)).items()]
    return f"columns = {json.dumps(cells, ensure_ascii=False)}"

"""Reads manifests with a JSON object for each clip: NeMo's, SpeechBrain's and Hugging Face's.

Lists of numbers become arrays. With those, or with a text, a clip needs no audio.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from feeder._core.errors import DataError, SettingsError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.parsing import guess_columns
from feeder._corpus.parsing.clip_arrays import with_arrays
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.json_lists import JsonLists
from feeder._corpus.parsing.json_records import (
    JsonObject,
    Records,
    entry_from_json,
    json_to_sample,
    looks_like_json,
    parse_renames,
    read_records,
)
from feeder._corpus.parsing.listed_audio import names_audio, row_id
from feeder._corpus.parsing.schema import TEXT_ROLES, TIMES, ColumnSchema, columns_setting, role_of

_SAMPLE_RECORDS, _SAMPLE_KEYS = 200, 100

_Record = tuple[int, JsonObject] | SkippedClip


def recognises(corpus: CorpusFiles) -> bool:
    return looks_like_json(corpus.opening)


def read(corpus: CorpusFiles) -> Entries:
    manifest = corpus.require_manifest()
    return convert_records(corpus, manifest, read_records(corpus, manifest), reads_lists=True)


def convert_records(
    corpus: CorpusFiles, manifest: Path | str, records: Records, reads_lists: bool = False
) -> Entries:
    """Gives one entry for each of `records`, by the names of its keys.

    Without `reads_lists`, every clip needs audio and has no arrays.
    """
    renames = parse_renames(corpus, manifest)
    unused = set(renames)
    records = map(_with_flat_audio, records)
    sample = list(islice(records, _SAMPLE_RECORDS))
    objects = [each[1] for each in sample if not isinstance(each, SkippedClip)]
    columns = _columns(objects)
    flags = guess_columns.find_flag_columns(columns)
    renames = _name_audio_key(corpus, manifest, columns, renames) | renames

    def new_schema(keys: Iterable[str]) -> ColumnSchema:
        names = [key.strip() for key in keys]
        return ColumnSchema(names, renames, flags, [columns.get(name, ()) for name in names])

    @lru_cache(maxsize=256)
    def schema_for(keys: tuple[str, ...], has_audio: bool) -> ColumnSchema:
        unused.difference_update(key.strip().lower() for key in keys)
        schema = new_schema(keys) if has_audio else new_schema(keys).without_audio()
        corpus.metadata.columns |= schema.uses()
        return schema

    lists = JsonLists(_extras(new_schema(x), list(x.values())) for x in objects)
    usual = new_schema(columns)
    has_audio = not reads_lists or _has_audio(corpus, manifest, usual, columns, bool(lists.keys))
    if not corpus.settings.columns and (has_audio or not lists.keys):
        guess_columns.check_text_is_named(columns, manifest)
    if has_audio:
        guess_columns.check_roles(usual, columns, corpus.settings.columns, manifest)
    # Unusual names mean times only in pairs, so a record that lacks one of them gets it as null.
    times = [list(columns)[at] for role, at in usual.roles.items() if role in TIMES]
    no_times = dict.fromkeys(times if usual.inferred.intersection(TIMES) else ())

    for row, record in enumerate(chain(sample, records)):
        if isinstance(record, SkippedClip):
            yield record
            continue
        line, values = record
        values = no_times | values if no_times else values
        schema, cells = schema_for(tuple(values), has_audio), list(values.values())
        position = schema.roles.get("audio")
        if position is not None and isinstance(audio := cells[position], dict):  # it is renamed
            cells[position] = audio.get("path")
        arrays = lists.arrays(_extras(schema, cells)) if reads_lists else {}
        if arrays and not has_audio:
            # Beside audio a list stays a column of text too, because saved runs have it as one.
            cells = [
                None if at in map(schema.extras.get, arrays) else x for at, x in enumerate(cells)
            ]
        entry = entry_from_json(schema, cells, str(manifest), line)
        if isinstance(entry, ClipEntry) and (arrays or not has_audio):
            if not has_audio:
                entry.id = entry.id or row_id(manifest, row)
            entry = with_arrays(entry, arrays)
        yield entry
    if unused:
        raise SettingsError(
            f'`columns` refers to "{min(unused)}", which is not a key in {manifest}.'
        )


def _with_flat_audio(record: _Record) -> _Record:
    """Takes the path out of an object, as Hugging Face and SpeechBrain write the audio."""
    if isinstance(record, SkippedClip) or dict not in map(type, record[1].values()):
        return record
    line, values = record
    for key, audio in values.items():
        if isinstance(audio, dict) and role_of(key) == "audio":
            # Beside `file`, SpeechBrain's times count samples.
            unit = "" if "path" in audio else "_samples"
            parts = {name: audio[name] for name in audio if "channel" in name}
            parts |= {
                name + unit: audio[name] for name in audio if role_of(name) in ("start", "end")
            }
            path = audio.get("path") or audio.get("file") or audio.get("files")
            return line, parts | values | {key: path}
    return record


def _name_audio_key(
    corpus: CorpusFiles,
    manifest: Path | str,
    columns: dict[str, list[str]],
    renames: dict[str, str],
) -> dict[str, str]:
    """Returns the rename that makes a key such as `noisy_wav` the audio, if no other key is."""
    roles = ColumnSchema(list(columns), renames).roles
    keys = [
        key
        for key, cells in columns.items()
        if key.lower() not in renames and guess_columns.find_audio_column([cells]) is not None
    ]
    has_lists = any("[]" in cells for cells in columns.values())
    if "audio" in roles or not keys or has_lists or corpus.settings.columns:
        return {}
    if "id" in roles and names_audio(corpus, manifest, list(columns.values())[roles["id"]]):
        return {}
    if len(keys) > 1:
        raise DataError(
            f"{manifest} has several keys with audio files: {', '.join(keys)}. Choose the one that "
            f"is the clip's audio, for example {columns_setting(None, {keys[0]: 'audio'})}."
        )
    return {keys[0].lower(): "audio"}


def _extras(schema: ColumnSchema, cells: Sequence[object]) -> JsonObject:
    return {name: cells[position] for name, position in schema.extras.items()}


def _has_audio(
    corpus: CorpusFiles,
    manifest: Path | str,
    schema: ColumnSchema,
    columns: dict[str, list[str]],
    has_lists: bool,
) -> bool:
    """In doubt a manifest has audio, so that files that are missing are reported."""
    keys, cells, roles = list(columns), list(columns.values()), schema.roles
    if not (has_lists or roles.keys() & TEXT_ROLES):
        return True
    if "audio" in roles:
        # A list of tokens often keeps the names of the recordings, which need not be there.
        key = keys[roles["audio"]].lower()
        is_required = key.startswith("audio") or key in parse_renames(corpus, manifest)
        return is_required or not has_lists or names_audio(corpus, manifest, cells[roles["audio"]])
    if (
        not (has_lists or corpus.settings.columns)
        and guess_columns.find_audio_column(cells) is not None
    ):
        return True
    return "id" in roles and names_audio(corpus, manifest, cells[roles["id"]])


def _columns(records: Sequence[JsonObject]) -> dict[str, list[str]]:
    """Arranges the records as the columns of a table, leaving out nested values."""
    columns = defaultdict[str, list[str]](lambda: [""] * len(records))
    for row, record in enumerate(records):
        for key, value in islice(record.items(), _SAMPLE_KEYS):
            columns[key.strip()][row] = json_to_sample(value)
    return columns


FORMAT = CorpusFormat("nemo", recognises, read, ("columns", "audio_root"), has_manifest=True)

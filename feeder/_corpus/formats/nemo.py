"""Reads manifests with a JSON object for each clip: NeMo's, SpeechBrain's and Hugging Face's.

Lists of numbers become arrays. With those, or with a text, a clip needs no audio.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path

from feeder._core.errors import DataError, SettingsError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.parsing import ambiguous_columns, guess_columns
from feeder._corpus.parsing.clip_arrays import with_arrays
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.infer_roles import is_channel_name, is_time_name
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
_MAX_SCHEMAS = 4096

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
    records = map(partial(_with_flat_audio, renames), records)
    sample = list(islice(records, _SAMPLE_RECORDS))
    objects = [each[1] for each in sample if not isinstance(each, SkippedClip)]
    columns = _columns(objects)
    flags = guess_columns.find_flag_columns(columns)
    renames = _name_audio_key(corpus, manifest, columns, renames) | renames

    @lru_cache(maxsize=_MAX_SCHEMAS)
    def schema_of(keys: tuple[str, ...]) -> ColumnSchema:
        names = [key.strip() for key in keys]
        return ColumnSchema(names, renames, flags, [columns.get(name, ()) for name in names])

    @lru_cache(maxsize=_MAX_SCHEMAS)
    def use_schema(keys: tuple[str, ...], has_audio: bool) -> ColumnSchema:
        unused.difference_update(key.strip().lower() for key in keys)
        schema = schema_of(keys) if has_audio else schema_of(keys).without_audio()
        corpus.metadata.columns |= schema.uses()
        return schema

    lists = JsonLists(_extras(schema_of(tuple(x)), list(x.values())) for x in objects)
    usual = schema_of(tuple(columns))
    has_audio = not reads_lists or _has_audio(corpus, manifest, usual, columns, bool(lists.keys))
    if not corpus.settings.columns and (has_audio or not lists.keys):
        ambiguous_columns.check_text_is_named(columns, manifest)
    if has_audio:
        ambiguous_columns.check_roles(usual, columns, corpus.settings.columns, manifest)
    # Unusual names mean times only in pairs, so a record that lacks one of them gets it as null.
    times = [list(columns)[at] for role, at in usual.roles.items() if role in TIMES]
    no_times = dict.fromkeys(times if usual.inferred.intersection(TIMES) else ())

    for row, record in enumerate(chain(sample, records)):
        if isinstance(record, SkippedClip):
            yield record
            continue
        line, values = record
        if no_times and all(key in no_times for key in values if is_time_name(key)):
            values = no_times | values
        schema, cells = use_schema(tuple(values), has_audio), list(values.values())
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


def _with_flat_audio(renames: dict[str, str], record: _Record) -> _Record:
    """Takes the path, span and channel out of an object, as some toolkits write the audio."""
    if isinstance(record, SkippedClip) or dict not in map(type, record[1].values()):
        return record
    line, values = record
    for key, audio in values.items():
        if isinstance(audio, dict) and role_of(renames.get(key.lower(), key)) == "audio":
            times = {name: audio[name] for name in audio if is_time_name(name)}
            if "path" not in audio and times.keys() <= {"start", "stop"}:  # SpeechBrain's samples
                times = {x + "_samples" * isinstance(times[x], int): times[x] for x in times}
            is_span = any(re.search("start|stop|end|begin|set", name) for name in times)
            channels = {name: audio[name] for name in audio if is_channel_name(name)}
            path = audio.get("path") or audio.get("file") or audio.get("files")
            values = values | channels | (times if is_span else {}) | {key: path}
    return line, values


def _name_audio_key(
    corpus: CorpusFiles,
    manifest: Path | str,
    columns: dict[str, list[str]],
    renames: dict[str, str],
) -> dict[str, str]:
    """Returns the rename that makes a key such as `noisy_wav` the audio, if no other key is."""
    roles = ColumnSchema(list(columns), renames).roles
    if "audio" in roles or corpus.settings.columns:
        return {}
    keys = [
        key
        for key, cells in columns.items()
        if key.lower() not in renames and guess_columns.find_audio_column([cells]) is not None
    ]
    has_lists = any(cell.startswith("[") for cells in columns.values() for cell in cells)
    if not keys or has_lists:
        return {}
    ids = list(columns.values())[roles["id"]] if "id" in roles else []
    # Files of the same name in a folder for each key would fit the ids too.
    is_clear = (
        corpus.settings.audio_root or not ids or sum(ids[0] in columns[x][0] for x in keys) < 2
    )
    if ids and is_clear and names_audio(corpus, manifest, ids):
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

"""Reads manifests with a JSON object for each clip: NeMo's, and Hugging Face's JSON Lines.

Lists of numbers become arrays. With those, or with a text, a clip needs no audio.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from feeder._core.errors import SettingsError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.parsing import guess_columns
from feeder._corpus.parsing.clip_arrays import with_arrays
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.json_lists import JsonLists
from feeder._corpus.parsing.json_records import (
    JsonObject,
    Records,
    entry_from_json,
    json_to_text,
    looks_like_json,
    parse_renames,
    read_records,
)
from feeder._corpus.parsing.listed_audio import names_audio, row_id
from feeder._corpus.parsing.schema import ColumnSchema

_SAMPLE_RECORDS, _SAMPLE_KEYS = 200, 100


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
    sample = list(islice(records, _SAMPLE_RECORDS))
    objects = [each[1] for each in sample if not isinstance(each, SkippedClip)]
    columns = _columns(objects)
    flags = guess_columns.find_flag_columns(columns)

    @lru_cache(maxsize=256)
    def schema_for(keys: tuple[str, ...], has_audio: bool) -> ColumnSchema:
        unused.difference_update(key.strip().lower() for key in keys)
        schema = ColumnSchema([key.strip() for key in keys], renames, flags)
        return schema if has_audio else schema.without_audio()

    lists = JsonLists(_extras(schema_for(tuple(x), True), list(x.values())) for x in objects)
    usual = ColumnSchema(list(columns), renames, flags)
    has_audio = not reads_lists or _has_audio(corpus, manifest, usual, columns, bool(lists.keys))
    if not renames and (has_audio or not lists.keys):
        guess_columns.check_text_is_named(columns, manifest)

    for row, record in enumerate(chain(sample, records)):
        if isinstance(record, SkippedClip):
            yield record
            continue
        line, values = record
        schema, cells = schema_for(tuple(values), has_audio), list(values.values())
        position = schema.roles.get("audio")
        if position is not None and isinstance(cells[position], dict):  # as Hugging Face exports it
            cells[position] = cells[position].get("path")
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
        raise SettingsError(f'`columns` refers to "{min(unused)}", which is no key in {manifest}.')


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
    if not (has_lists or roles.keys() & {"text", "normalized_text"}):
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
            columns[key.strip()][row] = (
                "" if isinstance(value, list | dict) else json_to_text(value)
            )
    return columns


FORMAT = CorpusFormat("nemo", recognises, read, ("columns", "audio_root"), has_manifest=True)

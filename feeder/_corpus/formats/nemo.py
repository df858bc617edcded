"""A JSON object for each clip, as in NeMo's manifests and Hugging Face's `metadata.jsonl`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, islice

from feeder._core.errors import SettingsError
from feeder._corpus.entry import Entries, SkippedClip
from feeder._corpus.parsing import guess_columns
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.json_records import (
    Record,
    as_text,
    entry_of,
    looks_like_json,
    read_records,
)
from feeder._corpus.parsing.schema import Schema, split_setting

_SAMPLE_RECORDS, _SAMPLE_KEYS = 200, 100


def recognises(source: CorpusFiles) -> bool:
    return looks_like_json(source.opening)


def read(source: CorpusFiles) -> Entries:
    manifest = source.require_manifest()
    names, renames = split_setting(source.settings.columns)
    if names:
        raise SettingsError(
            f'The keys in {manifest} have no order, so `columns` takes pairs: ["text=caption"].'
        )
    unused = set(renames)
    records = read_records(source, manifest)
    sample = list(islice(records, _SAMPLE_RECORDS))
    columns = _columns([each[1] for each in sample if not isinstance(each, SkippedClip)])
    flags = guess_columns.find_flags(columns)
    if not renames:
        guess_columns.refuse_unnamed_text(columns, manifest)

    @lru_cache(maxsize=256)
    def schema_for(keys: tuple[str, ...]) -> Schema:
        unused.difference_update(key.strip().lower() for key in keys)
        return Schema([key.strip() for key in keys], renames, flags)

    for record in chain(sample, records):
        if isinstance(record, SkippedClip):
            yield record
            continue
        line, values = record
        schema, cells = schema_for(tuple(values)), list(values.values())
        place = schema.roles.get("audio")
        if place is not None and isinstance(cells[place], dict):  # as Hugging Face exports it
            cells[place] = cells[place].get("path")
        yield entry_of(schema, cells, str(manifest), line)
    if unused:
        raise SettingsError(f'`columns` refers to "{min(unused)}", which is no key in {manifest}.')


def _columns(records: Sequence[Record]) -> dict[str, list[str]]:
    """The records as a table, without nested values."""
    columns = defaultdict[str, list[str]](lambda: [""] * len(records))
    for row, record in enumerate(records):
        for key, value in islice(record.items(), _SAMPLE_KEYS):
            columns[key.strip()][row] = "" if isinstance(value, list | dict) else as_text(value)
    return columns


FORMAT = CorpusFormat("nemo", recognises, read, ("columns", "audio_root"), has_manifest=True)

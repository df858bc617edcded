"""Reads manifests with a JSON object for each clip: NeMo's, and Hugging Face's JSON Lines."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from feeder._core.errors import SettingsError
from feeder._corpus.entry import Entries, SkippedClip
from feeder._corpus.parsing import guess_columns
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.json_records import (
    JsonObject,
    Records,
    entry_from_json,
    json_to_text,
    looks_like_json,
    parse_renames,
    read_records,
)
from feeder._corpus.parsing.schema import ColumnSchema

_SAMPLE_RECORDS, _SAMPLE_KEYS = 200, 100


def recognises(corpus: CorpusFiles) -> bool:
    return looks_like_json(corpus.opening)


def read(corpus: CorpusFiles) -> Entries:
    manifest = corpus.require_manifest()
    return convert_records(corpus, manifest, read_records(corpus, manifest))


def convert_records(corpus: CorpusFiles, manifest: Path | str, records: Records) -> Entries:
    """Gives one entry for each of `records`, by the names of its keys."""
    renames = parse_renames(corpus, manifest)
    unused = set(renames)
    sample = list(islice(records, _SAMPLE_RECORDS))
    columns = _columns([each[1] for each in sample if not isinstance(each, SkippedClip)])
    flags = guess_columns.find_flag_columns(columns)
    if not renames:
        guess_columns.check_text_is_named(columns, manifest)

    @lru_cache(maxsize=256)
    def schema_for(keys: tuple[str, ...]) -> ColumnSchema:
        unused.difference_update(key.strip().lower() for key in keys)
        return ColumnSchema([key.strip() for key in keys], renames, flags)

    for record in chain(sample, records):
        if isinstance(record, SkippedClip):
            yield record
            continue
        line, values = record
        schema, cells = schema_for(tuple(values)), list(values.values())
        position = schema.roles.get("audio")
        if position is not None and isinstance(cells[position], dict):  # as Hugging Face exports it
            cells[position] = cells[position].get("path")
        yield entry_from_json(schema, cells, str(manifest), line)
    if unused:
        raise SettingsError(f'`columns` refers to "{min(unused)}", which is no key in {manifest}.')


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

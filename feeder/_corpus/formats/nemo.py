"""A JSON object for each clip, as in NeMo's manifests and Hugging Face's `metadata.jsonl`."""

from functools import lru_cache

from feeder._corpus.entry import Entries, Skipped
from feeder._corpus.formats.records import as_text, looks_like_json, read_records
from feeder._corpus.formats.schema import Schema, split_setting
from feeder._corpus.formats.source import Format, Source
from feeder._errors import SettingsError


def recognises(source: Source) -> bool:
    return looks_like_json(source.opening)


def read(source: Source) -> Entries:
    manifest = source.require_manifest()
    names, renames = split_setting(source.settings.columns)
    if names:
        raise SettingsError(
            f'The keys in {manifest} have no order, so `columns` takes pairs: ["text=caption"].'
        )
    unused = set(renames)

    @lru_cache(maxsize=256)
    def schema_for(keys: tuple[str, ...]) -> Schema:
        unused.difference_update(key.strip().lower() for key in keys)
        return Schema([key.strip() for key in keys], renames)

    for record in read_records(source, manifest):
        if isinstance(record, Skipped):
            yield record
            continue
        line, values = record
        schema, cells = schema_for(tuple(values)), list(values.values())
        place = schema.roles.get("audio")
        if place is not None and isinstance(cells[place], dict):  # as Hugging Face exports it
            cells[place] = cells[place].get("path")
        yield schema.entry(list(map(as_text, cells)), str(manifest), line)
    if unused:
        raise SettingsError(f'`columns` refers to "{min(unused)}", which is no key in {manifest}.')


FORMAT = Format("nemo", recognises, read, ("columns", "audio_root"))

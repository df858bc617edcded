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
        if isinstance(values.get("audio"), dict):  # as Hugging Face's datasets export it
            values["audio"] = values["audio"].get("path")
        cells = [as_text(value) for value in values.values()]
        yield schema_for(tuple(values)).entry(cells, str(manifest), line)
    if unused:
        raise SettingsError(f'`columns` refers to "{min(unused)}", which is no key in {manifest}.')


FORMAT = Format("nemo", recognises, read, ("columns", "audio_root"))

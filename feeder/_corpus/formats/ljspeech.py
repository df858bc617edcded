"""LJSpeech: `metadata.csv` with `id|text|normalised text`, and audio at `wavs/<id>.wav`."""

from feeder._corpus.audio import is_audio_name
from feeder._corpus.entry import Entries
from feeder._corpus.formats.source import Format, Source
from feeder._corpus.formats.table import Table

_COLUMNS = ["audio", "text", "normalized_text"]


def recognises(source: Source) -> bool:
    manifest = source.manifest
    if not manifest or not manifest.name.lower().startswith("metadata.csv"):
        return False
    table = Table(source, manifest)
    lists_ids = not table.header and not any(is_audio_name(row[0]) for row in table.sample)
    return lists_ids and table.guess_names() in (_COLUMNS, _COLUMNS[:2])


def read(source: Source) -> Entries:
    table = Table(source, source.require_manifest())
    return table.entries(_COLUMNS[:2] if table.width == 2 else _COLUMNS)


FORMAT = Format("ljspeech", recognises, read, ("columns", "audio_root"), has_manifest=True)

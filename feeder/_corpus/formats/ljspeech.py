"""Reads LJSpeech: `metadata.csv` with `id|text|normalised text`, and `wavs/<id>.wav`."""

from feeder._codecs.audio import is_audio_name
from feeder._corpus.entry import Entries
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.tables import DelimitedFile

_COLUMNS = ["audio", "text", "normalized_text"]


def recognises(corpus: CorpusFiles) -> bool:
    manifest = corpus.manifest
    if not manifest or not manifest.name.lower().startswith("metadata.csv"):
        return False
    table = DelimitedFile(corpus, manifest)
    lists_ids = not table.header and not any(is_audio_name(row[0]) for row in table.sample)
    return lists_ids and table.guess_names() in (_COLUMNS, _COLUMNS[:2])


def read(corpus: CorpusFiles) -> Entries:
    table = DelimitedFile(corpus, corpus.require_manifest())
    return table.entries(_COLUMNS[:2] if table.width == 2 else _COLUMNS)


FORMAT = CorpusFormat("ljspeech", recognises, read, ("columns", "audio_root"), has_manifest=True)

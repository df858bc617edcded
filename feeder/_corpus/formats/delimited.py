"""Lists and tables: VITS, Piper, StyleTTS2, GPT-SoVITS, Coqui, F5, Common Voice, Hugging Face."""

from feeder._corpus.entry import Entries
from feeder._corpus.formats.source import Format, Source
from feeder._corpus.formats.table import Table


def recognises(source: Source) -> bool:
    return source.manifest is not None


def read(source: Source) -> Entries:
    return Table(source, source.require_manifest()).entries()


FORMAT = Format("list", recognises, read, ("columns", "audio_root"), has_manifest=True)

"""Lists and tables: VITS, Piper, StyleTTS2, GPT-SoVITS, Coqui, F5, Common Voice, Hugging Face."""

from feeder._corpus.entry import Entries
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.tables import DelimitedFile


def recognises(source: CorpusFiles) -> bool:
    return source.manifest is not None


def read(source: CorpusFiles) -> Entries:
    return DelimitedFile(source, source.require_manifest()).entries()


FORMAT = CorpusFormat("list", recognises, read, ("columns", "audio_root"), has_manifest=True)

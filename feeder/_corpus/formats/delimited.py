"""Reads lists and tables, with or without a header.

VITS, Piper, StyleTTS2, GPT-SoVITS, Coqui, F5, Common Voice and Hugging Face all use these.
"""

from feeder._corpus.entry import Entries
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.tables import DelimitedFile


def recognises(corpus: CorpusFiles) -> bool:
    return corpus.manifest is not None


def read(corpus: CorpusFiles) -> Entries:
    return DelimitedFile(corpus, corpus.require_manifest()).entries()


FORMAT = CorpusFormat("list", recognises, read, ("columns", "audio_root"), has_manifest=True)

"""Reads Glow_TTS's inference list: texts, with reference audio for speaker, prosody and pitch."""

import re
from functools import partial

from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.formats.trainers.tsv import (
    ColumnParsers,
    listed_file,
    positive_number,
    read_rows,
    whole_number,
)
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat

_DELETED = re.compile(r'[()"\[\]:;]')
_UNKNOWN = re.compile(r"[^A-Z ,.?!'-]")


def read(corpus: CorpusFiles) -> Entries:
    corpus.metadata.repeats_audio = True
    file = partial(listed_file, corpus)
    columns: ColumnParsers = {
        "label": str,
        "text": clean_text,
        "length_scale": positive_number,
        "speaker_id": whole_number,
        "speaker_audio": file,
        "prosody_audio": file,
        "pitch_audio": file,
    }
    for row in read_rows(corpus, corpus.path, columns):
        if isinstance(row, SkippedClip):
            yield row
            continue
        line, values = row
        yield ClipEntry(
            file=str(corpus.path),
            line=line,
            id=f"{corpus.path.name}:{line}",
            audio=str(corpus.path.parent / values.pop("prosody_audio")),
            text=values.pop("text"),
            extras={name: str(value) for name, value in values.items()},
        )


def clean_text(text: str) -> str:
    """Cleans a text as Glow_TTS cleans the texts of its patterns.

    Unlike there, digits and other unknown characters at either end are an error, and are not cut
    off.
    """
    text = _DELETED.sub("", re.sub(r"\s", " ", text).upper().strip())
    text = text.replace("  ", " ").replace(" ,", ",").replace("' ", "'").strip()
    if unknown := _UNKNOWN.search(text):
        raise ValueError(f'holds "{unknown[0]}"; spell it with A to Z and , . ? ! \' -')
    if not text or text.startswith("'"):
        raise ValueError("is empty, or begins with an apostrophe")
    return text


# It looks like any other list of clips, so it is never detected and `format` must name it.
FORMAT = CorpusFormat("glow-list", lambda _: False, read)

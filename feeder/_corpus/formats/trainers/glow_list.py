"""Glow_TTS's inference list: texts, each with recordings that lend speaker, prosody and pitch."""

import re
from functools import partial

from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.formats.trainers.tsv import (
    Columns,
    listed_file,
    positive_number,
    read_rows,
    whole_number,
)
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat

_DELETED = re.compile(r'[()"\[\]:;]')
_UNKNOWN = re.compile(r"[^A-Z ,.?!'-]")


def read(source: CorpusFiles) -> Entries:
    source.metadata.repeats_audio = True
    file = partial(listed_file, source)
    columns: Columns = {
        "label": str,
        "text": filtered,
        "length_scale": positive_number,
        "speaker_id": whole_number,
        "speaker_audio": file,
        "prosody_audio": file,
        "pitch_audio": file,
    }
    for row in read_rows(source, source.path, columns):
        if isinstance(row, SkippedClip):
            yield row
            continue
        line, values = row
        yield ClipEntry(
            file=str(source.path),
            line=line,
            id=f"{source.path.name}:{line}",
            audio=str(source.path.parent / values.pop("prosody_audio")),
            text=values.pop("text"),
            extras={name: str(value) for name, value in values.items()},
        )


def filtered(text: str) -> str:
    """As the patterns' texts were. But digits and the like at either end are not cut off."""
    text = _DELETED.sub("", re.sub(r"\s", " ", text).upper().strip())
    text = text.replace("  ", " ").replace(" ,", ",").replace("' ", "'").strip()
    if unknown := _UNKNOWN.search(text):
        raise ValueError(f'holds "{unknown[0]}"; spell it with A to Z and , . ? ! \' -')
    if not text or text.startswith("'"):
        raise ValueError("is empty, or begins with an apostrophe")
    return text


# Nothing tells it from a list of clips, so `format` must name it.
FORMAT = CorpusFormat("glow-list", lambda _: False, read)

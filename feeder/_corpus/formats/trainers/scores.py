"""Scores for singing synthesis: a file is a clip, and a line a duration, a syllable and a note."""

import re
from pathlib import Path

import numpy as np

from feeder._codecs.array_refs import ArrayRef
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.formats.trainers.hangul import SYMBOLS, split_score
from feeder._corpus.formats.trainers.tsv import Columns, read_rows, whole_number
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.manifests import glimpse, text_files

_SUFFIXES = (".txt", ".tsv")
_HEADER = re.compile(r'[\s"]*duration[^\t\n]*\t[^\t\n]*\t[ "]*note[^\t\n]*\t*\n', re.IGNORECASE)
_COLUMNS: Columns = {"duration": whole_number, "syllable": str, "note": whole_number}


def recognises(source: CorpusFiles) -> bool:
    files = [source.path]
    if source.path.is_dir():
        files = [file for file in text_files(next(source.folders())) if _is_score(file.name)]
    return any(_HEADER.match(glimpse(file, source.settings.encoding)) for file in files)


def read(source: CorpusFiles) -> Entries:
    source.metadata.symbols = list(SYMBOLS)
    if not source.path.is_dir():
        yield _score(source, source.path, source.path.name)
        return
    for folder in source.folders():
        for name in filter(_is_score, folder.files):
            try:
                yield _score(source, folder.path / name, "/".join((*folder.parts, name)))
            except DataError as error:
                yield SkippedClip(str(folder.path / name), 0, str(error))


def _is_score(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _score(source: CorpusFiles, file: Path, id: str) -> ClipEntry | SkippedClip:
    """Without one of its lines it would be another song, so the first fault costs the file."""
    syllables = []
    tokens: list[tuple[str, int, int]] = []
    for row in read_rows(source, file, _COLUMNS):
        if isinstance(row, SkippedClip):
            return row
        line, values = row
        try:
            split = split_score([values["duration"]], [values["syllable"]], [values["note"]])
        except ValueError as error:
            return SkippedClip(str(file), line, str(error))
        tokens += zip(*split, strict=True)
        syllables.append(values["syllable"])
    frames = sum(duration for _, duration, _ in tokens)
    if not frames:
        return SkippedClip(str(file), 0, "no note with a duration")
    symbols, durations, notes = zip(*tokens, strict=True)
    return ClipEntry(
        file=str(file),
        id=id,
        text=" ".join(symbols),
        extras={"syllables": " ".join(syllables), "frames": str(frames)},
        arrays={
            "notes": ArrayRef.inline(np.array(notes, np.int64)),
            "durations": ArrayRef.inline(np.array(durations, np.int64)),
        },
    )


FORMAT = CorpusFormat("scores", recognises, read, recipe="singing-inference")

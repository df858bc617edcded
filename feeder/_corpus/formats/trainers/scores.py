"""Reads scores for singing synthesis.

Each file is one clip. Each line holds a duration, a syllable and a note.
"""

import re
from pathlib import Path

import numpy as np

from feeder._codecs.array_refs import ArrayRef
from feeder._core.errors import DataError, StorageUnavailableError
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.formats.trainers.hangul import SYMBOLS, split_score
from feeder._corpus.formats.trainers.tsv import ColumnParsers, read_rows, whole_number
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.manifests import text_files, try_read_opening

_SUFFIXES = (".txt", ".tsv")
_HEADER = re.compile(r'[\s"]*duration[^\t\n]*\t[^\t\n]*\t[ "]*note[^\t\n]*\t*\n', re.IGNORECASE)
_COLUMNS: ColumnParsers = {"duration": whole_number, "syllable": str, "note": whole_number}


def recognises(corpus: CorpusFiles) -> bool:
    files = [corpus.path]
    if corpus.path.is_dir():
        files = [file for file in text_files(next(corpus.folders())) if _is_score(file.name)]
    return any(_HEADER.match(try_read_opening(file, corpus.settings.encoding)) for file in files)


def read(corpus: CorpusFiles) -> Entries:
    corpus.metadata.symbols = list(SYMBOLS)
    if not corpus.path.is_dir():
        yield _score(corpus, corpus.path, corpus.path.name)
        return
    for folder in corpus.folders():
        for name in filter(_is_score, folder.files):
            try:
                yield _score(corpus, folder.path / name, "/".join((*folder.parts, name)))
            except StorageUnavailableError:
                raise
            except DataError as error:
                yield SkippedClip(str(folder.path / name), 0, str(error))


def _is_score(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _score(corpus: CorpusFiles, file: Path, id: str) -> ClipEntry | SkippedClip:
    """Skips the whole file at its first bad line, since without that line it is another song."""
    syllables = []
    tokens: list[tuple[str, int, int]] = []
    for row in read_rows(corpus, file, _COLUMNS):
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

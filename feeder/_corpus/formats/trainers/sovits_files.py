"""Reads the files of a GPT-SoVITS experiment folder that both of its stages use."""

import unicodedata
from collections.abc import Generator
from pathlib import Path

from feeder._codecs.array_refs import ArrayRef, squeezed
from feeder._codecs.pickles import as_bad_data
from feeder._codecs.torch_files import load_torch
from feeder._corpus.entry import SkippedClip
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.folders import walk
from feeder._io.source import BadDataError

PHONES_FILE = "2-name2text.txt"

PhoneLines = dict[str, tuple[int, str]]
"""The line number and the phones of each clip's name."""


def file_key(name: str) -> str:
    """Normalises a name, since macOS encodes accents and Hangul differently from editors."""
    return unicodedata.normalize("NFC", name)


def list_files(corpus: CorpusFiles, folder: Path) -> dict[str, str]:
    """Lists a folder. Names are looked up here, never joined to a path, so none can escape it."""
    names = next(walk(folder, corpus.watcher)).files if folder.is_dir() else []
    return {file_key(name): str(folder / name) for name in names}


def read_phones(
    corpus: CorpusFiles, file: Path
) -> Generator[SkippedClip, None, tuple[PhoneLines, set[str]]]:
    """Yields the bad lines. Returns each name's last good line, and the names on all lines."""
    lines: PhoneLines = {}
    listed = set()
    for number, line in corpus.lines(file):
        name, *fields = line.split("\t")
        listed.add(name)
        if len(fields) != 3:
            cause = f"a line needs 4 tab-separated fields, and this line has {len(fields) + 1}"
            yield SkippedClip(str(file), number, cause)
            continue
        if name in lines:
            yield SkippedClip(
                str(file), lines[name][0], f"duplicate id: line {number} replaces {name}"
            )
        lines[name] = number, fields[0]
    return lines, listed


def scan_tensors(
    corpus: CorpusFiles, names: list[str], files: dict[str, str], cache_name: str
) -> dict[str, ArrayRef | SkippedClip]:
    """Finds the tensor in `<name>.pt`, for each of the names that has such a file."""
    paths = {name: path for name in names if (path := files.get(file_key(f"{name}.pt")))}
    found = corpus.scan(list(paths.values()), _load_tensor, ArrayRef, cache_name)
    return dict(zip(paths, found, strict=True))


def _load_tensor(path: str) -> ArrayRef:
    with as_bad_data():
        value = load_torch(path)
    if not isinstance(value, ArrayRef):
        raise BadDataError("it holds something other than one tensor")
    return squeezed(value, 0)

"""Reads tables in Parquet or Arrow files: Hugging Face's datasets, F5's and CosyVoice's.

This module finds the files and their splits. The others need pyarrow, and only indexing loads them.

    rows.py    decides what the columns mean, and makes a clip entry of each row
    lists.py   turns lists of numbers into arrays
    files.py   reads both kinds of file in batches of rows, without their audio
    pages.py   finds the cells of audio in Parquet's pages
    cells.py   describes where such a cell lies
"""

import json
import re
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from feeder._core.errors import DataError
from feeder._corpus.entry import Entries
from feeder._corpus.parsing.files import CorpusFiles, Shard, sharded_format
from feeder._corpus.parsing.folders import CorpusFolder, stem
from feeder._corpus.parsing.manifests import USUAL_NAMES, try_read_opening
from feeder._corpus.parsing.splits import HELD_OUT, TRAINING, choose_splits
from feeder._io.compressed import INSTALL_HINT

# CosyVoice's Parquet files are named like tar files. `datasets` keeps its own results in cache-*.
_TABLE = re.compile(r"(?i)(?!cache-).*\.(parquet|arrow|feather)|parquet_\d+\.tar")
_USUAL_TABLE = re.compile(r"raw\.arrow|metadata\.parquet|parquet_\d+\.tar|.*-\d+-of-\d+.*")
_OTHER_DATA = (".npy", ".npz", ".pt", ".pickle", ".pkl", ".tfrecord", ".tfrecords")
_OTHER_MANIFESTS = (*USUAL_NAMES, "wav.scp")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*|[-_]\d{4,}$")
_MAX_ANCESTORS = 4


def recognises(corpus: CorpusFiles) -> bool:
    """A table beside other data may hold only notes on it, so it must then look like a corpus."""
    if not corpus.path.is_dir():
        return _is_table(corpus.path.name) or _lists_tables(corpus, corpus.path)
    first, has_other_data = None, False
    for folder in corpus.folders():
        names = [name.lower() for name in folder.files if not _is_table(name)]
        if any(name.endswith(".tar") or name in _OTHER_MANIFESTS for name in names):
            return False
        if folder.audio and (corpus.manifest or folder.sidecar(folder.audio[0])):
            return False
        has_other_data |= bool(folder.audio) or any(name.endswith(_OTHER_DATA) for name in names)
        first = first or next((folder.path / x for x in folder.files if _is_table(x)), None)
    if first is None:
        return False
    if _USUAL_TABLE.fullmatch(first.name) or not (has_other_data or corpus.manifest):
        return True
    if not find_spec("pyarrow"):
        return False
    from feeder._corpus.formats.parquet.rows import lists_clips

    return not corpus.manifest and lists_clips(corpus.settings, str(first))


def shards(corpus: CorpusFiles) -> list[Shard]:
    if not find_spec("pyarrow"):
        raise DataError(f"{corpus.path} is Parquet or Arrow, which {INSTALL_HINT}")
    found = [(path, parts, _split_of(parts)) for path, parts in _tables(corpus)]
    chosen = choose_splits(corpus, sorted({split for *_, split in found}))
    return [
        Shard((str(path),), read_shard, (stem("/".join(parts)), split))
        for path, parts, split in found
        if split in chosen
    ]


def read_shard(corpus: CorpusFiles, path: str, name: str, split: str) -> Entries:
    from feeder._corpus.formats.parquet.rows import read_rows

    return read_rows(corpus, path, name, split)


def _is_table(name: str) -> bool:
    return _TABLE.fullmatch(name) is not None


def _lists_tables(corpus: CorpusFiles, file: Path) -> bool:
    first_line = try_read_opening(file, corpus.settings.encoding).strip().partition("\n")[0]
    return _is_table(first_line.strip().replace("\\", "/").rpartition("/")[2])


def _tables(corpus: CorpusFiles) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yields each file, with the names that lead to it from the corpus."""
    if not corpus.path.is_dir():
        if not _is_table(corpus.path.name) and _lists_tables(corpus, corpus.path):
            yield from _listed(corpus, corpus.path)
        else:
            yield corpus.path, (corpus.path.name,)
        return
    for folder in corpus.folders():
        names = list(filter(_is_table, folder.files))
        if names and (listing := folder.find("data.list")) and _lists_tables(corpus, listing):
            names = [path.name for path, _ in _listed(corpus, listing)]
        elif names and folder.find("state.json"):
            names = _saved_names(corpus, folder) or names
        yield from ((folder.path / name, (*folder.parts, name)) for name in names)


def _saved_names(corpus: CorpusFiles, folder: CorpusFolder) -> list[str]:
    """The files that `save_to_disk` wrote. Saving again may leave older ones beside them."""
    file = folder.path / "state.json"
    try:
        state = json.loads("".join(line for _, line in corpus.lines(file)))
        return [str(each["filename"]) for each in state.get("_data_files", ())]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"{file} is damaged ({error}). Copy it again, or remove it.") from None


def _listed(corpus: CorpusFiles, listing: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Reads CosyVoice's `data.list`, whose paths are often those of another machine."""
    folders: dict[str, Path] = {}
    for _, line in corpus.lines(listing):
        folder, _, name = line.strip().replace("\\", "/").rpartition("/")
        if folder not in folders:
            parts = folder.split("/")
            bases = [listing.parent, *listing.parent.parents][: _MAX_ANCESTORS + 1]
            tails = ("/".join(parts[start:]) for start in range(len(parts)))
            places = (base / tail for tail in tails if tail for base in bases)
            folders[folder] = next((x for x in places if (x / name).exists()), listing.parent)
        # A list is the user's own choice of files, so its folders name no split.
        number = list(folders).index(folder)
        yield folders[folder] / name, ((str(number), name) if number else (name,))


def _split_of(parts: Sequence[str]) -> str:
    """Finds a split in the name of a file or its folders, as `datasets` does. It may be empty."""
    *folders, file = parts
    own = _SHARD_NUMBER.sub("", stem(file))
    # Uploads often have one folder for each real split, and call the files in all of them "train".
    for pattern in (HELD_OUT, TRAINING):
        for name in (own, *reversed(folders)):
            if pattern.search(name):
                return name
    if own == "data" and file.endswith(".arrow"):
        return folders[-1] if folders else ""
    return own if "-of-" in file else ""


FORMAT = sharded_format("parquet", recognises, shards, ("columns", "audio_root", "split"))

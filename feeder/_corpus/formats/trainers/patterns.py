"""Reads pattern folders: a pickle for each utterance, and `METADATA.PICKLE`, which lists them."""

import re
from collections.abc import Generator
from pathlib import Path, PureWindowsPath

import numpy as np

from feeder._codecs.pickles import open_pickle_file
from feeder._core.errors import DataError, StorageUnavailableError
from feeder._corpus.entry import ClipEntry, Entries, FrameTiming, SkippedClip
from feeder._corpus.formats.trainers import hangul
from feeder._corpus.formats.trainers.pattern_files import (
    Pattern,
    PatternMetadata,
    load_metadata,
    load_pattern,
)
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.symbol_tables import in_id_order, read_token_yaml

_METADATA_FILE = "METADATA.PICKLE"
_TOKEN_FILE = "Token.yaml"
_PATH = re.compile(r"[^\0\ud800-\udfff]{1,1024}")
_HEAD_BYTES = 1 << 16


def recognises(corpus: CorpusFiles) -> bool:
    """Checks the content too, since other tools leave a `metadata.pickle` beside recordings."""
    if not corpus.path.is_dir():
        return corpus.path.suffix.lower() == ".pickle"
    if (file := _find_metadata(corpus)) is None:
        return False
    try:
        with open_pickle_file(file) as stream:
            head = stream.read(_HEAD_BYTES)
    except StorageUnavailableError:
        raise
    except DataError:
        return False
    return b"Sample_Rate" in head or b"File_List" in head


def read(corpus: CorpusFiles) -> Entries:
    if (file := _find_metadata(corpus)) is None:
        raise DataError(
            f"{corpus.path} has no {_METADATA_FILE}. Set `path` to the folder that has it."
        )
    corpus.watcher.add(file)
    metadata = load_metadata(file)
    corpus.metadata.sample_rate = metadata.sample_rate
    timing = FrameTiming(metadata.sample_rate, metadata.hop_length)
    corpus.metadata.timing |= dict.fromkeys(("mel", "spectrogram", "pitch", "silence"), timing)
    corpus.metadata.made_with["mel"] = metadata.mel_settings()
    corpus.metadata.made_with["spectrogram"] = metadata.spectrogram_settings()
    corpus.metadata.recipe = metadata.recipe
    corpus.metadata.symbols = _symbols(corpus, metadata, file)
    singers = {str(each): name for name, each in (metadata.keyword_index_dict or {}).items()}

    paths = yield from _paths(metadata, file)
    patterns = corpus.scan(list(paths.values()), load_pattern, Pattern, "patterns-1")
    for (name, path), pattern in zip(paths.items(), patterns, strict=True):
        if isinstance(pattern, SkippedClip):
            yield pattern
            continue
        entry = _entry(name, path, pattern, metadata)
        if metadata.keyword_index_dict is not None:
            entry.speaker = entry.speaker or singers.get(pattern.speaker_id, "")
            entry.extras["mel_speaker_id"] = pattern.speaker_id
        cause = _find_mismatch(entry, pattern, metadata, corpus.metadata.symbols)
        yield SkippedClip(path, 0, cause) if cause else entry


def _find_metadata(corpus: CorpusFiles) -> Path | None:
    return next(corpus.folders()).find(_METADATA_FILE) if corpus.path.is_dir() else corpus.path


def _symbols(corpus: CorpusFiles, metadata: PatternMetadata, file: Path) -> list[str] | None:
    if metadata.token_index_dict is not None:
        return in_id_order(metadata.token_index_dict, file)
    if metadata.text_length_dict or metadata.music_length_dict:
        # One table serves the train and the eval folder, and so lies beside them.
        for table in (file.parent / _TOKEN_FILE, file.parent.parent / _TOKEN_FILE):
            corpus.watcher.add(table)
            if table.is_file():
                return read_token_yaml(table)
    return list(hangul.SYMBOLS) if metadata.spectrogram_length_dict else None


def _paths(metadata: PatternMetadata, file: Path) -> Generator[SkippedClip, None, dict[str, str]]:
    """Returns the file of each listed name, and yields the names that cannot be used."""
    paths: dict[str, str] = {}
    for number, name in enumerate(metadata.names(), 1):
        is_bare = metadata.lists_bare_names and isinstance(name, str)
        parts = (metadata.dataset_dict.get(name, "."), name) if is_bare else (name,)
        if not all(isinstance(part, str) and _PATH.fullmatch(part) for part in parts):
            yield SkippedClip(str(file), 0, f"entry {number} of its list is not a path")
            continue
        if name in paths:
            yield SkippedClip(str(file), 0, f"duplicate id: entry {number} of its list is a repeat")
            continue
        # Windows' path rules handle both kinds of slash, and drive letters.
        path = PureWindowsPath(*parts)
        if path.anchor or ".." in path.parts:
            yield SkippedClip(
                str(file), 0, f"entry {number} of its list points outside the folder: {path}"
            )
        else:
            paths[name] = str(file.parent.joinpath(*path.parts))
    return paths


def _entry(name: str, path: str, pattern: Pattern, metadata: PatternMetadata) -> ClipEntry:
    arrays = {
        kind: ref if metadata.has_time_last else ref.transposed()
        for kind, ref in pattern.arrays.items()
    }
    extras = {"dataset": pattern.dataset, "speaker_id": pattern.speaker_id}
    return ClipEntry(
        file=path, id=name, text=pattern.text, speaker=pattern.speaker, arrays=arrays, extras=extras
    )


def _find_mismatch(
    entry: ClipEntry, pattern: Pattern, metadata: PatternMetadata, symbols: list[str] | None
) -> str | None:
    """Says how a pattern disagrees with its folder's metadata, if it does."""
    arrays = entry.arrays
    if "mel" in arrays and metadata.mel_dim not in (None, bands := arrays["mel"].shape[0]):
        return f"its mel has {bands} bands, but {_METADATA_FILE} says {metadata.mel_dim}"
    lengths = {kind: ref.shape[-1] for kind, ref in arrays.items()}
    lengths |= {"text": len(entry.text), "score": pattern.score_length}
    for kind, stated in metadata.lengths().items():
        length = lengths.get(kind, 0)
        if (expected := stated.get(entry.id, length)) != length:
            return f"the length of its {kind} is {length}, but {_METADATA_FILE} says {expected}"
    if "tokens" in arrays and symbols:
        tokens = np.frombuffer(arrays["tokens"].data, arrays["tokens"].dtype)
        if not 0 <= tokens.min() <= tokens.max() < len(symbols):
            return f"it has a token id outside the table of {len(symbols)} symbols"
    return None


FORMAT = CorpusFormat("patterns", recognises, read)

"""Reads what GPT-SoVITS's first stage trains on: semantic tokens, phones and BERT features.

The corpus is the experiment's `6-name2semantic.tsv`. No audio is needed.
"""

import re
from collections.abc import Generator
from pathlib import Path

import numpy as np

from feeder._codecs.array_refs import ArrayRef
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry, Entries, FrameTiming, SkippedClip
from feeder._corpus.formats.trainers.sovits_files import (
    PHONES_FILE,
    list_files,
    read_phones,
    scan_tensors,
)
from feeder._corpus.parsing import cells
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat

_TOKENS_FILE, _BERT_FOLDER = "6-name2semantic.tsv", "3-bert"
_HEADER = ["item_name", "semantic_audio"]
_NUMBERS = re.compile(r"[0-9]{1,4}(?: [0-9]{1,4})*")
_CODEBOOK_SIZE, _BERT_SIZE = 1024, 1024
_TOKENS_PER_SECOND = 25
_TIMING = FrameTiming(32_000, 32_000 // _TOKENS_PER_SECOND)
# In phones a second. Outside this range, upstream assumes that the transcript is wrong.
_MIN_RATE, _MAX_RATE = 3, 25


def recognises(corpus: CorpusFiles) -> bool:
    if corpus.settings.columns or corpus.settings.audio_root:
        return False  # the file is meant as a plain manifest
    if corpus.path.is_dir():
        return False  # an experiment folder stands for its second stage
    return corpus.path.name == _TOKENS_FILE or corpus.opening.split(maxsplit=2)[:2] == _HEADER


def read(corpus: CorpusFiles) -> Entries:
    tokens_file = corpus.path / _TOKENS_FILE if corpus.path.is_dir() else corpus.path
    folder = tokens_file.parent
    phones_file = folder / PHONES_FILE
    corpus.watcher.add(folder)
    for needed in (tokens_file, phones_file):
        if not needed.is_file():
            raise DataError(
                f"{folder} has no {needed.name}. Run all of GPT-SoVITS's preparation steps."
            )
    corpus.metadata.timing["semantic"] = _TIMING
    phone_lines, _ = yield from read_phones(corpus, phones_file)
    token_lines, listed = yield from _read_tokens(corpus, tokens_file)
    for name, (line, _) in phone_lines.items():
        if name not in listed:
            yield SkippedClip(str(phones_file), line, f"no line in {tokens_file.name}: {name}")

    bert_files = list_files(corpus, folder / _BERT_FOLDER)
    berts = scan_tensors(corpus, list(token_lines), bert_files, "sovits-bert-1")
    for name, (tokens_line, tokens) in token_lines.items():
        if name not in phone_lines:
            yield SkippedClip(str(tokens_file), tokens_line, f"no phones in {PHONES_FILE}: {name}")
            continue
        line, phones = phone_lines[name]
        entry = ClipEntry(file=str(phones_file), line=line, id=name, text=phones)
        yield _with_arrays(entry, tokens, berts.get(name))


def _read_tokens(
    corpus: CorpusFiles, file: Path
) -> Generator[SkippedClip, None, tuple[dict[str, tuple[int, ArrayRef]], set[str]]]:
    """Yields the bad lines. Returns each name's last good line, and the names on all lines."""
    lines: dict[str, tuple[int, ArrayRef]] = {}
    listed = set()
    quotes = cells.uses_quotes(corpus.lines(file), "\t")
    for row in cells.split_rows(corpus.lines(file), "\t", quotes=quotes):
        name, *fields = row.cells
        if [cell.strip().lower() for cell in row.cells[:2]] == _HEADER:
            continue
        listed.add(name)
        try:
            tokens = _parse_tokens(fields)
        except ValueError as error:
            yield SkippedClip(str(file), row.line, str(error))
            continue
        if name in lines:
            cause = f"duplicate id: line {row.line} replaces {name}"
            yield SkippedClip(str(file), lines[name][0], cause)
        lines[name] = row.line, tokens
    return lines, listed


def _parse_tokens(fields: list[str]) -> ArrayRef:
    """Parses the fields after a name. Spreadsheets may add empty ones."""
    if not fields or any(map(str.strip, fields[1:])):
        raise ValueError(
            f"a line needs 2 tab-separated fields, and this line has {len(fields) + 1}"
        )
    words = fields[0].split()
    if not words:
        raise ValueError("no semantic tokens")
    if _NUMBERS.fullmatch(" ".join(words)):
        tokens = np.array(words, np.int16)
        if tokens.max() < _CODEBOOK_SIZE:
            return ArrayRef.inline(tokens)
    bad = next(w for w in words if not _NUMBERS.fullmatch(w) or int(w) >= _CODEBOOK_SIZE)
    raise ValueError(f'the token "{bad[:50]}" is not a whole number from 0 to {_CODEBOOK_SIZE - 1}')


def _with_arrays(
    entry: ClipEntry, tokens: ArrayRef, bert: ArrayRef | SkippedClip | None
) -> ClipEntry | SkippedClip:
    if not entry.text:
        return SkippedClip(entry.file, entry.line, f"no phones: {entry.id}")
    phones, seconds = entry.text.count(" ") + 1, tokens.shape[0] / _TOKENS_PER_SECOND
    if not _MIN_RATE <= phones / seconds <= _MAX_RATE:
        cause = f"not {_MIN_RATE} to {_MAX_RATE} phones a second: {phones} in {seconds:g} s"
        return SkippedClip(entry.file, entry.line, cause)
    shape = (_BERT_SIZE, phones)
    if bert is None:
        # Only Chinese clips have a file. With strides of 0, one stored zero fills the whole array.
        bert = ArrayRef("", "<f2", shape, strides=(0, 0), data=bytes(2))
    elif isinstance(bert, SkippedClip):
        return bert
    elif bert.shape != shape:
        cause = (
            f"BERT features of shape {list(bert.shape)}, not {list(shape)} as for the phones on "
            f"line {entry.line} of {PHONES_FILE}; delete this file and prepare the text again"
        )
        return SkippedClip(bert.path, 0, cause)
    entry.arrays = {"semantic": tokens, "bert": bert}
    return entry


FORMAT = CorpusFormat("sovits-semantic", recognises, read, recipe="sovits-s1")

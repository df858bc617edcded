"""Packs the entries that a reader yields into parts: columns of bytes, for some thousand rows.

Shards are cached and sent between processes in this form. listing.py joins the parts.
"""

import hashlib
import math
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from feeder._codecs.audio_info import MAX_SAMPLE_RATE, PACKED_AUDIO_INFO, STATED, AudioHeader
from feeder._core.errors import DataError
from feeder._corpus.columns import StringColumn, StringColumnBuilder, encode, name_hashes
from feeder._corpus.entry import ClipEntry, Entries, RowEntry, SkippedClip
from feeder._corpus.index.array_columns import ArrayColumnsBuilder, PackedArrays
from feeder._corpus.index.paths import AmbiguousNameError, choose_resolver
from feeder._corpus.index.transcript_files import with_transcripts
from feeder._corpus.parsing.files import CorpusFiles
from feeder._io.compressed import CompressedBlock
from feeder._io.remote import is_url
from feeder._io.urls import unusable_url

MAX_EXTRA_COLUMNS = 256
PART_ENTRIES = 1 << 15
EXTRA = "extras."

_SAMPLE_ENTRIES = 1000
_NOT_PROBED = AudioHeader(b"", 0, 0, 0)
_NO_BLOCK = CompressedBlock(0, 0, 0, 0, 0)


class NumberColumn(NamedTuple):
    dtype: np.dtype[Any]
    default: float
    """A part leaves out a column in which every row has this value."""


NUMBER_COLUMNS = {
    "lines": NumberColumn(np.dtype("<u4"), 0),
    "channels": NumberColumn(np.dtype("<i8"), -1),
    "has_own_id": NumberColumn(np.dtype(bool), True),
    "has_file": NumberColumn(np.dtype(bool), True),
    "samples": NumberColumn(np.dtype("<i8"), -1),
    "sample_rates": NumberColumn(np.dtype("<i8"), -1),
    "channel_counts": NumberColumn(np.dtype("u1"), 0),
    "starts": NumberColumn(np.dtype("<f8"), math.nan),
    "durations": NumberColumn(np.dtype("<f8"), math.nan),
    "span_samples": NumberColumn(np.dtype(("<f8", 2)), 0),
    "blocks": NumberColumn(np.dtype(("<i8", len(_NO_BLOCK))), 0),
    "audio_infos": NumberColumn(np.dtype(("u1", PACKED_AUDIO_INFO.size)), 0),
    "id_hashes": NumberColumn(np.dtype("<u8"), 0),
    "path_hashes": NumberColumn(np.dtype(("<u8", 2)), 0),
}
STRING_COLUMNS = ("ids", "texts", "names")
CATEGORY_COLUMNS = ("manifests", "speakers", "languages", "folders")


class Part(msgspec.Struct):
    """Consecutive rows of a corpus. `CorpusListing` says what the columns mean."""

    rows: int
    numbers: dict[str, memoryview]
    strings: dict[str, tuple[memoryview, memoryview]]
    """The UTF-8 data, and the end of each row in it as int64."""
    categories: dict[str, tuple[memoryview, list[bytes]]]
    """The int32 codes, and the names in UTF-8."""
    arrays: PackedArrays
    skipped: list[tuple[int, SkippedClip]]
    is_from_tar: bool = False


def pack_entries(
    entries: Entries, corpus: CorpusFiles, shard_files: Container[str] = ()
) -> Iterator[Part]:
    """The caller has added `shard_files` to the corpus's watcher."""
    entries = map(_validate, with_transcripts(entries, corpus))
    sample = list(islice(entries, _SAMPLE_ENTRIES))
    listed = [
        each
        for each in sample
        if isinstance(each, ClipEntry) and each.audio and each.audio not in shard_files
    ]
    resolve = choose_resolver(listed, corpus)
    entries = chain(sample, entries)
    for first in entries:
        some = chain([first], islice(entries, PART_ENTRIES - 1))
        yield _pack(some, corpus, resolve, shard_files)


def path_hashes(paths: Iterable[str]) -> NDArray[np.uint64]:
    """[rows, 2]: 128 bits for each path, so that equal hashes mean equal paths."""
    digests = bytearray()
    for path in paths:
        digests += _hash_path(path)
    return np.frombuffer(digests, "<u8").reshape(-1, 2)


def too_many_columns_error(place: object) -> DataError:
    return DataError(
        f"{place}: over {MAX_EXTRA_COLUMNS} extra columns. Remove those that training does not use."
    )


@lru_cache(maxsize=1)  # the rows of an archive follow one another
def _hash_path(path: str) -> bytes:
    return hashlib.blake2b(encode(path), digest_size=16).digest()


def _pack(
    entries: Entries,
    corpus: CorpusFiles,
    resolve: Callable[[str], str],
    shard_files: Container[str],
) -> Part:
    arrays = ArrayColumnsBuilder(corpus.scanner.stamp)
    settings, root = corpus.settings, corpus.metadata.path_root
    id_prefix = root.as_posix().rstrip("/") + "/" if root else ""
    extras: dict[str, StringColumnBuilder] = defaultdict(StringColumnBuilder)
    integers, seconds, blocks, infos = array("q"), array("d"), array("q"), bytearray()
    cells, paths, skipped = [], [], []
    rows = 0
    for entry in entries:
        if isinstance(entry, SkippedClip):
            skipped.append((rows, entry))
            continue
        if entry.arrays and (error := next(arrays.errors(entry.arrays), None)):
            skipped.append((rows, _printable(SkippedClip(entry.file, entry.line, error))))
            continue
        path, header, stamp = entry.audio or entry.file, _NOT_PROBED, [0, 0]
        if path not in shard_files:
            try:
                path = resolve(path) if entry.audio else path
            except AmbiguousNameError as ambiguity:
                skipped.append(
                    (rows, _printable(SkippedClip(entry.file, entry.line, str(ambiguity))))
                )
                continue
            corpus.watcher.add_folder_of(path)
        elif entry.header:
            header, stamp = entry.header, corpus.watcher.stamps[path][:2]
        arrays.append(rows, entry.arrays)
        offset, length = entry.member
        length = stamp[0] if length < 0 and header.codec else length
        infos += PACKED_AUDIO_INFO.pack(*header, offset, length, *stamp)
        paths.append(path)
        folder, separator, name = path.rpartition(os.sep)
        cells += [
            *(entry.id or entry.audio.removeprefix(id_prefix), entry.text, name),
            entry.file if entry.line else "",
            entry.speaker or settings.speaker,
            entry.language or settings.language,
            folder + separator,
        ]
        integers.extend((entry.line, entry.channel, bool(entry.id), bool(entry.audio)))
        if (stated := entry.header) and stated.codec == STATED and is_url(path):
            integers.extend((stated.frames, stated.sample_rate, stated.channels))
        else:
            samples = -1 if entry.samples is None else entry.samples
            integers.extend((samples, entry.sample_rate or -1, 0))
        seconds.append(math.nan if entry.start is None else entry.start)
        seconds.append(math.nan if entry.duration is None else entry.duration)
        seconds.extend(entry.span_samples if isinstance(entry, RowEntry) else (0, 0))
        blocks.extend(entry.block or _NO_BLOCK)
        for name, value in entry.extras.items():
            extras[name].pad(rows)
            extras[name].append(value)
        if len(extras) + len(arrays) > MAX_EXTRA_COLUMNS:
            raise too_many_columns_error(f"{entry.file}, line {entry.line}")
        rows += 1

    names = (*STRING_COLUMNS, *CATEGORY_COLUMNS)
    texts = {name: cells[at :: len(names)] for at, name in enumerate(names)}
    strings = {name: StringColumn.of(texts[name]) for name in STRING_COLUMNS}
    for name, column in extras.items():
        column.pad(rows)
        strings[EXTRA + name] = column.finish()
    times = np.frombuffer(seconds).reshape(rows, 4)
    numbers = (  # in the order of `NUMBER_COLUMNS`
        *np.frombuffer(integers, np.int64).reshape(rows, 7).T,
        *times[:, :2].T,
        times[:, 2:],
        np.frombuffer(blocks, np.int64),
        np.frombuffer(infos, np.uint8),
        name_hashes(texts["ids"]),
        path_hashes(paths),
    )
    return Part(
        rows,
        {
            name: memoryview(values.astype(dtype.base).tobytes())
            for (name, (dtype, default)), values in zip(
                NUMBER_COLUMNS.items(), numbers, strict=True
            )
            if not (np.isnan(values) if math.isnan(default) else values == default).all()
        },
        {
            name: (column.data.data, memoryview(column.offsets[1:].tobytes()))
            for name, column in strings.items()
        },
        {name: _pack_categories(texts[name]) for name in CATEGORY_COLUMNS},
        arrays.pack(),
        skipped,
    )


def _pack_categories(cells: list[str]) -> tuple[memoryview, list[bytes]]:
    code_of = {name: code for code, name in enumerate(dict.fromkeys(cells))}
    codes = array("i", map(code_of.__getitem__, cells))
    return memoryview(codes.tobytes()), list(map(encode, code_of))


def _validate(entry: ClipEntry | SkippedClip) -> ClipEntry | SkippedClip:
    """Skips an entry with values that cannot be stored, as odd file names and JSON can give."""
    if isinstance(entry, SkippedClip):
        return _printable(entry)
    if "://" in entry.audio and is_url(entry.audio) and (cause := unusable_url(entry.audio)):
        return _printable(SkippedClip(entry.file, entry.line, cause))
    strings = (entry.id or entry.audio, entry.text, entry.speaker, entry.language)
    try:
        everything = "".join(chain(strings, entry.arrays, *entry.extras.items())).encode()
        os.fsencode(entry.audio)
    except UnicodeEncodeError:
        return _printable(
            SkippedClip(entry.file, entry.line, "its name or text is not valid Unicode")
        )
    if b"\0" in everything or "\0" in entry.audio:
        return SkippedClip(entry.file, entry.line, "its name or text holds a NUL character")
    if not 0 <= (entry.sample_rate or 0) <= MAX_SAMPLE_RATE:
        return SkippedClip(entry.file, entry.line, f"its sample rate is {entry.sample_rate:,} Hz")
    if not 0 <= (entry.samples or 0) < 1 << 62:
        return SkippedClip(entry.file, entry.line, f"its length is {entry.samples:,} samples")
    return entry


def _printable(skipped: SkippedClip) -> SkippedClip:
    """Escapes characters that UTF-8 cannot encode."""
    file, cause = (
        text.encode(errors="backslashreplace").decode() for text in (skipped.file, skipped.cause)
    )
    return SkippedClip(file, skipped.line, cause)

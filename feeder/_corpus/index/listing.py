"""Collects the entries that a reader yields into columns."""

import math
import os
from array import array
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.audio_info import MAX_SAMPLE_RATE, AudioHeader
from feeder._core.errors import DataError
from feeder._corpus.columns import (
    CategoryColumn,
    CategoryColumnBuilder,
    StringColumn,
    StringColumnBuilder,
)
from feeder._corpus.entry import ClipEntry, CorpusMetadata, Entries, SkippedClip
from feeder._corpus.index.array_columns import ArrayColumns, ArrayColumnsBuilder
from feeder._corpus.index.paths import choose_resolver
from feeder._corpus.parsing.files import CorpusFiles
from feeder._io.compressed import CompressedBlock
from feeder._io.remote import is_url
from feeder._io.urls import unusable_url

MAX_EXTRA_COLUMNS = 256
_SAMPLE_ENTRIES = 1000


@dataclass
class CorpusListing:
    """A corpus's raw manifest entries in columns, before unusable clips are dropped."""

    manifests: CategoryColumn
    lines: NDArray[np.int64]
    paths: StringColumn
    """Each row's audio file or, if it has none, the file that describes the row."""
    has_file: NDArray[np.bool_]
    members: NDArray[np.int64]
    """[rows, 2]: the offset and length of the audio in its archive."""
    blocks: NDArray[np.int64]
    """[rows, 5]: each row's `CompressedBlock`, or zeros. It has no rows if none has a block."""
    headers: dict[int, AudioHeader]
    ids: StringColumn
    has_own_id: NDArray[np.bool_]
    texts: StringColumn
    speakers: CategoryColumn
    languages: CategoryColumn
    starts: NDArray[np.float64]
    durations: NDArray[np.float64]
    """In seconds, like `starts`. Both are NaN where the corpus does not state them."""
    channels: NDArray[np.int64]
    extras: dict[str, StringColumn]
    arrays: ArrayColumns
    samples: NDArray[np.int64]
    sample_rates: NDArray[np.int64]
    """This and `samples` are -1 where the corpus does not state them."""
    metadata: CorpusMetadata
    skipped: list[tuple[int, SkippedClip]]
    """The clips that the reader left out, each with the number of the row that follows it."""

    def __len__(self) -> int:
        return len(self.lines)


def build_listing(entries: Entries, corpus: CorpusFiles) -> CorpusListing:
    entries = map(_validate, entries)
    sample = list(islice(entries, _SAMPLE_ENTRIES))
    with_audio = [each for each in sample if isinstance(each, ClipEntry) and _is_listed(each)]
    resolve = choose_resolver(with_audio, corpus)
    arrays = ArrayColumnsBuilder(corpus.scanner.stamp)
    settings = corpus.settings
    root = corpus.metadata.path_root
    id_prefix = root.as_posix().rstrip("/") + "/" if root else ""
    manifests, speakers, languages = (
        CategoryColumnBuilder(),
        CategoryColumnBuilder(),
        CategoryColumnBuilder(),
    )
    paths, ids, texts = StringColumnBuilder(), StringColumnBuilder(), StringColumnBuilder()
    extras: dict[str, StringColumnBuilder] = defaultdict(StringColumnBuilder)
    integers, seconds = array("q"), array("d")
    blocks, headers = {}, {}
    skipped = []
    rows = 0
    for entry in chain(sample, entries):
        if isinstance(entry, SkippedClip):
            skipped.append((rows, entry))
            continue
        if entry.arrays and (error := next(arrays.errors(entry.arrays), None)):
            skipped.append((rows, _printable(SkippedClip(entry.file, entry.line, error))))
            continue
        arrays.append(rows, entry.arrays)
        path = resolve(entry.audio) if _is_listed(entry) else entry.file
        corpus.watcher.add_folder_of(path)
        manifests.append(entry.file if entry.line else "")
        paths.append(path)
        if entry.block:
            blocks[rows] = entry.block
        if entry.header:
            headers[rows] = entry.header
        ids.append(entry.id or entry.audio.removeprefix(id_prefix))
        texts.append(entry.text)
        speakers.append(entry.speaker or settings.speaker)
        languages.append(entry.language or settings.language)
        integers.extend((entry.line, entry.channel, bool(entry.id), *entry.member))
        samples = -1 if entry.samples is None else entry.samples
        integers.extend((bool(entry.audio), samples, entry.sample_rate or -1))
        seconds.append(math.nan if entry.start is None else entry.start)
        seconds.append(math.nan if entry.duration is None else entry.duration)
        for name, value in entry.extras.items():
            extras[name].pad(rows)
            extras[name].append(value)
        if len(extras) + len(arrays) > MAX_EXTRA_COLUMNS:
            raise DataError(
                f"{entry.file}, line {entry.line}: over {MAX_EXTRA_COLUMNS} extra columns. "
                "Remove those that training does not use."
            )
        rows += 1
    for column in extras.values():
        column.pad(rows)
    integer_columns = np.frombuffer(integers, np.int64).reshape(rows, 8)
    block_table = np.zeros((rows if blocks else 0, len(CompressedBlock._fields)), np.int64)
    for row, block in blocks.items():
        block_table[row] = block
    return CorpusListing(
        blocks=block_table,
        headers=headers,
        manifests=manifests.finish(),
        lines=integer_columns[:, 0],
        channels=integer_columns[:, 1],
        has_own_id=integer_columns[:, 2].astype(bool),
        members=integer_columns[:, 3:5],
        has_file=integer_columns[:, 5].astype(bool),
        samples=integer_columns[:, 6],
        sample_rates=integer_columns[:, 7],
        arrays=arrays.finish(),
        metadata=corpus.metadata,
        paths=paths.finish(),
        ids=ids.finish(),
        texts=texts.finish(),
        speakers=speakers.finish(),
        languages=languages.finish(),
        starts=np.frombuffer(seconds)[0::2],
        durations=np.frombuffer(seconds)[1::2],
        extras={name: extras[name].finish() for name in sorted(extras)},
        skipped=skipped,
    )


def _is_listed(entry: ClipEntry) -> bool:
    """Whether the audio is in another file than the one that describes the clip."""
    return entry.audio not in ("", entry.file)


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

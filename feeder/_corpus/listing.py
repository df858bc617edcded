"""Gathers a reader's entries into columns."""

import math
import os
from array import array
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from feeder._corpus.columns import Labels, LabelsBuilder, Strings, StringsBuilder
from feeder._corpus.entry import Entries, Entry, Skipped
from feeder._corpus.formats import Source
from feeder._corpus.paths import choose_locator
from feeder._errors import DataError

MAX_EXTRA_COLUMNS = 256
_SAMPLE_ENTRIES = 1000


@dataclass
class Listing:
    """Every entry of a corpus, usable or not: one row each."""

    manifests: Labels
    lines: NDArray[np.int64]
    paths: Strings
    members: NDArray[np.int64]
    """[rows, 2]: offset and length."""
    ids: Strings
    has_own_id: NDArray[np.bool_]
    texts: Strings
    speakers: Labels
    languages: Labels
    starts: NDArray[np.float64]
    durations: NDArray[np.float64]
    """Like `starts`: seconds, or NaN where not stated."""
    channels: NDArray[np.int64]
    extras: dict[str, Strings]
    skipped: list[tuple[int, Skipped]]
    """What the reader left out, each with the row that it comes before."""

    def __len__(self) -> int:
        return len(self.lines)


def gather(entries: Entries, source: Source) -> Listing:
    entries = map(_checked, entries)
    sample = list(islice(entries, _SAMPLE_ENTRIES))
    locate = choose_locator([each for each in sample if isinstance(each, Entry)], source)
    settings = source.settings
    manifests, speakers, languages = LabelsBuilder(), LabelsBuilder(), LabelsBuilder()
    paths, ids, texts = StringsBuilder(), StringsBuilder(), StringsBuilder()
    extras: dict[str, StringsBuilder] = defaultdict(StringsBuilder)
    integers, seconds = array("q"), array("d")
    skipped = []
    rows = 0
    for entry in chain(sample, entries):
        if isinstance(entry, Skipped):
            skipped.append((rows, entry))
            continue
        path = locate(entry.audio)
        source.watch.add(path.rpartition(os.sep)[0] or os.sep)
        manifests.append(entry.file if entry.line else "")
        paths.append(path)
        ids.append(entry.id or entry.audio)
        texts.append(entry.text)
        speakers.append(entry.speaker or settings.speaker)
        languages.append(entry.language or settings.language)
        integers.extend((entry.line, entry.channel, bool(entry.id), *entry.member))
        seconds.append(math.nan if entry.start is None else entry.start)
        seconds.append(math.nan if entry.duration is None else entry.duration)
        for name, value in entry.extras.items():
            extras[name].pad(rows)
            extras[name].append(value)
        if len(extras) > MAX_EXTRA_COLUMNS:
            raise DataError(
                f"{entry.file}, line {entry.line}: over {MAX_EXTRA_COLUMNS} extra columns. "
                "Remove those that training does not use."
            )
        rows += 1
    for column in extras.values():
        column.pad(rows)
    integer_columns = np.frombuffer(integers, np.int64).reshape(rows, 5)
    return Listing(
        manifests=manifests.finish(),
        lines=integer_columns[:, 0],
        channels=integer_columns[:, 1],
        has_own_id=integer_columns[:, 2].astype(bool),
        members=integer_columns[:, 3:],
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


def _checked(entry: Entry | Skipped) -> Entry | Skipped:
    """File names and JSON escapes can hold what no path or message can carry."""
    if isinstance(entry, Skipped):
        return _printable(entry)
    strings = (entry.id or entry.audio, entry.text, entry.speaker, entry.language)
    try:
        everything = "".join(chain(strings, *entry.extras.items())).encode()
        os.fsencode(entry.audio)
    except UnicodeEncodeError:
        return _printable(Skipped(entry.file, entry.line, "its name or text is not valid Unicode"))
    if b"\0" in everything or "\0" in entry.audio:
        return Skipped(entry.file, entry.line, "its name or text holds a NUL character")
    return entry


def _printable(skipped: Skipped) -> Skipped:
    file, cause = (
        text.encode(errors="backslashreplace").decode() for text in (skipped.file, skipped.cause)
    )
    return Skipped(file, skipped.line, cause)

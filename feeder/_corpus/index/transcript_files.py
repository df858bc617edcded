"""Reads the transcripts of a manifest that lists their files in place of their texts."""

import re
from collections.abc import Callable
from functools import partial
from itertools import islice

from msgspec.structs import replace

from feeder._core.errors import DataError, StorageUnavailableError
from feeder._core.parallel import parallel_map
from feeder._corpus.entry import ClipEntry, Entries, RowEntry, SkippedClip
from feeder._corpus.index.paths import AmbiguousNameError, choose_resolver
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.folders import one_line
from feeder._io.remote import PARALLEL_REQUESTS
from feeder._io.text import MAX_LINE_CHARACTERS, read_document

_ENTRIES_AT_ONCE = 1000
_TIME_LABELS = re.compile(r"\s*[\d.]+\s+[\d.]+\s+\S")  # as in TIMIT, HTK and Audacity


def with_transcripts(entries: Entries, corpus: CorpusFiles) -> Entries:
    """Replaces each text that is a path with that file's text. Paths resolve as audio paths do."""
    resolve = None
    while some := list(islice(entries, _ENTRIES_AT_ONCE)):
        if listed := [each for each in some if isinstance(each, RowEntry) and each.text_is_path]:
            sample = [replace(each, audio=each.text) for each in listed]
            resolve = resolve or choose_resolver(sample, corpus)
            yield from parallel_map(partial(_read, corpus, resolve), some, PARALLEL_REQUESTS, None)
        else:
            yield from some


def _read(
    corpus: CorpusFiles, resolve: Callable[[str], str], entry: ClipEntry | SkippedClip
) -> ClipEntry | SkippedClip:
    if not isinstance(entry, RowEntry) or not entry.text_is_path:
        return entry
    try:
        # If the sample's files are all missing, the resolver takes their names for bare ids.
        corpus.watcher.add_folder_of(path := resolve(entry.text).removesuffix(".wav"))
        text = read_document(path, corpus.settings.encoding, MAX_LINE_CHARACTERS)
    except StorageUnavailableError:
        raise
    except (AmbiguousNameError, DataError, ValueError) as error:
        return SkippedClip(entry.file, entry.line, f"unreadable transcript file: {error}")
    if _TIME_LABELS.match(text):
        return SkippedClip(entry.file, entry.line, f"its transcript file holds times: {path}")
    return replace(entry, text=one_line(text), text_is_path=False)

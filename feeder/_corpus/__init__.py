"""From a corpus on disk to an `Index`: columns that describe its clips, and their samples.

A reader in `formats` lists entries, `listing` gathers them, `probing` examines their files,
`building` decides which are usable, and `cache` keeps the result as an immutable snapshot.
"""

from feeder._corpus.audio import decode_audio
from feeder._corpus.cache import open_index, open_snapshot, pinned
from feeder._corpus.columns import Labels, Strings, name_hashes
from feeder._corpus.entry import Skipped
from feeder._corpus.index import Index
from feeder._corpus.parallel import Progress
from feeder._corpus.settings import CorpusSettings
from feeder._corpus.storage import cached_arrays, write_atomically
from feeder._corpus.stored.reading import StoredArray
from feeder._corpus.text import read_text

__all__ = [
    "CorpusSettings",
    "Index",
    "Labels",
    "Progress",
    "Skipped",
    "StoredArray",
    "Strings",
    "cached_arrays",
    "decode_audio",
    "name_hashes",
    "open_index",
    "open_snapshot",
    "pinned",
    "read_text",
    "write_atomically",
]

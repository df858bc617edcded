"""Tells a missing file from a missing disk."""

from pathlib import Path

import numpy as np

from feeder._core.errors import StorageUnavailableError
from feeder._features.examples import UnreadableClipError
from feeder._io.os_errors import raising_if_passing
from feeder._stream.clips import StreamClipTable

_FILES_TO_LOOK_FOR = 16


def check_still_mounted(table: StreamClipTable, clip: int, error: UnreadableClipError) -> None:
    """Raise if a clip's file is missing only because its whole disk is, or was a moment ago."""
    corpus = table.locate(clip)[0]
    index, missing = corpus.index, error.missing_file
    # A trainer may empty an optional corpus, and an object store's "not found" is certain.
    if not missing or index.is_optional or index.is_remote:
        return
    rows = np.linspace(0, len(index) - 1, _FILES_TO_LOOK_FOR, dtype=np.int64).tolist()
    if _exists(missing) or not any(_exists(index.path(row)) for row in rows):
        raise StorageUnavailableError(
            f"{error.cause} The other files of the corpus `{corpus.name}` are missing too. Check "
            "that its disk is still mounted."
        )


def _exists(path: str) -> bool:
    with raising_if_passing(path):
        return Path(path).exists()

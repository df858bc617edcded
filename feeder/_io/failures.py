"""Tells a passing failure of the storage from a lasting fault of one file."""

from contextlib import closing

from feeder._core.errors import DataError, StorageUnavailableError
from feeder._io.os_errors import describe, is_about_the_file
from feeder._io.os_errors import is_passing as is_passing
from feeder._io.remote import is_url
from feeder._io.source import BadDataError, open_source

_CHECKED_BYTES = 4 << 20  # at each end of a file, where its headers are


def read_error(what: str, error: BadDataError | OSError) -> DataError:
    """Return the error for a failed read of `what`. Its type says whether to wait and try again.

    Only wrong bytes and a missing file give a plain `DataError`, which can cause a substitute.
    """
    if not isinstance(error, OSError):
        return DataError(f"Cannot read {what}: {str(error).rstrip('.')}.")
    kind = DataError if is_about_the_file(error) else StorageUnavailableError
    return kind(f"Cannot read {what}: {describe(error)}.")


def check_readable(path: str, offset: int = 0, length: int = -1) -> None:
    """Raise `OSError` if reading fails. Libraries such as libsndfile report that as damage."""
    if is_url(path):  # libraries get a copy of its bytes
        return
    # It is opened twice, because a library opens the file again while Feeder has it open.
    with closing(open_source(path)), closing(open_source(path)) as source:
        if source.is_regular:
            length = source.size if length < 0 else length
            for start in {0, max(length - _CHECKED_BYTES, 0)}:
                source.read(offset + start, min(length, _CHECKED_BYTES))

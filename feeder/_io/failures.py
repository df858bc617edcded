"""Tells a passing failure of the storage from a lasting fault of one file."""

import errno

from feeder._core.errors import DataError, StorageUnavailableError
from feeder._io.remote import is_url
from feeder._io.source import BadDataError

_PASSING = {
    getattr(errno, name)
    for name in (
        *("EIO", "ESTALE", "ENOTCONN", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
        *("ESHUTDOWN", "ETIMEDOUT", "EAGAIN", "EBUSY", "EMFILE", "ENFILE", "ENOMEM", "ENOBUFS"),
    )
}


def is_passing(error: BaseException) -> bool:
    """Whether the same read may succeed later, although nobody repairs the file."""
    is_network = isinstance(error, ConnectionError | TimeoutError)
    return is_network or (isinstance(error, OSError) and error.errno in _PASSING)


def read_error(what: str, error: BadDataError | OSError) -> DataError:
    """Return the error for a failed read of `what`. Its type says whether to wait and try again."""
    # A store's refusal is about the credentials, so other clips must not take this one's place.
    is_refused = isinstance(error, PermissionError) and is_url(error.filename)
    kind = StorageUnavailableError if is_refused or is_passing(error) else DataError
    cause = error.strerror or error if isinstance(error, OSError) else error
    return kind(f"Cannot read {what}: {str(cause).rstrip('.')}.")

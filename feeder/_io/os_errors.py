"""Sorts the errors of the operating system by what they say about a file."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from feeder._core.errors import StorageUnavailableError

_OUT_OF_DESCRIPTORS = errno.EMFILE, errno.ENFILE
_PASSING = {
    getattr(errno, name)
    for name in (
        *("EIO", "ESTALE", "ENOTCONN", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
        *("ESHUTDOWN", "ETIMEDOUT", "EAGAIN", "EBUSY", "EMFILE", "ENFILE", "ENOMEM", "ENOBUFS"),
        *("ECONNRESET", "ECONNABORTED", "ECONNREFUSED", "ENOLCK", "ENOSPC", "EDQUOT"),
        *("EREMOTEIO", "ECOMM", "ENOLINK", "EKEYEXPIRED"),
    )
    if hasattr(errno, name)
}
# The path names nothing, or no regular file, or a damaged file has sent its parser astray.
_LASTING = {
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG),
    *(errno.ESPIPE, errno.ENXIO, errno.EINVAL, errno.ERANGE, errno.EOVERFLOW, None),
}

PASSING_CAUSES = tuple(map(os.strerror, sorted(_PASSING)))
"""How the system words the passing errors."""
REFUSED_CAUSES = tuple(map(os.strerror, (errno.EACCES, errno.EPERM)))


def is_passing(error: BaseException) -> bool:
    """Whether the same read may succeed later, although nobody repairs the file."""
    is_network = isinstance(error, ConnectionError | TimeoutError)
    return is_network or (isinstance(error, OSError) and error.errno in _PASSING)


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_about_the_file(error: OSError) -> bool:
    """Whether the file is missing or its bytes are wrong. A refusal shows neither."""
    is_refused = isinstance(error, PermissionError)
    return error.errno in _LASTING and not is_refused and not is_passing(error)


def describe(error: OSError) -> str:
    """Return the cause without a full stop. If it is a limit, the remedy follows."""
    cause = str(error.strerror or error).rstrip(".")
    if error.errno in _OUT_OF_DESCRIPTORS:
        return f"{cause}. Raise the limit with `ulimit -n`, or `LimitNOFILE` under systemd"
    return cause


@contextmanager
def raising_if_passing(what: object) -> Iterator[None]:
    """Turn a passing `OSError` into a `StorageUnavailableError`, which nothing takes for damage."""
    try:
        yield
    except OSError as error:
        if is_passing(error):
            raise StorageUnavailableError(f"Cannot read {what}: {describe(error)}.") from error
        raise

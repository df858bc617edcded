"""Notices that the trainer's own process is out of file descriptors.

ZeroMQ would abort the process if it could not start its threads, and would try to connect for ever
without a word.
"""

import errno
import socket
from contextlib import ExitStack

import zmq

from feeder._core.errors import DaemonError

_EXHAUSTED = (errno.EMFILE, errno.ENFILE, getattr(errno, "WSAEMFILE", None))


def check_descriptors(count: int) -> None:
    """Raise `DaemonError` unless this many more files can be opened."""
    try:
        with ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(socket.socket())
    except OSError as error:
        if explained := explain_exhaustion(error):
            raise explained from None


def explain_exhaustion(error: BaseException) -> DaemonError | None:
    """Return the error to raise instead, if this one means that no descriptor is left."""
    if not (isinstance(error, OSError | zmq.ZMQError) and error.errno in _EXHAUSTED):
        return None
    return DaemonError(
        "The trainer's process has too many open files to connect to a daemon. Close the files "
        "and Loaders that it no longer uses, or start it with a higher `ulimit -n`."
    )
